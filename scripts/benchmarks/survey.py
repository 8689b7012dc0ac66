"""Many rows, reported worst first and as a distribution. A row is named `group: call`."""

import random
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from . import charts, report
from .harness import Row, measure_or_fail
from .results import OURS, Result, Run

MOST_SHOWN = 32  # a chart draws larger speed-ups here


@dataclass(frozen=True)
class Survey:
    name: str
    measure_name: str
    value: Callable[[Result], float | None]  # more is faster, and 1 is level
    title: str  # of the chart
    is_share: bool = False  # its values are shown in percent, and otherwise as factors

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
        form, limits = (".0%", (0.25, 0.5)) if self.is_share else (".2f", (0.5, 1))
        lines = [
            f"| Our {self.measure_name} | Cases | Geometric mean | Worst | Median | Best "
            f"| Cases under {limits[0]:{form}} | Cases under {limits[1]:{form}} |",
            f"| --- |{' ---: |' * 7}",
        ]
        rows: dict[str, list[float]] = {}
        for kind, groups in self.kinds(results).items():
            rows |= groups
            if len(groups) > 1:
                rows[f"**{kind}, all**"] = [*chain.from_iterable(groups.values())]
        for name, values in rows.items():
            spread = (statistics.geometric_mean, min, statistics.median, max)
            cells = [name, len(values), *(f"{figure(values):{form}}" for figure in spread)]
            cells += [sum(value < limit for value in values) for limit in limits]
            lines.append(f"| {' | '.join(map(str, cells))} |")
        return "\n".join(lines)

    def write_chart(self, run: Run, path: Path) -> None:
        """A strip for each group: a dot for each row, and a line at the median."""
        from matplotlib.figure import Figure

        kinds = self.kinds(run.suites[self.name]).values()
        groups = {name: values for kind in kinds for name, values in kind.items()}
        figure = Figure(figsize=(8, 1.8 + 0.38 * len(groups)), layout="constrained")
        axes, jitter = figure.subplots(), random.Random(0)
        form = "{x:.0%}" if self.is_share else "{x:.3g}x"
        labels = []
        for place, (name, values) in enumerate(groups.items()):
            places = [place + jitter.uniform(-0.27, 0.27) for _ in values]
            shown = [min(value, MOST_SHOWN) for value in values]
            axes.scatter(shown, places, s=9, color=charts.OUR_COLOUR, alpha=0.55, linewidths=0)
            median = statistics.median(values)
            axes.vlines(median, place - 0.38, place + 0.38, color="black")
            labels.append(f"{name} (median {form.format(x=round(median, 1 + self.is_share))})")
        axes.axvline(1, color="grey", linewidth=1)
        note = "more is faster"
        if not self.is_share:
            axes.set_xscale("log", base=2)
            note += f"; over {MOST_SHOWN}x is drawn at {MOST_SHOWN}x"
        axes.xaxis.set_major_formatter(form)
        axes.set_yticks(range(len(groups)), labels)
        axes.set(xlabel=f"{self.measure_name} ({note})", ylim=(len(groups) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        charts.save_chart(figure, self.title, run.gpu, path)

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
            self.write_chart(report.describe_run({self.name: results}), out.with_suffix(".png"))
        return results


LAYERS = Survey(
    "layers",
    "speed-up over PyTorch",
    lambda result: result.speedup,
    "causal_conv on the layers of real models in bf16\nA dot is one layer in one layout",
)
RANDOM = Survey(
    "random",
    "share of the roofline",
    Result.share,
    "causal_conv on random 1-D calls of mixed dtypes\n"
    "A dot is one call, and 100% is the speed of a copy of the same bytes",
    is_share=True,
)
SURVEYS = {survey.name: survey for survey in (LAYERS, RANDOM)}


def exit_status(results: list[Result]) -> int:
    return int(any(OURS in result.failures for result in results))
