"""The tables of docs/benchmarks.md: which figures each one shows, and its Markdown."""

from dataclasses import dataclass, field
from typing import NamedTuple

from results import Figure, Figures, Key, Run

MODELS = {
    "llama-3.1-8b": "Llama-3.1-8B",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "gpt-oss-20b": "gpt-oss-20b",
    "ling-8b": "Ling 8B",
}
OTHER_MODELS = {"smollm2-135m": "SmolLM2-135M", "llama-3.1-70b": "Llama-3.1-70B", "mamba2-1.3b": "Mamba-2 1.3B"}
_WEIGHTS = {
    **{f"llama-3.1-8b --bits {bits}": f"{bits} bits" for bits in (2, 3, 5, 6, 8)},
    "llama-3.1-8b --bits mixed_3_6": "`mixed_3_6`",
    "llama-3.1-8b --dtype float16": "4 bits, with float16",
    "llama-3.1-8b --bits 16": "Unquantized bfloat16",
}
_VLMS = {
    "qwen3-vl-2b": "Qwen3-VL-2B",
    "qwen3.5-4b": "Qwen3.5-4B",
    "qwen3.5-35b-a3b": "Qwen3.5-35B-A3B",
    "gemma4-e2b": "Gemma 4 E2B",
    "smolvlm-256m": "SmolVLM-256M",
}
_BERTS = ("all-MiniLM-L6-v2", "bert-base")
_PEERS = {"stock": "Stock MLX", "vllm": "vLLM"}


class Measure(NamedTuple):
    """A row or a column. A peer's figure is shown only where we have one too, under the label ``beside``."""

    heading: str
    label: str
    suite: str = "ours"
    beside: str = ""
    over: str = ""
    """The label of a figure to divide by."""


@dataclass(frozen=True)
class Table:
    corner: str
    measures: list[Measure] = field(default_factory=list)
    subjects: dict[str, str] = field(default_factory=dict)
    """Their headings, by name."""
    suite: str = ""
    """In place of measures and subjects, show all of this suite under its own names."""
    subjects_across: bool = False


def _with_peers(heading: str, label: str, *peers: str) -> list[Measure]:
    return [Measure(heading, label), *(Measure(f"- {_PEERS[peer]}", label, peer, label) for peer in peers)]


def _by_model(corner: str, measures: list[Measure], models: dict[str, str] = MODELS) -> Table:
    return Table(corner, measures, models, subjects_across=True)


def _side(heading: str, label: str, over: str = "") -> Measure:
    return Measure(heading, label, "packages", over=over)


_SIDES = [_side("Ours", "ours"), _side("Stock", "stock")]
_RATES = [*_SIDES, _side("Times as fast", "ours", over="stock")]
_TIMES = [*_SIDES, _side("Times as fast", "stock", over="ours")]
_OP_BY_OP = _side("Ours, op by op", "op by op")
_SMOLLM2 = {f"smollm2-135m: decode, {kind}": f"SmolLM2-135M, text only, {kind}" for kind in ("4-bit", "bfloat16")}

