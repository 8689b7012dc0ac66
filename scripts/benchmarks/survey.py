"""Many rows, reported worst first and as a distribution. A row is named `group: call`."""

import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from pathlib import Path

from . import report
from .harness import Row, measure_or_fail
from .results import OURS, Result


@dataclass(frozen=True)
class Survey:
    name: str
    measure_name: str
    value: Callable[[Result], float | None]  # more is faster, and 1 is level

    def kinds(self, results: list[Result]) -> dict[str, dict[str, list[float]]]:
        """The values of each group. Groups whose names agree up to a comma are of one kind."""
        kinds: dict[str, dict[str, list[float]]] = {}
        for result in sorted(results, key=lambda result: result.name):
            group = result.name.partition(":")[0]
            if value := self.value_of(result):
                kinds.setdefault(group.partition(",")[0], {}).setdefault(group, []).append(value)
        return kinds

    def value_of(self, result: Result) -> float:
        """A row that failed has 0, so that it comes first."""
        return 0 if OURS in result.failures else self.value(result) or 0

    def table(self, results: list[Result]) -> str:
        lines = [
            f"| Our {self.measure_name} | Rows | Geometric mean | Worst | Median | Best "
            "| Under 0.5 | Under 1 |",
            f"| --- |{' ---: |' * 7}",
        ]
        rows: dict[str, list[float]] = {}
        for kind, groups in self.kinds(results).items():
            rows |= groups
            if len(groups) > 1:
                rows[f"**{kind}, all**"] = [*chain.from_iterable(groups.values())]
        for name, values in rows.items():
            spread = (statistics.geometric_mean, min, statistics.median, max)
            cells = [name, len(values), *(f"{figure(values):.2f}" for figure in spread)]
            cells += [sum(value < limit for value in values) for limit in (0.5, 1)]
            lines.append(f"| {' | '.join(map(str, cells))} |")
        return "\n".join(lines)

    def write_chart(self, results: list[Result], path: Path) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for colour, groups in enumerate(self.kinds(results).values()):
            for style, (name, values) in zip(cycle(("-", "--", ":")), groups.items()):
                label = f"{name} ({len(values)})"
                axes.ecdf(values, color=f"C{colour}", linestyle=style, label=label)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.3g}")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel=f"our {self.measure_name} (more is faster)", ylabel="rows at or under it")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(path, dpi=report.DPI)

    def run(self, rows: Sequence[Row], out: Path, device: str = "cuda") -> list[Result]:
        """Writes JSON to `out` and a chart beside it, prints the tables, and returns the rows."""
        results: list[Result] = []
        for number, row in enumerate(rows, 1):
            print(f"[{number}/{len(rows)}] {row.name}: ", end="", file=sys.stderr, flush=True)
            results.append(measure_or_fail(row, device, lambda _: True))
            print(report.summary(results[-1]), file=sys.stderr)
            results.sort(key=self.value_of)
            report.describe_run({self.name: results}).write(out)  # an interrupted run keeps these
        print(report.machine(), self.table(results), report.table(self.name, results), sep="\n\n")
        if report.can_draw():
            self.write_chart(results, out.with_suffix(".png"))
        return results


LAYERS = Survey("layers", "speed-up over PyTorch", lambda result: result.speedup)
RANDOM = Survey("random", "share of the floor", Result.share)
SURVEYS = {survey.name: survey for survey in (LAYERS, RANDOM)}


def exit_status(results: list[Result]) -> int:
    return int(any(OURS in result.failures for result in results))
