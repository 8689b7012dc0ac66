"""From the NVIDIA architectures that are wanted to those that a given nvcc will compile."""

import re
from collections.abc import Callable
from typing import NamedTuple

from . import CannotBuild
from .machine import Nvcc, Version, dotted

OLDEST = (7, 0)  # the first with __grid_constant__
PORTABLE = "8.0 9.0+PTX 10.0 12.0"  # the last two only where nvcc has them

# The names that torch accepts in TORCH_CUDA_ARCH_LIST, with the meaning that it gives them.
_NAMES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


class Architecture(NamedTuple):
    version: Version
    suffix: str = ""  # "a" or "f", for code that runs on fewer GPUs
    ptx: bool = False

    def __str__(self) -> str:
        return dotted(self.version) + self.suffix + "+PTX" * self.ptx

    def flags(self) -> list[str]:
        sm = f"{self.version[0]}{self.version[1]}{self.suffix}"
        machine = "90a" if sm == "90" else sm  # runs on the same GPUs, and has wgmma
        portable = [f"-gencode=arch=compute_{sm},code=compute_{sm}"] * self.ptx
        return [f"-gencode=arch=compute_{machine},code=sm_{machine}", *portable]


def parse(text: str) -> list[Architecture]:
    found = []
    for entry in re.findall(r"[^\s;,]+", text):
        if (name := entry.removesuffix("+PTX")) in _NAMES:
            found += parse(_NAMES[name])
        elif parts := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry):
            found.append(Architecture((int(parts[1]), int(parts[2])), parts[3], bool(parts[4])))
        else:
            raise CannotBuild(
                "TORCH_CUDA_ARCH_LIST must hold entries like 8.0, 9.0+PTX or Hopper, got "
                f"{entry!r}. Correct it, or unset it to build for this machine's GPUs."
            )
    return found


def portable(nvcc: Nvcc) -> list[Architecture]:
    return [wanted for wanted in parse(PORTABLE) if wanted.version in nvcc.architectures]


def within_reach(
    wanted: list[Architecture], nvcc: Nvcc, note: Callable[[str], None]
) -> list[Architecture]:
    """Skips GPUs that are too old. One too new for nvcc gets PTX, which its driver compiles."""
    known = [version for version in nvcc.architectures if version >= OLDEST]
    has_ptx: dict[tuple[Version, str], bool] = {}
    for version, suffix, ptx in dict.fromkeys(wanted):
        if version < known[0]:
            note(
                f"architecture {dotted(version)} is left out: with nvcc {dotted(nvcc.version)} "
                f"the oldest is {dotted(known[0])}"
            )
            continue
        if version not in known:
            nearest = max(older for older in known if older < version)
            note(
                f"nvcc {dotted(nvcc.version)} does not know architecture {dotted(version)}, so it "
                f"gets {dotted(nearest)}+PTX. A newer nvcc would spare the first calls a delay"
            )
            version, suffix, ptx = nearest, "", True
        has_ptx[version, suffix] = ptx or has_ptx.get((version, suffix), False)
    if not has_ptx:
        raise CannotBuild(
            f"nvcc {dotted(nvcc.version)} can build for none of {' '.join(map(str, wanted))}. "
            f"The kernels need {dotted(OLDEST)} or newer, and CUDA 13 needs 7.5. Point CUDA_HOME "
            "at CUDA 12 for a Volta GPU, or set CAUSAL_CONV_BACKEND=cpu."
        )
    return [Architecture(*key, ptx) for key, ptx in sorted(has_ptx.items())]
