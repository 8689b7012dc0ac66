"""Makes `patch` report a layer of transformers that has a short convolution, but no adapter."""

import sys
from typing import Any

from ..adapter import ADAPTERS, Adapter
from ..bytecode import uncalled_children


def _is_mamba(layer: Any) -> bool:
    """Its mixers, which have a `D`, get our kernels from the drop-in package."""
    return hasattr(layer, "D")


def runs_on_the_drop_in(layer: Any) -> bool:
    version = getattr(sys.modules.get("causal_conv1d"), "__version__", "")
    return _is_mamba(layer) and version.endswith("+causal.conv")


class Unknown(Adapter):
    library = "transformers"
    parts = ("layer_idx",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        if not super().matches(layer) or _is_mamba(layer):
            return False
        others = (a for a in ADAPTERS if a is not cls and a.library == cls.library)
        return bool(uncalled_children(layer)) and not any(a.matches(layer) for a in others)

    @classmethod
    def obstacle(cls, layer: Any) -> str:
        return "its parts are not those of a layer that we know"
