"""The published figures: a JSON file for each suite or survey, and the tables and charts of those.

On each of the `PAGES`, a suite's table lies between `<!-- figures: SUITE -->` and `<!-- end -->`.
"""

import re
from dataclasses import replace
from pathlib import Path

from . import SUITES, families, report
from .results import OURS, WITHOUT, BadResults, Result, Run, contenders, files_of_runs
from .survey import SURVEYS

REGION = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PAGES = ("benchmarks.md", "benchmarks/*.md", "internals/families.md")


def pages(docs: Path) -> dict[Path, str]:
    return {path: path.read_text() for pattern in PAGES for path in docs.glob(pattern)}


def suites_in(docs: Path) -> list[str]:
    """Those that have a region."""
    return [match[2] for page in pages(docs).values() for match in REGION.finditer(page)]


def published(docs: Path) -> dict[str, Run]:
    return {path.stem: Run.read(path) for path in files_of_runs(docs / "figures")}


def one_suite(run: Run, suite: str) -> Run:
    """The part of a run that is to be published, which must be whole and right."""
    if suite not in run.suites or suite not in SUITES | SURVEYS:
        raise BadResults(f"There is no suite {suite!r} to publish.")
    rows = run.suites[suite]
    # A survey's rows follow from its arguments, and its table counts them.
    wanted = SUITES[suite].rows if suite in SUITES else rows
    if odd := {row.name for row in wanted} ^ {row.name for row in rows}:
        raise BadResults(f"Publish {suite} whole. Missing or unknown: {', '.join(sorted(odd))}.")
    versions = {name: run.versions[name] for name in contenders(rows) if name in run.versions}
    part = replace(run, suites={suite: rows}, versions=versions, kept_peers=[])
    if wrong := part.wrong_rows():
        raise BadResults("Wrong results are not published.\n" + "\n".join(wrong))
    return part


def keep_peers(run: Run, earlier: Run, suite: str) -> None:
    """Gives `run` the earlier times of the peers that it left out, where they still hold.

    Peers take most of a run, and do not change with our code. Their times hold on the same kind of
    GPU with the same torch. A time by the host's clock holds only within its own run.
    """
    if run.gpu is None or (run.gpu, run.torch) != (earlier.gpu, earlier.torch):
        return
    left_out = set(contenders(earlier.suites[suite])) - {
        OURS,
        WITHOUT,
        *contenders(run.suites[suite]),
    }
    before = {row.name: row for row in earlier.suites[suite] if not row.host_time}
    baselines = {row.name: row.baseline for row in SUITES[suite].rows}
    for row in run.suites[suite]:
        if old := before.get(row.name):
            row.microseconds |= {n: time for n, time in old.microseconds.items() if n in left_out}
            row.failures |= {n: reason for n, reason in old.failures.items() if n in left_out}
            row.compare_with(baselines[row.name])
    run.kept_peers = [name for name in contenders(run.suites[suite]) if name in left_out]
    run.versions |= {n: version for n, version in earlier.versions.items() if n in run.kept_peers}


def caption(run: Run) -> str:
    text = ", ".join([run.machine, *map(" ".join, run.versions.items())]) + "."
    if run.kept_peers:
        text += f" Timed in another run, on such a GPU and torch: {', '.join(run.kept_peers)}."
    return text


def table(suite: str, rows: list[Result]) -> str:
    if suite == "families":
        return families.table(rows)
    return SURVEYS[suite].table(rows) if suite in SURVEYS else report.table(suite, rows)


def with_tables(page: str, runs: dict[str, Run]) -> str:
    """The page, with the table of each of these suites in its region."""

    def fill(match: re.Match[str]) -> str:
        opening, suite, closing = match.groups()
        if suite not in runs:
            return match[0]
        run = runs[suite]
        return f"{opening}\n{table(suite, run.suites[suite])}\n\n{caption(run)}\n\n{closing}"

    return REGION.sub(fill, page)


def publish(run: Run, suites: list[str], docs: Path) -> None:
    """Stores these suites of a run, if all of them can be published."""
    earlier = published(docs)
    parts = {suite: one_suite(run, suite) for suite in suites}
    if homeless := parts.keys() - suites_in(docs):
        raise BadResults(f"No page has a region for {', '.join(sorted(homeless))}.")
    for suite, part in parts.items():
        if suite in earlier and suite in SUITES:
            keep_peers(part, earlier[suite], suite)
        part.write(docs / "figures" / f"{suite}.json")


def rewrite(docs: Path) -> None:
    """Makes the pages' tables, and the charts that they show, from the stored figures."""
    runs, texts = published(docs), pages(docs)
    for path, page in texts.items():
        path.write_text(with_tables(page, runs))
    for suite, run in runs.items():
        if (chart := f"charts/{suite}.png") in "".join(texts.values()):
            (docs / chart).parent.mkdir(exist_ok=True)
            if suite in SURVEYS:
                SURVEYS[suite].write_chart(run, docs / chart)
            else:
                report.write_chart(suite, run, docs / chart)
