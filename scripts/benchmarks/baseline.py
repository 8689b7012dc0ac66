"""Compares our times in two runs, row by row."""

from .results import OURS, Run

ALLOWED_LOSS = 0.03

Times = dict[str, float]  # our microseconds, by "suite/row"


def times(runs: list[Run]) -> Times:
    return {
        f"{suite}/{row.name}": row.microseconds[OURS]
        for run in runs
        for suite, rows in run.suites.items()
        for row in rows
        if OURS in row.microseconds
    }


def ratios(before: Times, now: Times) -> dict[str, float]:
    """The time now over the time before, worst first, for the rows that both runs have."""
    found = {row: now[row] / before[row] for row in now if row in before}
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def losers(before: Times, now: Times) -> list[str]:
    return [row for row, ratio in ratios(before, now).items() if ratio > 1 + ALLOWED_LOSS]


def table(before: Times, now: Times) -> str:
    lines = ["| Case | Baseline | Now | Ratio |", "| --- | ---: | ---: | ---: |"]
    for row, ratio in ratios(before, now).items():
        lines.append(f"| {row} | {before[row]:.2f} | {now[row]:.2f} | {ratio:.3f} |")
    lines += [f"| {row} | not timed | {now[row]:.2f} | |" for row in now if row not in before]
    return "\n".join(lines)
