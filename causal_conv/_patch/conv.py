"""Turns torch's own convolution modules into their subclasses in causal_conv.nn."""

import math
from typing import Any

import torch

from ..nn import Conv1d, Conv2d, Conv3d
from .retype import own_class, retype, runs_own_methods

# By exact type: a subclass has a forward of its own, or may rely on torch's.
_OURS = {torch.nn.Conv1d: Conv1d, torch.nn.Conv2d: Conv2d, torch.nn.Conv3d: Conv3d}
# It tells a patched module from one that was built as ours, and travels with a copy or a pickle.
_MARK = "_causal_conv_patched"


def is_filter(module: Any) -> bool:
    return isinstance(module, tuple(_OURS))


def switch(module: Any, dense: bool, pointwise: bool) -> bool:
    """Moves `module` to our kernels if it is a convolution to take, and says whether it did."""
    layer = own_class(module)
    if layer not in _OURS or not runs_own_methods(module, ("forward", "_conv_forward")):
        return False
    is_depthwise, is_1x1 = module.in_channels == module.groups, math.prod(module.kernel_size) == 1
    if not (is_depthwise or (pointwise if is_1x1 else dense)):
        return False
    retype(module, layer, _OURS[layer])
    setattr(module, _MARK, True)
    return True


def restore(module: Any) -> bool:
    if not vars(module).pop(_MARK, False):
        return False
    for theirs, ours in _OURS.items():
        if isinstance(module, ours):
            retype(module, ours, theirs)
    return True
