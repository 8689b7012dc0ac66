"""Many rows, reported worst first and as a distribution. A row is named `group: call`."""

import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from pathlib import Path
from typing import Any

from . import report
from .harness import Row, measure_or_fail
from .results import OURS, Result


@dataclass(frozen=True)
class Survey:
    suite: str  # the one whose rows these resemble
    measure_name: str
    value: Callable[[Result], float | None]  # more is faster, and 1 is level

    def groups(self, results: list[Result]) -> dict[str, list[float]]:
        groups: dict[str, list[float]] = {}
        for result in results:
            if value := self.value_of(result):
                groups.setdefault(result.name.partition(":")[0], []).append(value)
        return dict(sorted(groups.items()))

    def value_of(self, result: Result) -> float:
        """A row that failed has 0, so that it comes first."""
        return 0 if OURS in result.failures else self.value(result) or 0

    def table(self, results: list[Result]) -> str:
        lines = [
            f"| Our {self.measure_name} | Rows | Geometric mean | Worst | Median | Best "
            "| Under 0.5 | Under 1 |",
            f"| --- |{' ---: |' * 7}",
        ]
        for name, values in self.groups(results).items():
            spread = (statistics.geometric_mean, min, statistics.median, max)
            cells = [name, len(values), *(f"{figure(values):.2f}" for figure in spread)]
            cells += [sum(value < limit for value in values) for limit in (0.5, 1)]
            lines.append(f"| {' | '.join(map(str, cells))} |")
        return "\n".join(lines)

    def chart(self, results: list[Result]) -> Any:
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        # Groups whose names agree up to a comma share a colour.
        kinds = groupby(self.groups(results).items(), lambda group: group[0].partition(",")[0])
        for colour, (_, groups) in enumerate(kinds):
            for style, (name, values) in zip(cycle(("-", "--", ":")), groups):
                label = f"{name} ({len(values)})"
                axes.ecdf(values, color=f"C{colour}", linestyle=style, label=label)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.2g}")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel=f"our {self.measure_name} (more is faster)", ylabel="rows at or under it")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    def run(self, rows: Sequence[Row], out: Path, device: str = "cuda") -> list[Result]:
        """Writes JSON to `out` and a chart beside it, prints the tables, and returns the rows."""
        results: list[Result] = []
        for number, row in enumerate(rows, 1):
            print(f"[{number}/{len(rows)}] {row.name}: ", end="", file=sys.stderr, flush=True)
            results.append(measure_or_fail(row, device, lambda _: True))
            print(report.summary(results[-1]), file=sys.stderr)
            results.sort(key=self.value_of)
            report.describe_run({self.suite: results}).write(out)  # an interrupted run keeps these
        print(report.machine(), self.table(results), report.table(self.suite, results), sep="\n\n")
        if report.can_draw():
            self.chart(results).savefig(out.with_suffix(".png"), dpi=report.DPI)
        return results


def exit_status(results: list[Result]) -> int:
    return int(any(OURS in result.failures for result in results))
