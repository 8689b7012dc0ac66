"""Stores a run's results in docs/figures, and rewrites the docs' tables and charts from there."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks import figures
from benchmarks.results import BadResults, Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", nargs="?", type=Path, help="a benchmark's JSON (default: only rewrite)"
    )
    parser.add_argument(
        "suites", nargs="*", help="those to store (default: all that have a table in the docs)"
    )
    parser.add_argument(
        "--docs", type=Path, default=Path(__file__).parents[1] / "docs", help="the docs' folder"
    )
    arguments = parser.parse_args()
    page = arguments.docs / "benchmarks.md"
    if not page.is_file():
        sys.exit(f"There is no {page}.")
    if not find_spec("matplotlib"):
        sys.exit("The charts need matplotlib (the `bench` extra).")
    if arguments.results:
        run, on_page = Run.read(arguments.results), figures.suites_in(arguments.docs)
        suites = arguments.suites or [suite for suite in run.suites if suite in on_page]
        if not suites:
            sys.exit(f"The docs have a table for none of {', '.join(run.suites)}.")
        figures.publish(run, suites, arguments.docs)
        for suite in run.suites:
            print(f"{suite}: {'published' if suite in suites else 'left out'}")
    figures.rewrite(arguments.docs)


if __name__ == "__main__":
    try:
        main()
    except BadResults as error:
        sys.exit(str(error))