TABLES = {
    "headline": _by_model(
        "One sequence",
        [
            *_with_peers("**Decode**, tokens per second", "decode", "vllm", "stock"),
            *_with_peers("**Prefill** of 2,048, tokens per second", "prefill", "vllm", "stock"),
            *_with_peers("**Peak memory** in that prefill, GB", "peak memory (GB)", "stock"),
        ],
    ),
    "turns": _by_model(
        "Milliseconds",
        [
            *_with_peers("64 more tokens", "64 more tokens (ms)", "stock"),
            *_with_peers("256 more tokens", "256 more tokens (ms)", "stock"),
            *(Measure(f"{n} more tokens, a new length", f"{n} more tokens, new (ms)") for n in (37, 150, 700)),
            Measure("The slowest new length", "slowest new length (ms)"),
            *_with_peers("A follow-up turn of 64, to its first token", "follow-up turn (ms)", "stock"),
            Measure("- vLLM, a request of 64", "prompt of 64 (ms)", "vllm", beside="follow-up turn (ms)"),
        ],
    ),
    "first token": _by_model(
        "To the first token",
        [
            Measure("First request, with kernels to compile, s", "first token, compiling (s)"),
            Measure("First request, with kernels cached, s", "first token, cached (s)"),
            Measure("A later request, ms", "later request (ms)"),
        ],
    ),
    "decode": _by_model(
        "Tokens per second",
        [
            *_with_peers("After 2,048 tokens", "decode at 2k", "vllm"),
            Measure("After 32,768", "decode at 32k"),
            Measure("Top-p", "top-p"),
            Measure("LoRA", "LoRA"),
            *_with_peers("Batch of 8, in total", "batch 8", "vllm"),
        ],
    ),
    "critical path": Table("On the critical path", suite="critical path"),
    "other models": _by_model(
        "Tokens per second",
        [*_with_peers("Decode", "decode", "stock"), *_with_peers("Prefill of 2,048", "prompt-2049", "stock")],
        OTHER_MODELS,
    ),
    "generation": _by_model(
        "Tokens per second",
        [
            *(m for n in (1, 20, 200, 20000, 32768) for m in _with_peers(f"Prompt of {n:,}", f"prompt-{n}", "stock")),
            *(m for n in (2, 5, 16, 32, 64, 256) for m in _with_peers(f"Batch of {n}", f"batch-{n}", "vllm", "stock")),
            *_with_peers("Speculative, with three drafts that are all rejected", "speculative", "stock"),
            Measure("8-bit KV cache", "kv-8"),
            Measure("4-bit KV cache, after 8,000 tokens", "kv-4-at-8k"),
        ],
        MODELS | OTHER_MODELS,
    ),
    "weights": Table(
        "Llama-3.1-8B's weights",
        [
            Measure("Decode", "decode"),
            Measure("Stock's decode", "decode", "stock", beside="decode"),
            Measure("Prefill", "prompt-2049"),
            Measure("Stock's prefill", "prompt-2049", "stock", beside="prompt-2049"),
        ],
        _WEIGHTS,
    ),
    "op by op": _by_model(
        "Tokens per second", _with_peers("Decode with `EDGE0_STEP=0`", "op-by-op", "stock"), MODELS | OTHER_MODELS
    ),
    "vlm decode": Table(
        "Decode, tokens per second",
        [*_RATES, _side("Ours in mlx-lm", "mlx-lm"), _side("Share of that", "ours", over="mlx-lm"), _OP_BY_OP],
        {f"{name}: decode": heading for name, heading in _VLMS.items()} | _SMOLLM2,
    ),
    "vlm first token": Table(
        "First token, milliseconds", _TIMES, {f"{name}: first token": heading for name, heading in _VLMS.items()}
    ),
    "other packages": Table(
        "Milliseconds",
        [*_TIMES, _OP_BY_OP],
        {
            "whisper-small: transcribe 60 s": "mlx-whisper: whisper-small, 60 s of audio",
            "qwen3-asr-1.7b: transcribe 30 s": "mlx-audio: Qwen3-ASR-1.7B, 30 s of audio",
            **{f"flux-schnell: step at {n} px": f"mflux: a step of FLUX.1-schnell at {n} px" for n in (512, 1024)},
            **{
                f"bert: {model}, {texts}": f"mlx-embeddings: {model}, {texts}"
                for model in _BERTS
                for texts in ("one query", "32 passages")
            },
        },
    ),
    "hand-written": Table(
        "Calls per second",
        [*_RATES, _OP_BY_OP],
        {
            **{
                f"llama-1b: decode, {kind}": f"Llama, 1B, {kind}"
                for kind in ("4-bit", "bfloat16", "4-bit, attention spelled out", "4-bit, layer by layer")
            },
            **{f"small-networks: {kind}, a batch of 64": f"A small {kind}, a batch of 64" for kind in ("MLP", "CNN")},
        },
    ),
    "cold start": Table(
        "Seconds",
        [Measure("Ours", "ours", "cold start"), Measure("Stock", "stock", "cold start")],
        {
            "mlx-lm: first token": "mlx-lm's first token, greedy",
            "mlx-lm-sampled: first token": "mlx-lm's first token, sampled",
            "mlx-vlm: first token": "mlx-vlm's first token, sampled",
            "mlx-vlm-image: first token": "mlx-vlm's first token, sampled, after an image, with Qwen3-VL-2B",
            "lora: first iteration": "LoRA's first iteration",
            "dora: first iteration": "DoRA's first iteration",
        },
    ),
    "repairs": Table("Model", suite="repairs"),
    "layers": Table("Microseconds", suite="layers"),
    "server": Table("Tokens per second", suite="server"),
    "process": Table("Seconds, with loading", suite="process"),
    "edge0": Table(
        "Tier",
        [
            Measure("Decode", "decode", "edge0"),
            Measure("After 2,048 tokens", "decode at 2048", "edge0"),
            Measure("After 32,768", "decode at 32768", "edge0"),
            Measure("Prefill", "prefill of 2048", "edge0"),
            Measure("Peak memory at 2,048, GB", "peak memory at 2048 (GB)", "edge0"),
            Measure("Peak memory at 32,768, GB", "peak memory at 32768 (GB)", "edge0"),
        ],
        {"edge0-8b": "8B", "edge0-35b": "35B"},
    ),
    "streaming": Table("Model, and the caps", suite="streaming"),
    "kernels": Table("Microseconds", suite="kernels"),
    "attention": Table("Microseconds", suite="attention"),
    "delta": Table("Microseconds", suite="delta"),
    "fine-tuning": Table("Model", suite="fine-tuning"),
    "metal": Table("Microseconds", suite="metal"),
    "low precision": Table("Percent", suite="low precision"),
}


