"""torch's convolution modules, on our kernels.

The plain ones end in our `_conv_forward`, so code that replaces either method keeps its effect.
TorchScript compiles no call of a base class, so each method spells out torch's formula for it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._general.modules import conv_forward, transposed_forward


class ShownAsOurs:
    def __repr__(self) -> str:
        return "causal_conv." + super().__repr__().removeprefix("causal_conv.")


class Conv1d(ShownAsOurs, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on `causal_conv.conv1d`: the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return super().forward(input)
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            return conv_forward(1, self, input, weight, bias)
        if self.padding_mode == "zeros":
            padding = self.padding
            return F.conv1d(input, weight, bias, self.stride, padding, self.dilation, self.groups)
        padded = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return F.conv1d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


class Conv2d(ShownAsOurs, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `causal_conv.conv2d`: the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return super().forward(input)
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            return conv_forward(2, self, input, weight, bias)
        if self.padding_mode == "zeros":
            padding = self.padding
            return F.conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)
        padded = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return F.conv2d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


class Conv3d(ShownAsOurs, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on `causal_conv.conv3d`: the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return super().forward(input)
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            return conv_forward(3, self, input, weight, bias)
        if self.padding_mode == "zeros":
            padding = self.padding
            return F.conv3d(input, weight, bias, self.stride, padding, self.dilation, self.groups)
        padded = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return F.conv3d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


class ConvTranspose1d(ShownAsOurs, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `causal_conv.conv_transpose1d`."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not is_scripting():
            return transposed_forward(1, self, input, output_size)
        stride, padding, gaps = self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, 1, gaps)  # type: ignore[arg-type]
        weight, bias, groups = self.weight, self.bias, self.groups
        return F.conv_transpose1d(input, weight, bias, stride, padding, extra, groups, gaps)  # type: ignore[arg-type]


class ConvTranspose2d(ShownAsOurs, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on `causal_conv.conv_transpose2d`."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not is_scripting():
            return transposed_forward(2, self, input, output_size)
        stride, padding, gaps = self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, 2, gaps)  # type: ignore[arg-type]
        weight, bias, groups = self.weight, self.bias, self.groups
        return F.conv_transpose2d(input, weight, bias, stride, padding, extra, groups, gaps)  # type: ignore[arg-type]


class ConvTranspose3d(ShownAsOurs, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on `causal_conv.conv_transpose3d`."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not is_scripting():
            return transposed_forward(3, self, input, output_size)
        stride, padding, gaps = self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, 3, gaps)  # type: ignore[arg-type]
        weight, bias, groups = self.weight, self.bias, self.groups
        return F.conv_transpose3d(input, weight, bias, stride, padding, extra, groups, gaps)  # type: ignore[arg-type]
