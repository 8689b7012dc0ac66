"""Which layers of a model mix tokens, and whether the boundaries of documents reach them all."""

from typing import Any

import torch
from torch.nn import Conv1d, Module

from ..bytecode import is_from
from ..children import unwrapped
from ..retype import plain_class, runs_own_methods
from .mixer import Mixer
from .packages import Function

# The models, by `model_type`, that hand their keywords to all layers that mix tokens, and separate
# attention where `position_ids` restart.
FUSED = {"lfm2", "lfm2_moe", "lfm3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
FUSED |= {"olmo_hybrid", "kimi_linear", "bailing_hybrid", "inkling_text", "lara_mini"}
_CONVOLVING = ("conv", "linear_attention")  # among `layer_types`
# These do so too, though Granite separates only flash attention. Their mixers are not fused.
MAMBA2 = {"mamba2", "bamba", "falcon_h1", "nemotron_h", "granitemoehybrid"}
_MAMBA2_FUNCTIONS = ("causal_conv1d_fn", "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined")


def is_model(module: Module) -> bool:
    """Whether it is a whole model of transformers, and not a layer."""
    return hasattr(type(module), "base_model_prefix")


def mixers_of(module: Module) -> list[Any]:
    """The layers that hold a depthwise filter, but for those of inner models such as encoders."""
    children = [child for child in module.children() if not is_model(child)]
    filters = [c for c in map(unwrapped, children) if isinstance(c, Conv1d) and c.groups > 1]
    if isinstance(module, Mixer) or filters:
        return [module]
    return [mixer for child in children for mixer in mixers_of(child)]


def is_all_fused(model: Any) -> bool:
    """Whether each convolution of a model in `FUSED` will be told the boundaries."""
    if not _hands_keywords_on(model):
        return False
    layers = zip(model.layers, model.config.layer_types, strict=False)
    if not all(mixers_of(layer) for layer, name in layers if name in _CONVOLVING):
        return False
    return all(isinstance(mixer, Mixer) and mixer.runs_fused() for mixer in mixers_of(model))


def packages_take_boundaries(model: Any, device: torch.device) -> bool:
    """Mamba-2's layers hand `seq_idx` to packages. transformers' own functions cannot take it."""
    mixers = mixers_of(model)
    if not (_hands_keywords_on(model) and all(map(is_transformers, mixers))):
        return False
    functions = (Function(mixer, f, device) for mixer in mixers[:1] for f in _MAMBA2_FUNCTIONS)
    return all("seq_idx" in function.takes for function in functions)


def _hands_keywords_on(model: Any) -> bool:
    """Someone else's `forward` may drop them. Dynamo cannot ask whose a function is."""
    if torch.compiler.is_compiling():
        return True
    layers = [getattr(layer, "_orig_mod", layer) for layer in model.layers]  # each may be compiled
    is_own = is_from(plain_class(model).forward, "transformers")
    return is_own and all(map(is_transformers, layers))


def is_transformers(layer: Any) -> bool:
    if isinstance(layer, Mixer):
        return layer.runs_fused()
    return runs_own_methods(layer, ["forward"]) and is_from(type(layer).forward, "transformers")
