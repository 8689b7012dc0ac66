"""torch's convolution modules, on our kernels."""

import torch
from torch import Tensor

from .._general.functions import pinned_conv


class Conv1d(torch.nn.Conv1d):
    """`torch.nn.Conv1d` on `causal_conv.conv1d`: the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        return pinned_conv(self, input)


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `causal_conv.conv2d`: the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        return pinned_conv(self, input)


class Conv3d(torch.nn.Conv3d):
    """`torch.nn.Conv3d` on `causal_conv.conv3d`: the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        return pinned_conv(self, input)
