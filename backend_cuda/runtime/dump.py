"""``EDGE0_DUMP=folder`` writes each kernel's generated source there, for people, profilers and sanitizers to read."""

import os
import re
import tempfile
from pathlib import Path

from backend_cuda.runtime import backend

VARIABLE = "EDGE0_DUMP"
_INDENT = "  "
_LINE_DIRECTIVE = re.compile(r"^(?=#line )", re.MULTILINE)


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def readable(source: str) -> str:
    """Return the same code, indented, with nothing that would give its lines other numbers than in its file."""
    source = _LINE_DIRECTIVE.sub("// ", source)
    lines, depth = list[str](), 0
    for line in source.splitlines():
        is_continued = bool(lines) and lines[-1].endswith("\\")
        is_laid_out = not line or line.startswith((_INDENT, "\t", "#")) or is_continued
        lines.append(line if is_laid_out else _INDENT * (depth - line.startswith("}")) + line.lstrip())
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"


def write(entry: str, text: str) -> Path:
    """Write a kernel's file, whole or not at all, and return its absolute path."""
    folder = Path(os.environ[VARIABLE])
    try:
        folder = folder.expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "draft")
            draft.write_text(text, encoding="utf-8")
            return draft.replace(folder / f"{entry}.cu")
    except (OSError, RuntimeError) as error:  # The second is for a ~user that does not exist.
        cause = f"{VARIABLE} is {folder}, where no file can be written ({error})"
        raise backend.BackendError(backend.active or "cuda", cause, "name a folder of your own, or unset it") from None
