"""Which backend is selected."""

import os

VARIABLE = "EDGE0_BACKEND"
CHOICES = ("cuda", "cpu", "mlx")

active: str | None = None
"""``"cuda"`` or ``"cpu"`` while MLX is patched."""


class BackendError(RuntimeError):
    """The selected backend cannot run.

    Not an ``ImportError``: programs catch that one and carry on without MLX.
    """

    def __init__(self, backend: str, cause: str, fix: str) -> None:
        super().__init__(backend, cause, fix)

    def __str__(self) -> str:
        return "{}={}: {}. Fix: {}.".format(VARIABLE, *self.args)


def parse(text: str) -> str:
    """Return the backend that ``text`` names."""
    name = text.strip().lower() or "mlx"
    if name not in CHOICES:
        raise BackendError(text, "there is no such backend", f"choose one of {', '.join(CHOICES)}")
    return name


def requested() -> str:
    """Return the backend that the environment asks for."""
    return parse(os.environ.get(VARIABLE, ""))
