"""Switches the modules of a built model to our kernels. Each kind of module has a file here."""

import torch

from . import conv, lfm2

__all__ = ["patch"]


def patch(model: torch.nn.Module, *, dense: bool = False) -> list[str]:
    """Switches `model` to our kernels in place, and returns the names of the modules changed.

    It takes LFM2's gated layers, and torch's own Conv1d, Conv2d and Conv3d where they have one
    input channel a group or a 1x1 filter. With `dense` it takes the other convolutions too: the
    same numbers in every process, at times slower than cuDNN.

    Parameters, hooks and the state dict stay as they are. A module whose structure is not
    recognised, or that is patched already, is left alone and is not listed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"causal_conv: model must be a torch.nn.Module, got {type(model).__name__}")
    # A fused layer reads the parameters of its `conv`, and never calls it.
    changed, never_called = [], set()
    for name, module in model.named_modules():
        if module not in never_called and (lfm2.switch(module) or conv.switch(module, dense)):
            changed.append(name)
        if isinstance(module, lfm2.FusedGate):
            never_called.add(module.conv)
    return changed
