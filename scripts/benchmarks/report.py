"""Results as Markdown tables, JSON and charts."""

import json
import platform
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import causal_conv
from causal_conv._extension import _C

from .harness import OURS, Result

Results = dict[str, list[Result]]


def machine() -> str:
    cpu = f"{platform.machine()} ({_C.cpu_instruction_set()}, {torch.get_num_threads()} threads)"
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    return f"{gpu}{cpu}, torch {torch.__version__}, causal_conv {causal_conv.__version__}"


def summary(result: Result) -> str:
    times = [
        f"{name} {us:.1f} ({result.share(name):.0%})" for name, us in result.microseconds.items()
    ]
    failures = [f"{name}: {reason}" for name, reason in result.failures.items()]
    return ", ".join([f"floor {result.floor:.1f} us", *times, *failures])


def contenders(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(name for r in results for name in (*r.microseconds, *r.failures)))


def table(results: list[Result]) -> str:
    def cell(result: Result, name: str) -> str:
        if name in result.microseconds:
            return f"{result.microseconds[name]:.1f} ({result.share(name):.0%})"
        return "failed" if name in result.failures else ""

    names = contenders(results)
    lines = [["Row", "Floor", "Target", *names], ["---"] + ["---:"] * (len(names) + 2)]
    for result in results:
        target = "" if result.target is None else f"{result.target:.0%}"
        lines.append(
            [result.name, f"{result.floor:.1f}", target, *(cell(result, n) for n in names)]
        )
    if any(result.workspace >= 0.001 for result in results):
        column = ["Workspace", "---:", *(f"{result.workspace:.1%}" for result in results)]
        lines = [[*line, last] for line, last in zip(lines, column, strict=True)]
    if speedups := [result.speedup for result in results if result.speedup]:
        lines.append(["geometric mean"] + [""] * (len(lines[0]) - 1))
        values = [*(result.speedup for result in results), statistics.geometric_mean(speedups)]
        column = ["Speed-up", "---:", *(f"{value:.2f}x" if value else "" for value in values)]
        lines = [[*line, last] for line, last in zip(lines, column, strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_json(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    suites = {name: [asdict(result) for result in rows] for name, rows in results.items()}
    (folder / "results.json").write_text(
        json.dumps({"machine": machine(), "suites": suites}, indent=1)
    )


def write_tables(results: Results, folder: Path) -> str:
    parts = [f"{machine()}. Microseconds, and the floor's share of them."]
    parts += [f"## {name}\n\n{table(rows)}" for name, rows in results.items()]
    text = "\n\n".join(parts) + "\n"
    (folder / "results.md").write_text(text)
    return text


def share_bars(results: list[Result]) -> Any:
    """Our share of the floor as a bar, and each peer's as a mark on it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.3 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(contenders(results)):
        timed = [(row, r) for row, r in enumerate(results) if name in r.microseconds]
        rows, shares = [row for row, _ in timed], [100 * r.share(name) for _, r in timed]
        if name == OURS:
            axes.barh(rows, shares, height=0.7, color="#9ecae1", label=name)
        elif timed:
            marker = "oDs^vP"[(index - 1) % 6]
            axes.scatter(shares, rows, s=24, marker=marker, color=f"C{index}", label=name, zorder=3)
    axes.axvline(100, color="grey", linewidth=1)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set(xlabel="share of the copy floor, % (more is faster)", ylim=(len(results) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=6, frameon=False, columnspacing=1)
    return figure


def write_charts(
    suites: dict[str, tuple[Callable[[list[Result]], Any] | None, list[Result]]], folder: Path
) -> None:
    if find_spec("matplotlib") is None:
        print("No charts: they need matplotlib (the `bench` extra).", file=sys.stderr)
        return
    for name, (draw, results) in suites.items():
        (draw or share_bars)(results).savefig(folder / f"{name}.png", dpi=110)
