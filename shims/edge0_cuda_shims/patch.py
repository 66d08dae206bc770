"""One replaced attribute."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from backend_cuda.runtime.replacement import replacing
from edge0_cuda_shims.changes import Undo

_ABSENT = object()


@dataclass(frozen=True)
class Patch:
    """Replace ``attribute`` (dotted, below ``module``) by ``make(original)`` once ``module`` is imported.

    An ``optional`` patch is skipped in versions that lack the attribute.
    """

    module: str
    attribute: str
    make: Callable[[Any], Any]
    optional: bool = False

    def apply(self, module: ModuleType) -> Undo | None:
        """Patch ``module``, and return the function that restores it, unless this version needs no change."""
        *path, name = self.attribute.split(".")
        try:
            owner = reduce(getattr, path, module)
            original = getattr(owner, name)
        except AttributeError:
            if self.optional:
                return None
            raise
        own, made = vars(owner).get(name, _ABSENT), self.make(original)
        if made is original:
            return None
        setattr(owner, name, replacing(original, made))
        return lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)


def replacement(path: str) -> Callable[[Any], Any]:
    """Return a ``Patch.make`` that imports ``"module:name"`` only when the patch is applied."""
    return lambda original: resolve_name(path)
