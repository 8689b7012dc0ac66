"""Small networks of torch's convolutions, beside their patched copies."""

import copy

import torch
from torch import nn

from causal_conv import patch
from support import kernels_run, randn, runs_gpu_kernels
from support.tools import close


def network(rank=2):
    conv = getattr(nn, f"Conv{rank}d")
    return nn.Sequential(
        conv(4, 4, 3, padding=1, groups=4, padding_mode="reflect"),
        nn.Tanh(),
        conv(4, 6, 1, bias=False),
        conv(6, 2, 3, padding="same"),
    )


def twins(model, device):
    """A model, and its copy with every convolution patched."""
    patched = copy.deepcopy(model.to(device))
    assert len(patch(patched, dense=True)) == sum(hasattr(m, "groups") for m in model.modules())
    return model, patched


def image(device, rank=2, batch=2, length=5):
    return randn(batch, 4, *(3, 4, length)[-rank:], device=device)


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))


def assert_same_on_our_kernels(plain, patched, x):
    with kernels_run() as kernels:
        got = step(patched, x)
    assert bool(kernels) == runs_gpu_kernels(x.device.type)
    close(got, step(plain, x))
