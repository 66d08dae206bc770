"""Turn what the user can mend into a message."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from backend_cuda.runtime.backend import BackendError

_INSTALLED_BY_EXTRAS = ("mlx", "mlx_lm", "cupy", "cupy_backends")
_OUT_OF_MEMORY = ("out of memory", "Unable to allocate", "bad_alloc")


class CommandError(Exception):
    """A problem that the user can mend. It is printed without a traceback."""


def message(error: Exception) -> str | None:
    """Return the message for an error that is no bug of ours."""
    if isinstance(error, BackendError | CommandError | OSError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] in _INSTALLED_BY_EXTRAS:
        return f"{error}. Fix: install edge0-cuda with the extra cuda13, cuda12 or cpu."
    if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        return f"out of memory ({error}). Fix: take a smaller model, context or batch, or close other programs."
    return None


@contextmanager
def blaming(action: str, *also: type[Exception]) -> Iterator[None]:
    """Report any error as a failure of ``action``. mlx-lm checks no value of a checkpoint's, so any kind occurs.

    One that has its own :func:`message` keeps it, unless ``also`` lists its type.
    """
    try:
        yield
    except Exception as error:
        if sys.flags.dev_mode or (message(error) and not isinstance(error, also)):
            raise
        if isinstance(error, OSError | ValueError | ImportError):
            raise CommandError(f"cannot {action}: {error}") from error
        cause = f"{type(error).__name__}: {error}".rstrip(".: \n")
        advice = "A value in its files may be missing or wrong. PYTHONDEVMODE=1 shows where it failed."
        raise CommandError(f"cannot {action}: {cause}. {advice}") from error
