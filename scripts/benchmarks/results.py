"""What a run has measured, and its form as JSON."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

OURS = "causal_conv"
WITHOUT = "without"  # our own call, with a family of kernels switched off

# The peer that our speed-up is reported against. Of several, it is the fastest.
Baseline = str | tuple[str, ...] | None


class BadResults(Exception):
    """Results cannot be used as was asked. The message is for the user."""


@dataclass
class Result:
    name: str
    floor: float
    microseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    speedup: float | None = None
    workspace: float = 0  # ours, as a share of the tensor that the floor is counted in
    host_time: bool = False  # by the host's clock, and not the GPU's
    kernels: dict[str, list[str]] = field(default_factory=dict)  # of OURS and WITHOUT

    def share(self, contender: str = OURS) -> float:
        return self.floor / self.microseconds[contender]

    def fault(self) -> str | None:
        """What is wrong with our own results, if anything."""
        untimed = None if OURS in self.microseconds else "not timed"
        return self.failures.get(OURS) or self.failures.get(WITHOUT) or untimed

    def compare_with(self, baseline: Baseline) -> None:
        peers = baseline if isinstance(baseline, tuple) else (baseline,)
        times = [time for name, time in self.microseconds.items() if name in peers]
        if times and OURS in self.microseconds:
            self.speedup = min(times) / self.microseconds[OURS]


def contenders(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(name for r in results for name in (*r.microseconds, *r.failures)))


@dataclass
class Run:
    machine: str  # the hardware and our versions, in words
    suites: dict[str, list[Result]]
    gpu: str | None = None
    torch: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # of the peers that are not torch's
    kept_peers: list[str] = field(default_factory=list)  # their times are from another run

    def wrong_rows(self) -> list[str]:
        return [
            f"{suite}/{row.name}: {fault}"
            for suite, rows in self.suites.items()
            for row in rows
            if (fault := row.fault())
        ]

    def write(self, path: Path) -> None:
        """Puts each row on a line of its own, with five digits, so that a diff can be read."""
        rounded = json.loads(
            json.dumps(asdict(self)), parse_float=lambda text: float(f"{float(text):.5g}")
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(re.sub(r' ?(?=\{"name": )', "\n", json.dumps(rounded)) + "\n")

    @staticmethod
    def read(path: Path) -> "Run":
        def result(row: dict[str, Any]) -> Result:
            row.pop("target", None)  # files from older releases have one
            return Result(**row)

        try:
            fields = json.loads(path.read_text())
            suites = {name: [*map(result, rows)] for name, rows in fields.pop("suites").items()}
            return Run(suites=suites, **fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadResults(f"{path} is not a benchmark's results: {error!r}") from error

    @staticmethod
    def read_all(path: Path) -> list["Run"]:
        """Reads one file, or those of a folder."""
        return [*map(Run.read, files_of_runs(path) if path.is_dir() else [path])]


def files_of_runs(folder: Path) -> list[Path]:
    """Leaves out the results of whole VAEs and codecs, which have another form."""
    return sorted(path for path in folder.glob("*.json") if path.stem != "stacks")
