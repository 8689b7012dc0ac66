"""fairseq's lightweight and dynamic convolution layers."""

import uuid
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._light.arguments import HeadArguments
from .._light.ops import dynamic, light
from .._runtime.checks import MAX_WIDTH, expect_flags, expect_integers, refuse
from .._runtime.tools import record_call

IncrementalState = dict[str, Any]

# The layer of this process that each key of an incremental state belongs to.
_owners: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()


class _HeadConv(nn.Module):
    """What both layers share: their options, and the buffer of inputs that decoding keeps."""

    def __init__(
        self,
        input_size: int,
        kernel_size: int,
        padding_l: int | None,
        num_heads: int,
        weight_dropout: float,
        weight_softmax: bool,
    ) -> None:
        super().__init__()
        expect_integers(input_size=input_size, kernel_size=kernel_size, num_heads=num_heads)
        expect_integers(padding_l=0 if padding_l is None else padding_l)
        expect_flags(weight_softmax=weight_softmax)
        if isinstance(weight_dropout, bool) or not isinstance(weight_dropout, Real):
            raise TypeError(f"causal_conv: weight_dropout must be a number, got {weight_dropout!r}")
        if input_size < 0:
            raise refuse("input_size", "not be negative", input_size)
        if num_heads < 1 or input_size % num_heads != 0:
            raise refuse("num_heads", f"divide input_size = {input_size}", num_heads)
        if not 1 <= kernel_size <= MAX_WIDTH:
            raise refuse("kernel_size", f"be from 1 to {MAX_WIDTH}", kernel_size)
        if padding_l is not None and not 0 <= padding_l < kernel_size:
            raise refuse(
                "padding_l", f"be from 0 to kernel_size - 1 = {kernel_size - 1}", padding_l
            )
        if not 0 <= weight_dropout <= 1:
            raise refuse("weight_dropout", "be from 0 to 1", weight_dropout)
        self.input_size, self.kernel_size, self.num_heads = input_size, kernel_size, num_heads
        self.padding_l = kernel_size - 1 if padding_l is None else padding_l
        self.weight_dropout, self.weight_softmax = weight_dropout, weight_softmax
        self._claim_key(None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_key(state.get("_key"))

    def reorder_incremental_state(
        self, incremental_state: IncrementalState | None, new_order: Tensor
    ) -> None:
        """Makes batch row `i` of this layer's buffer the old row `new_order[i]`."""
        if incremental_state is not None and self._key in incremental_state:
            buffer = incremental_state[self._key]
            incremental_state[self._key] = buffer.index_select(1, new_order)

    def extra_repr(self) -> str:
        names = ("kernel_size", "padding_l", "num_heads", "weight_dropout", "weight_softmax")
        return ", ".join([str(self.input_size), *(f"{n}={getattr(self, n)}" for n in names)])

    def _claim_key(self, former: str | None) -> None:
        """A reloaded layer keeps its key. A copy of a living one cannot: both may be in use."""
        is_free = former is not None and former not in _owners
        self._key = str(former) if is_free else f"causal_conv.{uuid.uuid4().hex}.input_buffer"
        _owners[self._key] = self

    def _buffer(self, x: Tensor, incremental_state: IncrementalState | None) -> Tensor | None:
        """Checks a call, and returns the inputs that came before `x`: kernel_size - 1 at most."""
        if isinstance(x, Proxy) and incremental_state is None:
            return None  # fx has no shapes, and the op checks them when its graph runs
        if x.dim() != 3 or x.shape[2] != self.input_size:
            raise refuse("x", f"have shape (T, B, {self.input_size})", tuple(x.shape))
        if incremental_state is None:
            return None
        if self.padding_l != self.kernel_size - 1:
            causal = f"be kernel_size - 1 = {self.kernel_size - 1} to decode incrementally"
            raise refuse("padding_l", causal, self.padding_l)
        buffer: Tensor | None = incremental_state.get(self._key)
        if buffer is None and not torch.compiler.is_compiling():
            _warn_if_under_way(incremental_state, x.shape[0])
        if buffer is not None and buffer.shape[1] != x.shape[1]:
            expected = f"have the batch of incremental_state, {buffer.shape[1]}"
            raise refuse("x", expected, tuple(x.shape))
        return buffer

    def _normalized(self, weight: Tensor) -> Tensor:
        if self.weight_softmax:
            weight = weight.softmax(-1)
        return F.dropout(weight, self.weight_dropout, self.training)

    def _convolve(
        self,
        function: Callable[[HeadArguments], Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        buffer: Tensor | None,
        incremental_state: IncrementalState | None,
    ) -> Tensor:
        inputs = x if buffer is None else torch.cat([buffer, x])
        past = inputs.shape[0] - x.shape[0]
        y = function(HeadArguments(inputs.permute(1, 2, 0), weight, bias, self.padding_l, past))
        if incremental_state is not None:
            kept = inputs[max(inputs.shape[0] - self.padding_l, 0) :]
            # A view would follow the caller's later writes to x, or keep a long chunk alive.
            is_small_copy = buffer is not None and x.shape[0] == 1
            incremental_state[self._key] = kept if is_small_copy else kept.clone()
        return y.permute(2, 0, 1)


def _warn_if_under_way(incremental_state: IncrementalState, tokens: int) -> None:
    """At a first step, the only buffers are those that earlier layers have just made."""
    for key, buffer in incremental_state.items():
        if str(key).startswith("causal_conv.") and (key not in _owners or len(buffer) > tokens):
            message = (
                "causal_conv: incremental_state has earlier tokens of other layers, but none of "
                "this one, which starts from zeros. A copied or rebuilt layer needs a new state."
            )
            return warnings.warn(message, RuntimeWarning, stacklevel=2)


class LightweightConv(_HeadConv):
    """A depthwise convolution of (T, B, C) input, with one filter a head.

    Args:
        input_size: the channels, C.
        kernel_size: the filter's width, K.
        padding_l: K - 1 or None for a decoder, K // 2 for an encoder.
        num_heads: H, which divides C.
        weight_dropout: the share of taps dropped in training, after the softmax.
        weight_softmax: normalize each filter.
        bias: add one value a channel.

    The weight is (H, 1, K). State dicts that hold it as (H, K) load too.
    """

    def __init__(
        self,
        input_size: int,
        kernel_size: int = 1,
        padding_l: int | None = None,
        num_heads: int = 1,
        weight_dropout: float = 0.0,
        weight_softmax: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__(
            input_size, kernel_size, padding_l, num_heads, weight_dropout, weight_softmax
        )
        expect_flags(bias=bias)
        self.weight = nn.Parameter(torch.empty(num_heads, 1, kernel_size))
        self.bias = nn.Parameter(torch.empty(input_size)) if bias else None
        self.register_load_state_dict_pre_hook(_accept_flat_weight)  # type: ignore[no-untyped-call]
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, incremental_state: IncrementalState | None = None) -> Tensor:
        """With `incremental_state`, a dict, `x` continues the earlier calls that were given it."""
        buffer = self._buffer(x, incremental_state)
        weight = self._normalized(self.weight[:, 0])
        return self._convolve(light, x, weight, self.bias, buffer, incremental_state)


def _accept_flat_weight(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    weight = state.get(f"{prefix}weight")
    if isinstance(weight, Tensor) and weight.dim() == 2:
        state[f"{prefix}weight"] = weight[:, None]


class DynamicConv(_HeadConv):
    """`LightweightConv` whose filters are a linear function of each token.

    Args:
        renorm_padding: leave the taps that fall on padding out of the softmax.
        bias: give that linear function a bias.
        conv_bias: add one value a channel to the output.
        query_size: the features that filters are made from; by default `input_size`.

    The other arguments are those of `LightweightConv`.
    """

    def __init__(
        self,
        input_size: int,
        kernel_size: int = 1,
        padding_l: int | None = None,
        num_heads: int = 1,
        weight_dropout: float = 0.0,
        weight_softmax: bool = False,
        renorm_padding: bool = False,
        bias: bool = False,
        conv_bias: bool = False,
        query_size: int | None = None,
    ) -> None:
        super().__init__(
            input_size, kernel_size, padding_l, num_heads, weight_dropout, weight_softmax
        )
        self.renorm_padding = renorm_padding
        self.query_size = input_size if query_size is None else query_size
        expect_flags(renorm_padding=renorm_padding, bias=bias, conv_bias=conv_bias)
        expect_integers(query_size=self.query_size)
        self.weight_linear = nn.Linear(self.query_size, num_heads * kernel_size, bias=bias)
        self.conv_bias = nn.Parameter(torch.empty(input_size)) if conv_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.weight_linear.reset_parameters()
        if self.conv_bias is not None:
            nn.init.zeros_(self.conv_bias)

    def forward(
        self,
        x: Tensor,
        incremental_state: IncrementalState | None = None,
        query: Tensor | None = None,
    ) -> Tensor:
        """Filters are made from `query`, (T, B, query_size), or else from `x`."""
        buffer = self._buffer(x, incremental_state)
        query = x if query is None else query
        if not isinstance(x, Proxy):
            self._check_query(x, query)
        weight = self.weight_linear(query).view(
            x.shape[0], x.shape[1], self.num_heads, self.kernel_size
        )
        if self.weight_softmax and self.renorm_padding:
            past = 0 if buffer is None else buffer.shape[0]
            weight = _without_padding(weight, self.padding_l, past)
        weight = self._normalized(weight).permute(1, 2, 3, 0)
        return self._convolve(dynamic, x, weight, self.conv_bias, buffer, incremental_state)

    def _check_query(self, x: Tensor, query: Tensor) -> None:
        if query.shape != (expected := (*x.shape[:2], self.query_size)):
            raise refuse("query", f"have shape {expected}", tuple(query.shape))


def _without_padding(weight: Tensor, padding_l: int, past: int) -> Tensor:
    """`weight`, (T, B, H, K), with -inf for the taps that fall on padding."""
    if isinstance(weight, Proxy):
        return record_call(_without_padding, weight, padding_l, past)
    tokens, width = weight.shape[0], weight.shape[3]
    taps = torch.arange(width, device=weight.device) - padding_l
    source = torch.arange(tokens, device=weight.device)[:, None] + taps
    on_padding = (source < -past) | (source >= tokens)
    return weight.masked_fill(on_padding[:, None, None], -torch.inf)
