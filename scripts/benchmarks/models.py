"""transformers' models at their real layer sizes, each bound to a choice of convolution."""

import functools
import importlib.util
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import causal_conv

from . import peers

PATCH = "patch"
_DELTA_NET = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "vocab_size": 32768}
RECURRENCES = {"torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"}
_TOY = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
_TOY_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


@dataclass(frozen=True)
class Model:
    """What `sizes` leaves out has transformers' default, which is a released model's."""

    folder: str  # in transformers.models
    prefix: str  # of its classes
    sizes: dict[str, Any]
    tokens: tuple[int, int]  # the batch and the length of a training step
    toy_sizes: dict[str, Any] = field(default_factory=dict)
    delta_net: str | None = None  # that layer's class, less the prefix

    def config(self, small: bool) -> Any:
        options = self.sizes | (_TOY | self.toy_sizes if small else {})
        config_class = getattr(transformers, f"{self.prefix}TextConfig", None)
        config_class = config_class or getattr(transformers, f"{self.prefix}Config")
        special_tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        layers = len(self.sizes["layer_types"])
        return config_class(**options, **special_tokens, num_hidden_layers=layers)

    def files(self, device: str) -> dict[str, Any]:
        """The model's Python module for each contender."""
        original = peers.causal_conv1d() if device == "cuda" else None
        packages = {"no package": None, **({peers.ORIGINAL: original} if original else {})}
        packages |= {"compat": causal_conv, PATCH: None}
        return {name: _bound_to(self.folder, package) for name, package in packages.items()}


MODELS = {
    "lfm2": Model(
        "lfm2",
        "Lfm2",
        {
            "hidden_size": 2048,
            "intermediate_size": 12288,
            "vocab_size": 65536,
            "num_key_value_heads": 8,
            "layer_types": [
                "full_attention" if i in (2, 5, 8, 10, 12, 14) else "conv" for i in range(16)
            ],
        },
        (4, 4096),
    ),
    "qwen3_5": Model("qwen3_5", "Qwen3_5", _DELTA_NET, (2, 4096), _TOY_HEADS, "GatedDeltaNet"),
    "qwen3_next": Model(
        "qwen3_next",
        "Qwen3Next",
        {**_DELTA_NET, "mlp_only_layers": [0, 1, 2, 3]},
        (2, 4096),
        _TOY_HEADS,
        "GatedDeltaNet",
    ),
    "olmo_hybrid": Model(
        "olmo_hybrid",
        "OlmoHybrid",
        _DELTA_NET,
        (2, 4096),
        {"num_attention_heads": 2},
        "GatedDeltaNet",
    ),
    "kimi_linear": Model(
        "kimi_linear",
        "KimiLinear",
        {**_DELTA_NET, "mlp_layer_types": ["dense"] * 4},
        (1, 1024),  # its PyTorch recurrence keeps several megabytes for each token
        {"linear_num_heads": 2, "linear_head_dim": 16},
        "DeltaAttention",
    ),
}


def patch(module: Any, layers: int) -> None:
    if len(causal_conv.patch(module)) != layers:
        sys.exit(f"patch does not recognise the layers of transformers {transformers.__version__}")


@functools.cache
def _bound_to(folder: str, package: Any) -> Any:
    """A fresh import of a model's file, which finds `package` as causal_conv1d, and no fla.

    fla refuses its gated backward on Hopper with Triton 3.6, so all run the PyTorch recurrence.
    Like fla's, it is kept from the compiler, which would unroll its loop over the chunks.
    """
    found: Any = importlib.util.find_spec(f"transformers.models.{folder}.modeling_{folder}")
    spec: Any = importlib.util.spec_from_file_location(f"{found.name}_{id(package)}", found.origin)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules.update({"causal_conv1d": package, "fla": None})  # type: ignore[dict-item]
    spec.loader.exec_module(module)
    for name in RECURRENCES & vars(module).keys():
        setattr(module, name, torch.compiler.disable(getattr(module, name)))
    return module
