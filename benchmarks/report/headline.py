"""The README's figures, and its chart."""

import hashlib
import json
from pathlib import Path

from results import Figures, Key
from tables import MODELS, card_name, look_up

from backend_cuda.cli import chart

_ENGINES = {"ours": chart.OURS, "vllm": "vLLM", "stock": chart.STOCK}


def text(figures: Figures) -> str:
    def value(suite: str, subject: str, label: str) -> str:
        return f"{figures[Key(suite, subject, label)].value:,.0f}"

    def times(peer: str, label: str) -> str:
        return _span(_ratios(figures, peer, label))

    turns = [figures[key].value for model in MODELS if (key := Key("ours", model, "64 more tokens (ms)")) in figures]
    server = "`mlx_lm.server`, 8 clients"
    return f"""\
On {_cards(figures)}, with full-size random 4-bit weights:

- One sequence decodes {times("vllm", "decode")} times as fast as on vLLM, and {times("stock", "decode")} times as \
fast as on stock MLX.
- A long prompt is read {times("vllm", "prefill")} times as fast as on vLLM, and {times("stock", "prefill")} times as \
fast as on stock MLX. A chat turn of
  64 tokens is read in {_span(turns)} ms.
- A batch of 32 decodes {times("vllm", "batch-32")} times as fast as on vLLM. `mlx_lm.server` gives eight clients \
{value("server", server, "ours")} tokens a
  second on Llama-3.1-8B, against stock MLX's {value("server", server, "stock")}.
- Edge0-8B decodes {value("edge0", "edge0-8b", "decode")} tokens a second and Edge0-35B \
{value("edge0", "edge0-35b", "decode")}, through their own engine. On stock MLX they need a Mac.
- Experts that do not fit stream from RAM or disk. Edge0-35B decodes \
{value("streaming", "Edge0-35B, 4 GB of GPU memory", "decode")} tokens a second in 4 GB of GPU memory,
  with its experts in RAM."""


def draw(figures: Figures, path: Path) -> None:
    chart.draw(_series(figures), _title(figures), path, {"Description": fingerprint(figures)})


def fingerprint(figures: Figures) -> str:
    """Return what the chart's file carries, so that it can be checked without drawing it again."""
    return hashlib.sha256(json.dumps([_series(figures), _title(figures)]).encode()).hexdigest()


def _series(figures: Figures) -> chart.Series:
    series: chart.Series = {engine: {} for engine in _ENGINES.values()}
    for suite, engine in _ENGINES.items():
        for model, heading in MODELS.items():
            for label in chart.PANELS:
                if figure := look_up(figures, suite, model, label):
                    series[engine].setdefault(heading, {})[label] = figure.value
    return series


def _cards_by_engine(figures: Figures) -> dict[str, str]:
    cards = {}
    for suite, engine in _ENGINES.items():
        found = (look_up(figures, suite, model, label) for model in MODELS for label in chart.PANELS)
        cards[engine] = " and ".join(sorted({card_name(figure.run) for figure in found if figure}))
    return cards


def _title(figures: Figures) -> str:
    cards = _cards_by_engine(figures)
    if len(set(cards.values())) == 1:
        return f"NVIDIA {cards[chart.OURS]}, one sequence, 4-bit weights"
    return ", ".join(f"{engine} on {card}" for engine, card in cards.items())


def _cards(figures: Figures) -> str:
    cards = set(_cards_by_engine(figures).values())
    return f"one {cards.pop()}" if len(cards) == 1 else "the cards that the chart names"


def _ratios(figures: Figures, peer: str, label: str) -> list[float]:
    pairs = ((look_up(figures, "ours", model, label), look_up(figures, peer, model, label)) for model in MODELS)
    return [ours.value / theirs.value for ours, theirs in pairs if ours and theirs]


def _span(values: list[float]) -> str:
    if not values:
        raise ValueError("a figure of the README's is not in the results file")
    ends = [f"{value:.{0 if value >= 10 else 1 if value >= 1.1 else 2}f}" for value in (min(values), max(values))]
    return " to ".join(dict.fromkeys(ends))
