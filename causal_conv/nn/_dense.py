"""The dense and the transposed causal convolution as modules."""

from typing import Any

import torch
from torch import Tensor

from .._dense.arguments import STARTS
from .._dense.functions import dense_conv1d_fn, transposed_conv1d_fn
from .._runtime.checks import refuse
from ._conv import ShownAsOurs

Device = torch.device | str | None


class DenseConv1d(ShownAsOurs, torch.nn.Conv1d):
    """`dense_conv1d_fn`, with the parameters and the state dict of `torch.nn.Conv1d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        start: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if start not in STARTS:
            raise refuse("start", "be 'zeros' or 'replicate'", repr(start))
        sizes = in_channels, out_channels, kernel_size, stride
        super().__init__(*sizes, 0, dilation, groups, bias, device=device, dtype=dtype)
        self.start = start

    def forward(self, x: Tensor, **keywords: Any) -> Any:  # type: ignore[override]
        """Takes `prologue`, `residual`, `initial_states` and `return_final_states`."""
        return dense_conv1d_fn(
            x,
            self.weight,
            self.bias,
            stride=self.stride[0],
            dilation=self.dilation[0],
            groups=self.groups,
            start=self.start,
            **keywords,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, start={self.start!r}"


class TransposedConv1d(ShownAsOurs, torch.nn.ConvTranspose1d):
    """`transposed_conv1d_fn`, with the parameters and state dict of `torch.nn.ConvTranspose1d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int,
        *,
        groups: int = 1,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride
        super().__init__(*sizes, groups=groups, bias=bias, device=device, dtype=dtype)

    def forward(self, x: Tensor, **keywords: Any) -> Any:  # type: ignore[override]
        """Takes `prologue`, `initial_states` and `return_final_states`."""
        return transposed_conv1d_fn(
            x, self.weight, self.bias, stride=self.stride[0], groups=self.groups, **keywords
        )
