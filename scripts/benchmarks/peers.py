"""Other implementations of the causal convolution. All are optional but PyTorch's."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import engines
from .harness import Call, Contender

ORIGINAL, GYM = "causal-conv1d", "attention-gym"
LONGEST_BAND = 512  # tokens: beyond them, fairseq unfolds its input and builds no band matrix


@cache
def causal_conv1d() -> Any:
    """The original package, and never our stand-in for it."""
    try:
        module = importlib.import_module("causal_conv1d")
    except ImportError:
        return None
    return None if "causal.conv" in module.__version__ else module


def has_fla() -> bool:
    """Does not import it: that takes seconds, which a run without it should not spend."""
    return importlib.util.find_spec("fla") is not None


@cache
def fla(module: str = "causal_conv1d") -> Any:
    os.environ.setdefault("FLA_GLUON", "1")  # its fast back end, for channel-last widths 2 to 4
    return importlib.import_module(f"fla.modules.{module}")


def has_gym() -> bool:
    """Its convolution is written in the CuTe DSL, which it does not require."""
    return all(importlib.util.find_spec(name) is not None for name in ("attn_gym", "cutlass"))


@cache
def gym() -> Any:
    return importlib.import_module("attn_gym.linear.short_conv")


def version(peer: str) -> str:
    """The release of a peer that has been timed. It is empty for those that are part of torch."""
    if peer == ORIGINAL:
        return str(causal_conv1d().__version__)
    if peer == "fla":
        return str(importlib.import_module("fla").__version__)
    if peer == GYM:
        return importlib.metadata.version("attn-gym")
    if peer in engines.FILES:
        return engines.version(peer)
    if peer == "cuDNN":
        folder = Path(cudnn()._name).parents[3]  # type: ignore[union-attr]
        installed = importlib.metadata.distributions(path=[str(folder)])
        return next((d.version for d in installed if d.name.startswith("nvidia-cudnn")), "")
    return ""


def torch_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    y = F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=x.shape[1])
    y = y[..., : x.shape[2]]
    return F.silu(y) if activation else y


def shifted_sum(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    width, seqlen = weight.shape[1], x.shape[2]
    padded = F.pad(x, (width - 1, 0))
    y = sum(
        (weight[:, k, None] * padded[..., k : k + seqlen] for k in range(width)),
        start=x.new_zeros(()),
    )
    y = y if bias is None else y + bias[:, None]
    return F.silu(y) if activation else y


def fft_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    n = 2 * max(x.shape[2], weight.shape[1])
    spectrum = torch.fft.rfft(x.float(), n) * torch.fft.rfft(weight.float().flip(1), n)
    y: Tensor = torch.fft.irfft(spectrum, n)[..., : x.shape[2]] + bias[:, None]
    return y.to(x.dtype)


def fairseq_conv1d(x: Tensor, weight: Tensor) -> Tensor:
    """Causal light or dynamic convolution as a batched product, in fairseq's two ways.

    It takes the arguments of `lightconv1d` or `dynamicconv1d`, and computes time first.
    """
    (batch, dim, seqlen), x = x.shape, x.permute(2, 0, 1)
    filters = weight.permute(3, 0, 1, 2) if weight.dim() == 4 else weight
    heads, width = filters.shape[-2:]
    filters = filters.expand(seqlen, batch, heads, width)
    if seqlen > LONGEST_BAND:
        windows = F.pad(x, (0, 0, 0, 0, width - 1, 0)).unfold(0, width, 1)
        y = torch.bmm(windows.reshape(-1, dim // heads, width), filters.reshape(-1, width, 1))
    else:
        # Rows that are read one element shorter than they were written each move right by one.
        rows = F.pad(filters.flatten(1, 2).transpose(0, 1), (0, seqlen)).flatten(1)
        band = rows[:, :-seqlen].unflatten(1, (seqlen, -1))[..., width - 1 :]
        y = torch.bmm(band, x.reshape(seqlen, batch * heads, -1).transpose(0, 1)).transpose(0, 1)
    return y.reshape(seqlen, batch, dim).permute(1, 2, 0)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled afresh at its first call, for that call's shapes."""

    @cache
    def compile_once() -> Callable[..., Tensor]:
        torch.compiler.reset()
        torch._functorch.config.donated_buffer = False  # backward is run more than once
        return torch.compile(function, dynamic=False, fullgraph=True)

    return lambda *args, **kwargs: compile_once()(*args, **kwargs)


@cache
def cudnn() -> ctypes.CDLL | None:
    """cuDNN's own causal convolution, from 9.22 on. Its library works without the rest."""
    for folder in sys.path:
        path = Path(folder, "nvidia/cudnn/lib/libcudnn_ext.so.9")
        if path.exists() and hasattr(
            library := ctypes.CDLL(str(path)), "cudnnCausalConv1dNwhBackward"
        ):
            return library
    return None


def cudnn_contender(activation: str | None) -> Contender:
    """Forward, or backward if given `dy`. It takes only dense tensors, so it gets those."""
    codes = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}

    def prepare(x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor | None = None) -> Call:
        channel_last = x.stride(1) == 1

        def dense(tensor: Tensor) -> Tensor:
            return tensor.mT.contiguous().mT if channel_last else tensor.contiguous()

        x, weight, bias = dense(x), dense(weight.to(x.dtype)), bias.to(x.dtype)
        dy = None if dy is None else dense(dy)

        def run(direction: str, tensors: list[Tensor], *dtypes: int) -> None:
            function = getattr(cudnn(), f"cudnnCausalConv1d{'Nwh' * channel_last}{direction}")
            pointers = [torch.cuda.current_stream().cuda_stream, *(t.data_ptr() for t in tensors)]
            sizes = (*x.shape, weight.shape[1])
            if status := function(
                *map(ctypes.c_void_p, pointers), *sizes, *dtypes, int(bool(activation))
            ):
                raise RuntimeError(f"cuDNN status {status}")

        def call() -> Tensor | list[Tensor]:
            result = torch.empty_like(x)
            if dy is None:
                run("Forward", [x, weight, bias, result], codes[x.dtype])
                return result
            sums = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (weight, bias)]
            run(
                "Backward",
                [x, weight, bias, dy, result, *sums],
                codes[x.dtype],
                codes[torch.float32],
            )
            return [result, *(tensor.to(x.dtype) for tensor in sums)]

        return call

    return prepare
