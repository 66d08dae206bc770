"""A bar chart of decode and prefill speeds."""

from pathlib import Path
from typing import Any

OURS, STOCK = "edge0-cuda", "stock MLX"
PANELS = ("decode", "prefill")
Series = dict[str, dict[str, dict[str, float]]]
"""Figures by engine, model and label. The first engine has every model, and the others may lack some."""

_COLOURS = {OURS: "#1a73e8", STOCK: "#9aa0a6"}
_PEER_COLOUR = "#f29900"
_GAP = 0.6
"""Between two models, in bars."""


def draw(series: Series, title: str, path: Path, metadata: dict[str, str] | None = None) -> None:
    from matplotlib.figure import Figure

    positions: dict[tuple[str, str], float] = {}
    ticks: dict[str, float] = {}
    top = 0.0
    for model in next(iter(series.values())):
        engines = [engine for engine in series if model in series[engine]]
        positions |= {(engine, model): top + i for i, engine in enumerate(engines)}
        ticks[model] = top + (len(engines) - 1) / 2
        top += len(engines) + _GAP

    figure = Figure(figsize=(10, 1.4 + 0.2 * top), layout="constrained")
    axes: Any
    for axes, label in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        for engine, figures in series.items():
            models = [model for model in ticks if label in figures.get(model, {})]
            rows, rates = [positions[engine, model] for model in models], [figures[model][label] for model in models]
            bars = axes.barh(rows, rates, 1, color=_COLOURS.get(engine, _PEER_COLOUR), label=engine)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=f"{label.capitalize()}, tokens per second", xticks=[])
        axes.set_yticks(list(ticks.values()), list(ticks))
        axes.margins(x=0.14)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(series), frameon=False)
    figure.suptitle(title)
    options: dict[str, Any] = {"metadata": metadata} if metadata else {}  # Some formats refuse even an empty one.
    figure.savefig(path, dpi=110, **options)
