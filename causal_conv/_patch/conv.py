"""Turns torch's own convolution modules into their subclasses in causal_conv.nn."""

import math
from types import MethodType
from typing import Any

import torch

from ..nn import Conv1d, Conv2d, Conv3d

# By exact type: a subclass has a forward of its own, or may rely on torch's.
_OURS = {torch.nn.Conv1d: Conv1d, torch.nn.Conv2d: Conv2d, torch.nn.Conv3d: Conv3d}


def switch(module: Any, dense: bool) -> bool:
    """Moves `module` to our kernels if it is a convolution to take, and says whether it did."""
    layer = type(module)
    if layer not in _OURS:
        return False
    if not (dense or module.in_channels == module.groups or math.prod(module.kernel_size) == 1):
        return False
    # accelerate moves a module's forward to `_old_forward`. Any other stand-in is someone's change.
    is_wrapped = hasattr(module, "_hf_hook")
    forward = module._old_forward if is_wrapped else module.forward
    if getattr(forward, "__func__", None) is not layer.forward or "_conv_forward" in vars(module):
        return False
    module.__class__ = _OURS[layer]
    if is_wrapped:
        module._old_forward = MethodType(type(module).forward, module)
    else:
        vars(module).pop("forward", None)  # a removed hook leaves the former one bound here
    return True
