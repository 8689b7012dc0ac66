"""What all charts share: their colours, their labels, and a title that names the hardware."""

from pathlib import Path
from typing import Any

from .results import OURS

DPI = 110
OUR_COLOUR = "#e6550d"
PEER_COLOURS = ("#3b6ea5", "#8fb4d9", "#5c5c5c", "#a3a3a3", "#d4d4d4")
SHARE_LABEL = "% of the roofline (more is faster)"


def label_of(contender: str) -> str:
    return {OURS: "ours (causal_conv)", "compiled": "torch.compile"}.get(contender, contender)


def save_chart(figure: Any, title: str, gpu: str | None, path: Path) -> None:
    """Adds the hardware to the first line of the title, so that the image can stand alone."""
    subject, newline, details = title.partition("\n")
    figure.suptitle(f"{subject}, on {f'one {gpu}' if gpu else 'the CPU'}{newline}{details}")
    figure.savefig(path, dpi=DPI)
