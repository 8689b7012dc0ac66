"""Switches the modules of a built model to our kernels. Each kind of module has a file here."""

import torch

from . import lfm2

__all__ = ["patch"]


def patch(model: torch.nn.Module) -> list[str]:
    """Switches `model` to our kernels in place, and returns the names of the modules changed.

    Parameters, hooks and the state dict stay as they are. A module whose structure is not
    recognised, or that is patched already, is left alone and is not listed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"causal_conv: model must be a torch.nn.Module, got {type(model).__name__}")
    # A fused layer reads the parameters of its `conv`, and never calls it.
    changed, never_called = [], set()
    for name, module in model.named_modules():
        if module not in never_called and lfm2.switch(module):
            changed.append(name)
        if isinstance(module, lfm2.FusedGate):
            never_called.add(module.conv)
    return changed