def look_up(figures: Figures, suite: str, subject: str, label: str) -> Figure | None:
    """Return a figure. vLLM's is the better of its runs with and without Machete."""
    suites = ("vllm", "vllm marlin") if suite == "vllm" else (suite,)
    found = [figures[key] for each in suites if (key := Key(each, subject, label)) in figures]
    best = min if label.endswith("(ms)") else max
    current = [figure for figure in found if not figure.run.outdated]
    return best(current or found, key=lambda figure: figure.value, default=None)


def card_name(run: Run) -> str:
    return run.card.removeprefix("NVIDIA ").split()[0]


def markdown(table: Table, figures: Figures) -> str:
    """Return a table, less its empty rows and columns, and a line that says where its figures come from."""
    measures, subjects = _whole_suite(table.suite, figures) if table.suite else (table.measures, table.subjects)
    cells: dict[tuple[Measure, str], Figure] = {}
    for measure in measures:
        for subject in subjects:
            figure = look_up(figures, measure.suite, subject, measure.label)
            if measure.over:
                figure = _ratio(figure, look_up(figures, measure.suite, subject, measure.over))
            if figure and (not measure.beside or Key("ours", subject, measure.beside) in figures):
                cells[measure, subject] = figure
    if not cells:
        return ""
    measures = [measure for measure in measures if any((measure, subject) in cells for subject in subjects)]
    shown = [subject for subject in subjects if any((measure, subject) in cells for measure in measures)]

    grid = [[table.corner, *(measure.heading for measure in measures)]]
    for subject in shown:
        values = (cells.get((measure, subject)) for measure in measures)
        grid.append([subjects[subject], *(f"{figure.value:,}" if figure else "" for figure in values)])
    if table.subjects_across:
        grid = [list(column) for column in zip(*grid, strict=True)]
    lines = ["| " + " | ".join(row) + " |" for row in grid]
    lines.insert(1, "|---|" + "--:|" * (len(grid[0]) - 1))
    return "\n".join([*lines, "", f"<sub>{_sources(cells, subjects)}</sub>"])


def _ratio(above: Figure | None, below: Figure | None) -> Figure | None:
    if not (above and below):
        return None
    ratio = above.value / below.value
    return Figure(round(ratio, 1 if ratio >= 2 else 2), above.run)


def _whole_suite(suite: str, figures: Figures) -> tuple[list[Measure], dict[str, str]]:
    keys = [key for key in figures if key.suite == suite]
    labels = list(dict.fromkeys(key.label for key in keys))
    labels.sort(key=lambda label: not label.startswith("ours"))
    ordered = sorted(keys, key=lambda key: key.label != labels[0])  # The rows come in the order of our own run.
    measures = [Measure(label[0].upper() + label[1:] if label.isascii() else label, label, suite) for label in labels]
    return measures, {key.subject: key.subject for key in ordered}


def _sources(cells: dict[tuple[Measure, str], Figure], subjects: dict[str, str]) -> str:
    """Name the card and the versions, and where they differ within a table, the figures that each gave."""
    groups: dict[str, list[tuple[Measure, str]]] = {}
    for cell, figure in cells.items():
        run = figure.run
        source = ", ".join(filter(None, (card_name(run), run.software, run.commit and f"commit {run.commit}")))
        groups.setdefault(source, []).append(cell)
    if len(groups) == 1:
        return f"{next(iter(groups))}."
    main = max(groups, key=lambda source: sum(not measure.beside for measure, _ in groups[source]))
    sentences = []
    for source, group in groups.items():
        if source != main:
            names = ", ".join(dict.fromkeys(_short_name(measure) for measure, _ in group))
            measures = {measure for measure, _ in group}
            if any(cell[0] in measures and cell not in group for cell in cells):
                names += f" ({', '.join(dict.fromkeys(subjects[subject] for _, subject in group))})"
            sentences.append(f"{names}: {source}.")
    return " ".join([*sentences, f"The rest: {main}."])


def _short_name(measure: Measure) -> str:
    return _PEERS.get(measure.suite) or measure.heading.replace("**", "")
