"""The results of the stacks as JSON, and the docs' tables and charts of those.

A family, such as "video", has its table between `<!-- stacks: FAMILY -->` and `<!-- end -->` on the
page benchmarks/FAMILY.md, and its chart in charts/FAMILY.png.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import charts
from .stacks import COMPILED, EAGER, PATCHED, PATCHED_COMPILED, TORCH_PRODUCT, Case, Measurement

# {"machine": in words, "gpu": its name, "cases": {case: {variant: measurement}}}
Results = dict[str, Any]

_HEADINGS = {
    EAGER: "Eager",
    COMPILED: "Compiled",
    PATCHED: "`patch`",
    TORCH_PRODUCT: "`patch`, torch's conv",
    PATCHED_COMPILED: "`patch`, compiled",
}
_BARS = {
    EAGER: ("eager PyTorch", "#d0d0d0"),
    COMPILED: ("torch.compile", "#8c8c8c"),
    PATCHED: ("causal_conv.patch", charts.OUR_COLOUR),
}
_ABOVE: dict[str, Any] = {"bbox_to_anchor": (0.5, 1), "ncols": len(_BARS), "frameon": False}
_DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32"}


def read(path: Path) -> Results:
    return json.loads(path.read_text())  # type: ignore[no-any-return]


def write(results: Results, path: Path) -> None:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rounded, indent=1) + "\n")


def _timed(results: Results, cases: Sequence[Case]) -> dict[str, dict[str, Measurement]]:
    """The measurements that succeeded, by title and variant."""
    rows = {
        f"{case.title}, {_DTYPES[str(case.dtype)]}": {
            variant: m for variant, m in results["cases"].get(case.name, {}).items() if "ms" in m
        }
        for case in cases
    }
    return {title: row for title, row in rows.items() if row}


def _milliseconds(ms: float) -> str:
    return f"{ms:.{(ms < 100) + (ms < 10)}f}"


def table(results: Results, cases: Sequence[Case]) -> str:
    def cell(m: Measurement | None) -> str:
        if m is None:
            return ""
        memory = "" if m["peak_bytes"] is None else f" ({m['peak_bytes'] / 1e9:.1f})"
        return f"{_milliseconds(m['ms'])}{memory}"

    def speedup(row: dict[str, Measurement], peer: str) -> str:
        return f"{row[peer]['ms'] / row[PATCHED]['ms']:.2f}x" if {peer, PATCHED} <= {*row} else ""

    rows = _timed(results, cases)
    variants = [variant for variant in _HEADINGS if any(variant in row for row in rows.values())]
    headings = ["Call", *map(_HEADINGS.__getitem__, variants), "Over eager", "Over compiled"]
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)]]
    for title, row in rows.items():
        cells = [cell(row.get(variant)) for variant in variants]
        lines.append([title, *cells, speedup(row, EAGER), speedup(row, COMPILED)])
    units = "Milliseconds."
    if any(m["peak_bytes"] for row in rows.values() for m in row.values()):
        units += " In brackets is the peak memory in GB, beyond weights and inputs."
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    caption = f"{units} An empty cell was not measured."
    return f"{body}\n\n{caption} {results['machine']}."


def write_chart(results: Results, cases: Sequence[Case], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {name: row for name, row in _timed(results, cases).items() if {EAGER, PATCHED} <= {*row}}
    figure = Figure(figsize=(9, 1.7 + 0.56 * len(rows)), layout="constrained")
    axes = figure.subplots()
    legend = {}
    for offset, (variant, (label, colour)) in enumerate(_BARS.items(), -1):
        for index, row in enumerate(rows.values()):
            speed, text = 0, "not timed"
            if variant in row:
                speed, ms = row[EAGER]["ms"] / row[variant]["ms"], row[variant]["ms"]
                text = f"{speed:.1f}x, {_milliseconds(ms)} ms"
            legend[label] = axes.barh(index + 0.28 * offset, speed, height=0.26, color=colour)
            axes.bar_label(legend[label], [text], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [name.replace("`", "") for name in rows])
    axes.set(xlabel="speed-up over eager PyTorch (more is faster)", ylim=(len(rows) - 0.5, -0.5))
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{title} on one {results['gpu']}", fontweight="bold")
    axes.legend(legend.values(), legend, loc="lower center", **_ABOVE)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=charts.DPI)


def publish(docs: Path, families: Mapping[str, Any]) -> None:
    """Rewrites each family's table and chart from figures/stacks.json."""
    results = read(docs / "figures" / "stacks.json")
    for name, family in families.items():
        if not _timed(results, family.CASES):
            continue
        write_chart(results, family.CASES, family.TITLE, docs / "charts" / f"{name}.png")
        page, opening = docs / "benchmarks" / f"{name}.md", f"<!-- stacks: {name} -->\n"
        body = f"![{family.TITLE}](../charts/{name}.png)\n\n{table(results, family.CASES)}"
        before, after = re.split(f"{opening}.*?(?=<!-- end -->)", page.read_text(), flags=re.DOTALL)
        page.write_text(f"{before}{opening}\n{body}\n\n{after}")
