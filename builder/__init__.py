"""Decides what to build on this machine, and has CMake build it. It is not installed.

machine.py and installer.py ask, plan.py decides, extension.py runs CMake, and backend.py is what
pip calls.
"""

import contextlib
import sys


class CannotBuild(SystemExit):
    """Stops the install with a cause and its cure, and without a traceback to bury them."""

    def __init__(self, message: str) -> None:
        super().__init__(f"causal_conv: {message}")


def tell(text: str, end: str = "\n") -> None:
    """Prints to the user's terminal too, since pip and uv hide the output of a build."""
    print(text, file=sys.stderr, flush=True)
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            terminal.write(f"\r\x1b[K{text}{end}")
