"""Count the Metal kernels of mlx-vlm and mlx-audio that give the right result: ``python -m metal.survey FOLDER``.

FOLDER holds the packages, installed or unzipped. Run it with tests/ on PYTHONPATH. Without a GPU, NVRTC compiles each
kernel and the emulator runs it. A kernel here is one call of ``mx.fast.metal_kernel`` in the source.
"""

import argparse
import ast
from collections import Counter
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from metal.survey.worker import OUTCOMES, case_names, run_case


def definitions(package):
    for path in sorted(package.rglob("*.py")):
        if "fast.metal_kernel" in (text := path.read_text()):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "metal_kernel":
                    yield path, range(node.lineno, node.end_lineno + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    options = parser.parse_args()
    root, seen = options.folder.resolve(), []
    with get_context("spawn").Pool(options.jobs) as pool:
        names = [name for name in pool.apply(case_names) if options.only in name]
        for name, outcomes, error in pool.imap_unordered(partial(run_case, root), names):
            seen += outcomes
            if error:
                print(f"FAILED {name}: {error}", flush=True)
    for package in ("mlx_vlm", "mlx_audio"):
        counts = Counter()
        for path, lines in definitions(root / package):
            mine = [outcome for file, line, outcome in seen if file == str(path) and line in lines]
            counts[worst := max(mine, key=OUTCOMES.index, default="was not launched")] += 1
            if worst != OUTCOMES[0] and not options.only:
                print(f"{path.relative_to(root)}:{lines[0]} {worst}")
        print(f"{package}: {sum(counts.values())} kernels: {dict(counts)}")


if __name__ == "__main__":
    main()
