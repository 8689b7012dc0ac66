"""Results as Markdown tables and charts."""

import platform
import statistics
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import causal_conv
from causal_conv import _C

from . import SUITES, peers
from .charts import OUR_COLOUR, PEER_COLOURS, SHARE_LABEL, label_of, save_chart
from .results import OURS, Result, Run, contenders

LEAST_WORKSPACE = 0.001  # a table has no column for less
FEWEST_FOR_A_MEAN = 4  # speed-ups


def machine() -> str:
    cpu = f"{platform.machine()} ({_C.cpu_instruction_set()}, {torch.get_num_threads()} threads)"
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    return f"{gpu}{cpu}, torch {torch.__version__}, causal_conv {causal_conv.__version__}"


def describe_run(suites: dict[str, list[Result]]) -> Run:
    """These results of this process, with its hardware and versions."""
    timed = {name for rows in suites.values() for row in rows for name in row.microseconds}
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    versions = {name: version for name in sorted(timed) if (version := peers.version(name))}
    return Run(machine(), suites, gpu, str(torch.__version__), versions)


def summary(result: Result) -> str:
    times = [
        f"{name} {us:.1f} ({result.share(name):.0%})" for name, us in result.microseconds.items()
    ]
    failures = [f"{name}: {reason}" for name, reason in result.failures.items()]
    return ", ".join([f"floor {result.floor:.1f} us", *times, *failures])


def table(suite: str, results: list[Result], *, with_kernels: bool = False) -> str:
    def time(microseconds: float) -> str:
        return f"{microseconds:.{0 if microseconds >= 100 else 1}f}"

    def cell(result: Result, name: str) -> str:
        if name in result.failures:
            return "fails"
        if name in result.microseconds:
            return f"{time(result.microseconds[name])} ({result.share(name):.0%})"
        return ""

    def speedup(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}x" if value >= 1 else f"**{value:.2f}x**"

    columns = {"Case": [r.name for r in results], "Roofline": [time(r.floor) for r in results]}
    for name in contenders(results):
        columns["Ours" if name == OURS else name] = [cell(r, name) for r in results]
    if any(r.workspace >= LEAST_WORKSPACE for r in results):
        columns["Workspace"] = [f"{r.workspace:.1%}" for r in results]
    if speedups := [r.speedup for r in results if r.speedup]:
        columns["Speed-up"] = [speedup(r.speedup) for r in results]
    if with_kernels:
        columns["Kernels"] = [" + ".join(r.kernels.get(OURS, [])) for r in results]
    lines = [list(columns), ["---" if name in ("Case", "Kernels") else "---:" for name in columns]]
    lines += map(list, zip(*columns.values(), strict=True))
    if len(speedups) >= FEWEST_FOR_A_MEAN:
        cells = {"Case": "geometric mean", "Speed-up": speedup(statistics.geometric_mean(speedups))}
        lines.append([cells.get(column, "") for column in columns])
    shares = [r.share() for r in results if OURS in r.microseconds]
    if shares and suite in SUITES and SUITES[suite].mean_share:
        cells = {"Case": "mean share", "Ours": f"{statistics.mean(shares):.0%}"}
        lines.append([cells.get(column, "") for column in columns])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(run: Run) -> str:
    parts = [f"{run.machine}. Microseconds, and the share of the roofline that they reach."]
    for name, rows in run.suites.items():
        parts += [f"## {name}", table(name, rows, with_kernels=True)]
    return "\n\n".join(parts) + "\n"


def can_draw() -> bool:
    if not (found := find_spec("matplotlib")):
        print("No charts: they need matplotlib (the `bench` extra).", file=sys.stderr)
    return bool(found)


def share_bars(results: list[Result]) -> Any:
    """Our share of the floor as a bar, and each peer's as a mark on it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.9 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(contenders(results)):
        timed = [(row, r) for row, r in enumerate(results) if name in r.microseconds]
        rows, shares = [row for row, _ in timed], [100 * r.share(name) for _, r in timed]
        if name == OURS:
            axes.barh(rows, shares, height=0.7, color=OUR_COLOUR, label=label_of(name))
        elif timed:
            style: dict[str, Any] = {"marker": "oDs^vP"[(index - 1) % 6], "edgecolors": "black"}
            colour = PEER_COLOURS[(index - 1) % len(PEER_COLOURS)]
            axes.scatter(shares, rows, s=30, color=colour, label=name, zorder=3, **style)
    axes.axvline(100, color="grey", linewidth=1)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set(xlabel=SHARE_LABEL, ylim=(len(results) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False, columnspacing=1)
    return figure


def write_chart(name: str, run: Run, path: Path) -> None:
    suite = SUITES[name]
    save_chart((suite.chart or share_bars)(run.suites[name]), suite.title or name, run.gpu, path)
