"""Makes `patch` report a layer of transformers that has a short convolution, but no adapter."""

from typing import Any

from ..adapter import ADAPTERS, Adapter
from ..bytecode import uncalled_children


class Unknown(Adapter):
    library = "transformers"
    parts = ("layer_idx",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        # Mamba's mixers, which have a `D`, get our kernels from the drop-in package.
        if not super().matches(layer) or hasattr(layer, "D"):
            return False
        others = (a for a in ADAPTERS if a is not cls and a.library == cls.library)
        return bool(uncalled_children(layer)) and not any(a.matches(layer) for a in others)

    @classmethod
    def obstacle(cls, layer: Any) -> str:
        return "its parts are not those of a layer that we know"
