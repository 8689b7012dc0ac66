"""fairseq's lightweight and dynamic convolution layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._light.functions import dynamicconv1d, lightconv1d
from .._runtime.autograd import needs_gradient
from .._runtime.checks import MAX_WIDTH, expect_flags, expect_integers, expect_numbers, refuse
from .._runtime.history import for_reading, saved_as_it_is
from .._runtime.tools import record_call
from ._incremental import Incremental, IncrementalState, count_tokens, holds_exactly, is_writable

# With `renorm_padding` a buffer has extra channels: 1 for an input, and 0 for padding. A count on
# the host would not advance in a CUDA graph. One channel would do, but eight keep the rows aligned.
_MARKS = 8


class _HeadConv(Incremental):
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
        expect_numbers(weight_dropout=weight_dropout)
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

    def extra_repr(self) -> str:
        names = ("kernel_size", "padding_l", "num_heads", "weight_dropout", "weight_softmax")
        return ", ".join([str(self.input_size), *(f"{n}={getattr(self, n)}" for n in names)])

    def _buffer(self, x: Tensor, incremental_state: IncrementalState | None) -> Tensor | None:
        """Checks a call, and returns the inputs that came before `x`, if any did."""
        if isinstance(x, Proxy) and incremental_state is None:
            return None  # fx has no shapes, and the op checks them when its graph runs
        if x.dim() != 3 or x.shape[2] != self.input_size:
            raise refuse("x", f"have shape (T, B, {self.input_size})", tuple(x.shape))
        if incremental_state is None:
            return None
        if self.padding_l != self.kernel_size - 1:
            causal = f"be kernel_size - 1 = {self.kernel_size - 1} to decode incrementally"
            raise refuse("padding_l", causal, self.padding_l)
        buffer: Tensor | None = incremental_state.get(self._key_in(incremental_state))
        if buffer is None:
            if not torch.compiler.is_compiling():
                self._expect_first_step(incremental_state, x.shape[0])
            return None
        if buffer.shape[1] != x.shape[1]:
            expected = f"have the batch of incremental_state, {buffer.shape[1]}"
            raise refuse("x", expected, tuple(x.shape))
        return buffer

    def _normalized(self, weight: Tensor) -> Tensor:
        if self.weight_softmax:
            weight = weight.softmax(-1)
        return F.dropout(weight, self.weight_dropout) if self.training else weight

    def _convolve(
        self,
        function: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        incremental_state: IncrementalState | None,
        buffer: Tensor | None,
        marks: int = 0,
    ) -> Tensor:
        """Convolves `x` after `buffer`, and advances that. Its last `marks` channels are ones."""
        convolve = partial(function, x.permute(1, 2, 0), weight, bias, padding_l=self.padding_l)
        if incremental_state is None:
            return convolve().permute(2, 0, 1)

        history, tokens = self.padding_l, x.shape[0]
        if buffer is not None and self._can_advance(buffer, x, weight, bias):
            states = buffer[..., : self.input_size].permute(1, 2, 0)
            y = convolve(initial_states=states, final_states_out=states)
            if marks:
                real = buffer[..., -marks:]
                real.copy_(F.pad(real[tokens:], (0, 0, 0, 0, 0, min(tokens, history)), value=1))
            count_tokens(buffer, buffer, tokens)
            return y.permute(2, 0, 1)

        past = None
        if buffer is not None:
            # Backward needs what the buffer holds now. Releases up to 0.2.0 left out its padding.
            kept = for_reading(buffer)[..., : self.input_size]
            past = saved_as_it_is(F.pad(kept, (0, 0, 0, 0, history - len(kept), 0)))
        y = convolve(initial_states=None if past is None else past.permute(1, 2, 0))
        tail = F.pad(x[max(tokens - history, 0) :], (0, marks), value=1)
        self._store(incremental_state, tail, tokens, history)
        return y.permute(2, 0, 1)

    def _can_advance(self, buffer: Tensor, x: Tensor, *parameters: Tensor | None) -> bool:
        """Whether the kernels can shift the buffer where it lies."""
        if torch.compiler.is_exporting():  # The program may be differentiated later.
            return False
        is_full = len(buffer) == self.padding_l and holds_exactly(buffer, x)
        return is_full and is_writable(buffer) and not needs_gradient(buffer, x, *parameters)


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
        return self._convolve(lightconv1d, x, weight, self.bias, incremental_state, buffer)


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
        renormalizes = self.weight_softmax and self.renorm_padding
        marks = _MARKS if renormalizes and incremental_state is not None else 0
        if marks and buffer is not None and buffer.shape[2] == self.input_size:
            buffer = self._migrate(incremental_state)
        if marks and buffer is not None and x.shape[0] > 0:
            is_real = F.pad(buffer.detach()[..., -1], (0, 0, 0, x.shape[0]), value=1)
            on_padding = is_real.unfold(0, self.kernel_size, 1).logical_not()
            weight = weight.masked_fill(on_padding.unsqueeze(2), -torch.inf)
        elif renormalizes:
            weight = _without_padding(weight, self.padding_l)
        weight = self._normalized(weight).permute(1, 2, 3, 0)
        bias = self.conv_bias
        return self._convolve(dynamicconv1d, x, weight, bias, incremental_state, buffer, marks)

    def _migrate(self, incremental_state: Any) -> Tensor:
        """Releases up to 0.2.0 stored the inputs alone, without padding or marks."""
        key = self._key_in(incremental_state)
        inputs = F.pad(incremental_state[key], (0, _MARKS), value=1)
        incremental_state[key] = F.pad(inputs, (0, 0, 0, 0, self.padding_l - len(inputs), 0))
        return incremental_state[key]  # type: ignore[no-any-return]

    def _check_query(self, x: Tensor, query: Tensor) -> None:
        if query.shape != (expected := (*x.shape[:2], self.query_size)):
            raise refuse("query", f"have shape {expected}", tuple(query.shape))


def _without_padding(weight: Tensor, padding_l: int, past: int = 0) -> Tensor:
    """`weight`, (T, B, H, K), with -inf for the taps that fall on padding.

    Only the pickled fx graphs of earlier releases pass `past`, the count of earlier tokens.
    """
    if isinstance(weight, Proxy):
        return record_call(_without_padding, weight, padding_l, past)
    tokens, width = weight.shape[0], weight.shape[3]
    taps = torch.arange(width, device=weight.device) - padding_l
    source = torch.arange(tokens, device=weight.device)[:, None] + taps
    on_padding = (source < -past) | (source >= tokens)
    return weight.masked_fill(on_padding[:, None, None], -torch.inf)
