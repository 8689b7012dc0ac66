"""Reports a layer of transformers that convolves as the ones that we fuse do, with other parts."""

from typing import Any

from ..adapter import ADAPTERS, Adapter
from ..bytecode import uncalled_children


class Unknown(Adapter):
    library = "transformers"
    parts = ("layer_idx",)

    @classmethod
    def matches(cls, layer: Any) -> bool:
        if not super().matches(layer) or hasattr(layer, "D"):  # Mamba's are for the stand-in
            return False
        others = (a for a in ADAPTERS if a is not cls and a.library == cls.library)
        return bool(uncalled_children(layer)) and not any(a.matches(layer) for a in others)

    @classmethod
    def obstacle(cls, layer: Any) -> str:
        return "its parts are not those of a layer that we know"
