"""Products with streaming experts, in a compiled step: the GPU fetches them into its pool, and reads them there."""

from collections import defaultdict
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Op, Unsupported
from backend_cuda.compiler.streaming import Emit, EmitProduct, Fetcher, RoutedProduct
from backend_cuda.experts import streamed
from backend_cuda.experts.store import Projection, Store


class StreamedExperts:
    """The compiler's ``streaming.Source``."""

    def is_streamed(self, array: mx.array) -> bool:
        return streamed.any_streams(array)

    def new_fetcher(self, emit: Emit) -> Fetcher:
        return _PoolFetcher(emit)


class _Fetch(NamedTuple):
    layer: int
    routes: mx.array | None
    slots: mx.array
    readers: list[mx.array]


class _PoolFetcher:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._fetches: defaultdict[Store, list[_Fetch]] = defaultdict(list)

    def __call__(self, product: RoutedProduct, emit_product: EmitProduct) -> mx.array | None:
        projection = streamed.find(*product.weights)
        if projection is None:
            return None
        items, rows, _ = product.x.shape
        if not product.transpose or items > projection.store.most_fetched or rows > 1:
            raise Unsupported("experts that are read from disk, or more than their pool can take at once")
        fetch = self._fetch(projection, product)
        stacks = [self._stack(projection.store, part) for part in projection.parts]
        y = emit_product([fetch.slots, *stacks])
        fetch.readers.append(y)
        return y

    def _fetch(self, projection: Projection, product: RoutedProduct) -> _Fetch:
        """A layer's projections share one fetch.

        A fetch spares the slots of the one before it, so routes that are known early load during the layer before
        theirs. It may evict those of the one before that, so it waits for their readers.
        """
        store, layer, _ = projection
        earlier = self._fetches[store]
        if earlier and earlier[-1].layer == layer and earlier[-1].routes is product.routes:
            return earlier[-1]
        after = [earlier[-1].slots] if earlier else []
        if len(earlier) > 1:
            after += earlier[-2].readers
        slots = self._emit(Op.FETCH, (product.experts, store.layers[layer], *after), product.experts.shape, mx.uint32)
        earlier.append(_Fetch(layer, product.routes, slots, readers=[]))
        return earlier[-1]

    def _stack(self, store: Store, part: int) -> mx.array:
        shape, dtype, _ = store.parts[part]
        return self._emit(Op.POOL, (), (store.slots, *shape[1:]), dtype, address=store.pool[part], store=store)
