"""Merge runs into benchmarks/results.json, and write the figures of docs/benchmarks.md, the README and its chart.

python benchmarks/report bench.json edge0-8b.json kernels.json vllm.log
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import headline
import readers
import results
import tables

ROOT = Path(__file__).resolve().parents[2]
RESULTS, CHART = ROOT / "benchmarks/results.json", ROOT / "docs/speed.png"
PAGES = (ROOT / "docs/benchmarks.md", ROOT / "README.md")
_BLOCK = re.compile(r"<!-- figures: (?P<name>[^>]+) -->\n.*?<!-- end -->", re.DOTALL)


def filled(page: Path, figures: results.Figures) -> str:
    """Return a page with each of its marked blocks written anew."""

    def block(match: re.Match[str]) -> str:
        name = match["name"]
        text = headline.text(figures) if name == "readme" else tables.markdown(tables.TABLES[name], figures)
        return "\n\n".join(filter(None, (f"<!-- figures: {name} -->", text, "<!-- end -->")))

    return _BLOCK.sub(block, page.read_text(encoding="utf-8"))


def new_runs(paths: list[Path], card: str | None, commit: str | None) -> list[results.Run]:
    runs = []
    for path in paths:
        found = readers.read(path.read_text(encoding="utf-8", errors="replace"))
        if not found:
            raise ValueError(f"{path} holds no figures of a benchmark that this script knows")
        print(f"{path}: {sum(1 for run in found for _ in run.items())} figures")
        runs += found
    cards = {run.card for run in runs if run.card}
    if "CPU" in cards:
        raise ValueError("a run was on the CPU")
    for run in runs:
        if not run.card:
            if not card and len(cards) != 1:
                raise ValueError(f"{run.software} names no card. Give --card, or one run of ours from the same card")
            run.card = card or min(cards)
        if readers.is_ours(run):
            run.commit = commit or _head()
    return runs


def _head() -> str:
    return subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()


def list_outdated(runs: list[results.Run]) -> None:
    for run in runs:
        if run.outdated and run.figures:
            keys = [key for key, _ in run.items()]
            labels = "; ".join(dict.fromkeys(key.label for key in keys))
            print(f"Still outdated: {len(keys)} figures of `{run.command}` ({labels})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="what benchmarks wrote. A later file wins over an earlier")
    parser.add_argument("--commit", help="the commit that was measured (default: HEAD)")
    parser.add_argument("--card", help="the GPU that vLLM ran on (default: that of the other files)")
    parser.add_argument("--drop-outdated", action="store_true", help="delete the outdated figures that are left")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if anything would change")
    args = parser.parse_args()

    runs = results.load(RESULTS)
    for run in new_runs(args.files, args.card, args.commit):
        results.merge(runs, run)
    if args.drop_outdated:
        runs = [run for run in runs if not run.outdated]
    figures = results.index(runs)
    texts = {RESULTS: results.dumps(runs), **{page: filled(page, figures) for page in PAGES}}
    changed = [path for path, text in texts.items() if path.read_text(encoding="utf-8") != text]
    if headline.fingerprint(figures).encode() not in CHART.read_bytes():
        changed.insert(0, CHART)  # It comes first, so that nothing is written if matplotlib is missing.
    names = ", ".join(str(path.relative_to(ROOT)) for path in changed)
    if args.check:
        sys.exit(f"Out of date: {names}. Run python benchmarks/report" if changed else 0)
    for path in changed:
        if path == CHART:
            headline.draw(figures, CHART)
        else:
            path.write_text(texts[path], encoding="utf-8")
    print(f"Wrote {names or 'nothing'}")
    list_outdated(runs)


if __name__ == "__main__":
    try:
        main()
    except KeyError as error:
        sys.exit(f"Nothing was written: {error} is missing")
    except (OSError, ValueError) as error:
        sys.exit(f"Nothing was written: {error}")
