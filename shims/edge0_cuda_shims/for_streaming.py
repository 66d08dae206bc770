"""Have loaders stream the routed experts that do not fit from a model's files, and saving spare those files."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

from edge0_cuda_shims.patch import Patch, replacement

Function = Callable[..., Any]
Origins = dict[int, tuple[Any, list[tuple[str, str]]]]
"""By an array's id: the array, and the file and name of the one tensor that it is or of those that it stacks."""

_loading = threading.RLock()


@contextmanager
def _noting(origins: Origins) -> Iterator[None]:
    """A model's ``sanitize`` may rename and stack tensors. Whatever else it computes cannot stream."""
    from unittest import mock

    import mlx.core as mx

    def load(file: Any, *args: Any, original: Function = mx.load, **kwargs: Any) -> Any:
        arrays = original(file, *args, **kwargs)
        if isinstance(arrays, dict) and str(file).endswith(".safetensors"):
            origins.update((id(array), (array, [(str(file), name)])) for name, array in arrays.items())
        return arrays

    def stack(arrays: Any, axis: int = 0, original: Function = mx.stack, **kwargs: Any) -> Any:
        stacked = original(arrays, axis, **kwargs)
        if axis == 0 and all(id(each) in origins and each.dtype == stacked.dtype for each in arrays):
            origins[id(stacked)] = stacked, [source for each in arrays for source in origins[id(each)][1]]
        return stacked

    with _loading, mock.patch.multiple(mx, load=load, stack=stack):
        yield


def _place(model: Any, origins: Origins) -> None:
    from mlx.utils import tree_flatten

    from backend_cuda.experts import placement
    from backend_cuda.experts.files import Shard

    siblings, shard = defaultdict(list), cache(Shard)
    for path, module in model.named_modules():
        if type(module).__name__ == "QuantizedSwitchLinear":
            packed = [module[part] for part in ("weight", "scales", "biases") if module.get(part) is not None]
            siblings[path.rpartition(".")[0]].append(packed)
    layers = [each for each in siblings.values() if all(id(x) in origins for packed in each for x in packed)]
    layers = list(filter(placement.can_stream, layers))[::-1]  # MLX lists modules last first.
    if layers:
        list(map(shard, {file for _, sources in origins.values() for file, _ in sources}))  # It checks each file.

    def locate(array: Any) -> list[Any]:
        spans = [shard(file).tensors[name] for file, name in origins[id(array)][1]]
        return spans[0].split(len(array)) if len(spans) == 1 else spans

    routed = sum(array.nbytes for layer in layers for packed in layer for array in packed)
    placement.place(layers, sum(array.nbytes for _, array in tree_flatten(model.parameters())) - routed, locate)


def _evaluate_with_progress(model: Any, given: dict[str, Any]) -> None:
    """mlx-vlm's server shows how many layers have loaded, and can cancel between them."""
    if (callback := given.get("progress_callback")) is not None:
        from mlx_vlm.load_progress import LoadingProgress, evaluate_model

        evaluate_model(model, LoadingProgress(given["model_path"], callback).update)


def _load_model(original: Function) -> Function:
    from inspect import signature

    import mlx.core as mx
    from mlx.utils import tree_flatten

    from backend_cuda.compiler.weights import unview
    from backend_cuda.experts.files import check_shards
    from backend_cuda.runtime.tracing import is_computed

    @wraps(original)
    def load_model(model_path: Any, lazy: bool = False, *args: Any, **kwargs: Any) -> Any:
        if lazy:  # The caller decides what to load.
            return original(model_path, lazy, *args, **kwargs)
        origins: Origins = {}
        try:
            with _noting(origins):
                loaded = original(model_path, True, *args, **kwargs)
        except (ValueError, KeyError, RuntimeError):  # These name parameters or tensors, never the file at fault.
            check_shards(Path(model_path))
            raise
        model = loaded[0] if isinstance(loaded, tuple) else loaded  # mlx-lm returns the configuration too.
        _place(model, origins)
        origins.clear()  # Tensors that were stacked are freed as the stacks are made.
        _evaluate_with_progress(model, signature(original).bind(model_path, lazy, *args, **kwargs).arguments)
        mx.eval(parameters := [array for _, array in tree_flatten(model.parameters())])
        unview(list(filter(is_computed, parameters)))  # Slices of whole rows were lazy until now, and so left alone.
        return loaded

    return load_model


def _save_file(suffix: str, original: Function) -> Function:
    from mlx.utils import tree_map

    from backend_cuda.experts import saving, streamed

    def save(file: Any, *args: Any, **kwargs: Any) -> None:
        if streaming := streamed.any_streams((args, kwargs)):
            args, kwargs = tree_map(streamed.on_host, (args, kwargs))
        if isinstance(file, str | Path):
            path = Path(str(file).removesuffix(suffix) + suffix)
            if path.is_file() and (streaming or saving.is_read([path])):
                with saving.replacing_file(path) as draft:
                    return original(draft, *args, **kwargs)
        return original(file, *args, **kwargs)

    return save


def _save_folder(original: Function) -> Function:
    """Shards that are replaced one by one make no model until the last is written."""
    from inspect import signature

    from backend_cuda.experts import saving, streamed

    @wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        call = signature(original).bind(*args, **kwargs)
        folder, *rest = call.args
        shards = saving.shards(Path(folder))
        if not (shards and (streamed.any_streams(call.arguments["model"].parameters()) or saving.is_read(shards))):
            return original(*args, **kwargs)
        with saving.replacing_model(Path(folder)) as draft:
            return original(draft, *rest, **call.kwargs)

    return save


def _gather_qmm(original: Function) -> Function:
    from backend_cuda.experts import streamed

    return streamed.around(original)


def _surviving_lack_of_memory(original: Function) -> Function:
    from backend_cuda.runtime.last_error import clearing

    return clearing(original)


_SUFFIXES = {
    "save": ".npy",
    "savez": ".npz",
    "savez_compressed": ".npz",
    "save_safetensors": ".safetensors",
    "save_gguf": ".gguf",
}
"""What each of MLX's functions adds to a name that lacks it."""

PATCHES = [
    *(Patch("mlx.core", name, partial(_save_file, suffix)) for name, suffix in _SUFFIXES.items()),
    *(Patch("mlx_lm.utils", name, _save_folder) for name in ("save_model", "save")),
    Patch("mlx_vlm.utils", "save_weights", _save_folder),
    Patch("mlx.core", "gather_qmm", _gather_qmm),
    Patch("mlx.core", "eval", replacement("backend_cuda.experts.streamed:eval")),
    *(
        Patch("mlx.core", name, _surviving_lack_of_memory)
        for name in ("eval", "async_eval", "array.item", "array.tolist")
    ),
    *(Patch(module, "load_model", _load_model) for module in ("mlx_lm.utils", "mlx_vlm.utils")),
]
