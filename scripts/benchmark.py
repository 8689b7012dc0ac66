"""Times named workloads beside the copy floor, and beside whichever peers are installed.

Every contender's output is checked before it is timed. Writes a table, JSON and a chart.
"""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

import torch
from benchmarks import SUITES, report
from benchmarks.harness import OURS, Result, measure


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
        "--out", type=Path, default=Path("benchmark-results"), help="the folder to write"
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

    def wanted(contender: str) -> bool:
        return contender == OURS or any(fnmatch(contender, p) for p in arguments.peers.split(","))

    results: dict[str, list[Result]] = {}
    for number, (name, suite, row) in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {name}/{row.name}: ", end="", file=sys.stderr, flush=True)
        result = measure(row, suite.device, wanted)
        print(report.summary(result), file=sys.stderr)
        results.setdefault(name, []).append(result)
        report.write_json(results, arguments.out)  # an interrupted run keeps what it has

    print(report.write_tables(results, arguments.out))
    report.write_charts(
        {name: (SUITES[name].chart, results[name]) for name in results}, arguments.out
    )
    print(f"Written to {arguments.out}", file=sys.stderr)
    return 0 if all(OURS in r.microseconds for suite in results.values() for r in suite) else 1


if __name__ == "__main__":
    sys.exit(main())
