"""The README's chart: whole models after `patch`, each over the fastest alternative that was timed.

The times are those of figures/stacks.json, and of the training table in benchmarks/models.md.
"""

from pathlib import Path
from typing import NamedTuple

from . import charts, stack_figures
from .stacks import COMPILED, EAGER, PATCHED

STACKS = {
    "wan": "Wan 2.1 VAE, decode",
    "hunyuan": "HunyuanVideo 1.5 VAE, decode",
    "qwen-image": "Qwen-Image VAE, decode",
    "ltx": "LTX VAE, decode",
    "mimi": "Mimi, convolutional decoder",
    "mimi-whole": "Mimi, decode with its transformer",
    "qwen": "Qwen3-Omni, convolutional decoder",
    "dac": "DAC, decoder",
}
LANGUAGE_MODELS = ("LFM2", "Qwen3.5")


class Bar(NamedTuple):
    title: str
    ms: float
    peers: dict[str, float]


def bars(docs: Path) -> list[Bar]:
    cases, found = stack_figures.read(docs / "figures" / "stacks.json")["cases"], []
    for name, title in STACKS.items():
        ms = {variant: m["ms"] for variant, m in cases[name].items() if "ms" in m}
        peers = {"eager": ms[EAGER]} | ({"torch.compile": ms[COMPILED]} if COMPILED in ms else {})
        found.append(Bar(title, ms[PATCHED], peers))
    lines = (docs / "benchmarks" / "models.md").read_text().splitlines()
    for model in LANGUAGE_MODELS:
        line = next(line for line in lines if line.startswith(f"| {model} |"))
        eager, _, _, _, _, compiled, both = line.split("|")[2:9]
        peers = {"eager": float(eager), "torch.compile": float(compiled)}
        found.append(Bar(f"{model}, compiled training step", float(both), peers))
    return found


def write_chart(docs: Path) -> None:
    from matplotlib.figure import Figure

    rows = bars(docs)
    figure = Figure(figsize=(9, 1.3 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        peer, theirs = min(row.peers.items(), key=lambda item: item[1])
        speedup, mark = theirs / row.ms, "*" * (len(row.peers) == 1)
        text = f"{speedup:.{1 + (speedup < 1.5)}f}x over {peer}{mark}"
        bar = axes.barh(place, speedup, height=0.7, color=charts.OUR_COLOUR)
        axes.bar_label(bar, [text], padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.33)
    axes.xaxis.set_major_formatter("{x:.0f}x")
    axes.spines[["top", "right"]].set_visible(False)
    title = "Speed-up from causal_conv.patch, over the fastest alternative that was timed"
    figure.suptitle(title, fontweight="bold")
    results = stack_figures.read(docs / "figures" / "stacks.json")
    note = f"bf16, on one {results['gpu']}. * Only eager PyTorch was timed."
    figure.supxlabel(note, fontsize=8, color="#555555")
    figure.savefig(docs / "charts" / "models.png", dpi=charts.DPI)
