"""The results file: a list of runs, in which each figure appears once."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple


class Key(NamedTuple):
    """What a figure measures, such as ``Key("stock", "llama-3.1-8b", "decode")``."""

    suite: str
    subject: str
    label: str


@dataclass
class Run:
    card: str
    software: str
    command: str
    commit: str = ""
    """Of this repository. It is empty where none of our code ran."""
    outdated: bool = False
    """Set this when the code changes what the run measured. Each merge then lists what is left of the run."""
    figures: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    def items(self) -> Iterator[tuple[Key, float]]:
        for suite, subjects in self.figures.items():
            for subject, labels in subjects.items():
                for label, value in labels.items():
                    yield Key(suite, subject, label), value

    def add(self, key: Key, value: float) -> None:
        self.figures.setdefault(key.suite, {}).setdefault(key.subject, {})[key.label] = value

    def drop(self, unwanted: Callable[[Key], bool]) -> None:
        kept = [(key, value) for key, value in self.items() if not unwanted(key)]
        self.figures = {}
        for key, value in kept:
            self.add(key, value)


class Figure(NamedTuple):
    value: float
    run: Run


Figures = dict[Key, Figure]

SHAPE_SUITES = ("kernels", "attention", "delta")
"""Their scripts choose the rows, so an outdated row that a new run lacks will not come again."""


def load(path: Path) -> list[Run]:
    return [Run(**fields) for fields in json.loads(path.read_bytes())]


def dumps(runs: list[Run]) -> str:
    return json.dumps([asdict(run) for run in runs if run.figures], indent=1, ensure_ascii=False) + "\n"


def index(runs: list[Run]) -> Figures:
    figures: Figures = {}
    for run in runs:
        for key, value in run.items():
            if key in figures:
                raise ValueError(f"the results file holds {', '.join(key)} twice")
            figures[key] = Figure(value, run)
    return figures


def merge(runs: list[Run], new: Run) -> None:
    """Append a run, and take the figures that it replaces out of the others."""
    replaced = {key for key, _ in new.items()}
    for run in runs:
        run.drop(lambda key: key in replaced)
    left_behind = {
        (key.suite, key.subject)
        for run in runs
        for key, _ in run.items()
        if run.outdated and key.suite in SHAPE_SUITES and key.suite in new.figures
    }
    for run in runs:
        run.drop(lambda key: (key.suite, key.subject) in left_behind)
    runs.append(new)
