"""Patches that first check that Edge0 is as this shim knows it."""

import inspect
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType

from backend_cuda.runtime import backend
from edge0_cuda_shims.changes import Undo
from edge0_cuda_shims.patch import Patch


def unknown(difference: str) -> backend.BackendError:
    """Return the error for an Edge0 that differs from the supported one."""
    cause = f"this is not the Edge0 that edge0-cuda knows: {difference}"
    return backend.BackendError(backend.requested(), cause, "install Edge0 from its tag pre-edge0-infer")


@dataclass(frozen=True)
class CheckedPatch(Patch):
    """``parameters`` names those that the original must take, or is ``None`` if it is not called."""

    parameters: str | None = None

    def apply(self, module: ModuleType) -> Undo | None:
        name = f"{self.module}.{self.attribute}"
        try:
            original = attrgetter(self.attribute)(module)
        except AttributeError:
            raise unknown(f"it has no {name}") from None
        if self.parameters is not None:
            found = ", ".join(inspect.signature(original).parameters)
            if found != self.parameters:
                raise unknown(f"{name} takes ({found}), not ({self.parameters})")
        return super().apply(module)
