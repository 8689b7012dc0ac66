"""The causal convolution as a module."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .._causal.arguments import check_history, refuse_channels
from .._causal.functions import causal_conv1d_fn, causal_conv1d_update
from .._causal.ops import empty_states
from .._runtime.checks import MAX_WIDTH, activation_code, expect_integers, refuse
from .._runtime.tools import record_call


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dilation: int,
    keywords: dict[str, Any],
) -> Any:
    return causal_conv1d_fn(x, weight, bias, activation=activation, dilation=dilation, **keywords)


class CausalConv1d(torch.nn.Module):
    """A causal depthwise convolution of (batch, dim, seqlen) inputs.

    Its parameters have the shapes and the initial distribution of those of
    `torch.nn.Conv1d(dim, dim, width, groups=dim)`, so each loads the other's state dict.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        dim: int,
        width: int,
        bias: bool = True,
        activation: str | None = None,
        dilation: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        # Conv1d's third argument is its width, which may be 1.
        if bias not in (True, False, None) or (type(bias) is int and bias and dim == width):
            raise TypeError(
                f"causal_conv: bias must be True or False, got {bias!r}. "
                "The arguments are CausalConv1d(dim, width, bias, activation)."
            )
        expect_integers(dim=dim, width=width, dilation=dilation)
        activation_code(activation)
        if dim < 0:
            raise refuse("dim", "not be negative", dim)
        if not 1 <= width <= MAX_WIDTH:
            raise refuse("width", f"be from 1 to {MAX_WIDTH}", width)
        check_history(width, dilation)
        self.dim, self.width, self.activation, self.dilation = dim, width, activation, dilation
        self.weight = torch.nn.Parameter(torch.empty(dim, 1, width, device=device, dtype=dtype))
        self.register_parameter(
            "bias", torch.nn.Parameter(self.weight.new_empty(dim)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.width**-0.5
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor, **keywords: Any) -> Any:
        """`causal_conv1d_fn`, with any of its other keywords."""
        weight, bias, activation, dilation = self.weight, self.bias, self.activation, self.dilation
        if isinstance(keywords, Proxy):  # fx has one value for all the keywords of its root
            return record_call(_forward, x, weight, bias, activation, dilation, keywords)
        try:
            return _forward(x, weight, bias, activation, dilation, keywords)
        except RuntimeError:
            self._blame_channels(x)
            raise

    def step(self, x: Tensor, conv_state: Tensor, **keywords: Any) -> Tensor:
        """`causal_conv1d_update`, with any of its other keywords."""
        weight, bias, activation, dilation = self.weight, self.bias, self.activation, self.dilation
        try:
            return causal_conv1d_update(
                x, conv_state, weight, bias, activation, dilation=dilation, **keywords
            )
        except RuntimeError:
            self._blame_channels(x)
            raise

    def _blame_channels(self, x: Tensor) -> None:
        """A function cannot tell whether `x` or `weight` has the wrong channels. A module can."""
        if x.dim() in (2, 3) and x.shape[1] != self.weight.shape[0]:
            raise refuse_channels("x", x, self.weight.shape[0]) from None

    def allocate_state(self, slots: int, extra: int = 0) -> Tensor:
        """Zeros for `step`: (slots, dim, history + extra). `extra` is the most it can roll back."""
        expect_integers(slots=slots, extra=extra)
        if slots < 0 or extra < 0:
            raise refuse("slots and extra", "not be negative", f"{slots} and {extra}")
        columns = (self.width - 1) * self.dilation + extra
        # Channel-last, so that a warp's accesses coalesce whatever the number of columns.
        return empty_states(self.weight, slots, self.dim, columns, None).zero_()

    def extra_repr(self) -> str:
        return (
            f"{self.dim}, {self.width}, bias={self.bias is not None}, "
            f"activation={self.activation!r}, dilation={self.dilation}"
        )
