"""Times named workloads beside the copy floor, and beside whichever peers are installed.

Every contender's output is checked before it is timed. Writes a table, JSON and a chart.
"""

import argparse
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import torch
from benchmarks import SUITES, baseline, report
from benchmarks.families import FAMILIES
from benchmarks.harness import measure_or_fail
from benchmarks.results import WITHOUT, BadResults, Result, Run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        default=["*"],
        help="suites or rows, with wildcards: short, 'short/mamba*', '*/*backward' (default: all)",
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument(
        "--peers", default="*", help="comma-separated names with wildcards, or none (default: all)"
    )
    parser.add_argument(
        "--without",
        choices=[family.name for family in FAMILIES],
        metavar="FAMILY",
        help="time the rows that this family of GPU kernels serves again, with it switched off",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="the folder to write"
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="RESULTS",
        help="an earlier run's JSON, or a folder of such files: "
        f"fail if a row takes over {baseline.ALLOWED_LOSS:.0%}% longer than it did there",
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    rows = [(name, suite, row) for name, suite in SUITES.items() for row in suite.rows]

    def matches(pattern: str, suite: str, row: str) -> bool:
        return fnmatch(suite, pattern) or fnmatch(f"{suite}/{row}", pattern)

    for pattern in arguments.patterns:
        if not any(matches(pattern, name, row.name) for name, _, row in rows):
            sys.exit(f"No row matches {pattern!r}. --list names them all.")
    rows = [(n, s, r) for n, s, r in rows if any(matches(p, n, r.name) for p in arguments.patterns)]
    if arguments.list:
        print("\n".join(f"{name}/{row.name}" for name, _, row in rows))
        return 0
    if not torch.cuda.is_available() and any(suite.device == "cuda" for _, suite, _ in rows):
        print("There is no GPU, so the rows that need one are left out.", file=sys.stderr)
        rows = [entry for entry in rows if entry[1].device != "cuda"]
    if not rows:
        return 1

    if family := arguments.without:
        rows = [(n, s, replace(r, baseline=WITHOUT, without=family)) for n, s, r in rows]

    earlier = {}
    if arguments.baseline:  # read first, since this run may write over it
        earlier = baseline.times(Run.read_all(arguments.baseline))
        if not any(f"{name}/{row.name}" in earlier for name, _, row in rows):
            sys.exit(f"{arguments.baseline} has none of the rows that are to be timed.")

    def wanted(contender: str) -> bool:
        return any(fnmatch(contender, p) for p in arguments.peers.split(","))

    results: dict[str, list[Result]] = {}
    for number, (name, suite, row) in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {name}/{row.name}: ", end="", file=sys.stderr, flush=True)
        result = measure_or_fail(row, suite.device, wanted)
        print(report.summary(result), file=sys.stderr)
        results.setdefault(name, []).append(result)
        run = report.describe_run(results)
        run.write(arguments.out / "results.json")  # an interrupted run keeps what it has

    print(tables := report.tables(run))
    (arguments.out / "results.md").write_text(tables)
    if report.can_draw():
        for name in results:
            report.write_chart(name, run, arguments.out / f"{name}.png")
    print(f"Written to {arguments.out}", file=sys.stderr)

    problems = run.wrong_rows()
    if family and not any(WITHOUT in r.kernels for timed in results.values() for r in timed):
        problems.append(f"{family} serves none of these rows.")
    if arguments.baseline:
        now = baseline.times([run])
        print(baseline.table(earlier, now))
        problems += [f"{row}: slower than the baseline" for row in baseline.losers(earlier, now)]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BadResults as error:
        sys.exit(str(error))
