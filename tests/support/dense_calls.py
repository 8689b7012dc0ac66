"""A dense causal call as data, and its comparison with the definition in fp64 on the CPU."""

import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import causal_conv
from causal_conv import Prologue
from support import (
    assert_gaps_untouched,
    assert_same_bits,
    assert_within_bound,
    kernels_run,
    randn,
    to_numpy,
)
from support.conv_calls import arrange, in_fp64, tf32
from support.guards import guarded_allocations

PROLOGUES = ["", "l2 silu affine", "rms modulated fp32", "elu", "snake", "rms snake log"]


def draw_prologue(kind, x):
    """`kind` names a norm, an activation and options, as in "rms silu affine"."""
    words = kind.split()

    def values(*shape):
        dtype = torch.float32 if "fp32" in words else x.dtype
        return randn(*shape, x.shape[1], dtype=dtype, device=x.device)

    batch = x.shape[:1] if "modulated" in words else ()
    is_affine = bool(batch) or "affine" in words
    return Prologue(
        norm=next((word for word in words if word in ("rms", "l2")), None),
        scale=values(*batch) if is_affine else None,
        shift=values(*batch) if is_affine else None,
        eps=1e-6,
        gain=x.shape[1] ** 0.5 if "l2" in words else 1.0,
        activation=next((word for word in words if word in ("silu", "elu", "snake")), None),
        alpha=values() if "snake" in words else None,
        beta=values() if "log" in words else None,
        log_scale="log" in words,
    )


def exact_prologue(x, p):
    """The value in fp64, and the size of the terms that fp32 would round on the way."""
    u = x.cpu().double().movedim(1, -1)
    if p is None:
        return u.movedim(-1, 1), 0 * u.movedim(-1, 1)

    def exact(values, absent):
        if values is None:
            return torch.tensor(absent)
        values = values.cpu().double()
        return values[(slice(None), *[None] * (u.dim() - 2))] if values.dim() == 2 else values

    if p.norm == "rms":
        u = F.rms_norm(u, u.shape[-1:], eps=p.eps)
    if p.norm == "l2":
        u = F.normalize(u, dim=-1, eps=p.eps)
    u = u * p.gain * exact(p.scale, 1.0)
    u, size = u + exact(p.shift, 0.0), u.abs() + exact(p.shift, 0.0).abs()
    if p.activation == "snake":
        alpha, beta = exact(p.alpha, 0.0), exact(p.alpha if p.beta is None else p.beta, 0.0)
        alpha, beta = (alpha.exp(), beta.exp()) if p.log_scale else (alpha, beta)
        size = size * (1 + (alpha / (beta + 1e-9)).abs())
        u = u + torch.sin(alpha * u) ** 2 / (beta + 1e-9)
    elif p.activation is not None:
        u = getattr(F, p.activation)(u)
    return u.movedim(-1, 1), size.movedim(-1, 1)


def assert_near(got, value, size, terms, name):
    real = torch.float64 if got.dtype == torch.float64 else torch.float32
    expected = SimpleNamespace(value=to_numpy(value), size=to_numpy(size))
    assert_within_bound(got, expected, terms, computed_in=real, name=name)


def after_prologue(x, prologue, functions=causal_conv):
    """What a call makes of `x`, checked. A filter as long as `x` leaves all of it in its state."""
    if x.shape[2] == 0:
        return x
    weight = x.new_zeros(x.shape[1], 1, 2, *[1] * (x.dim() - 3))
    function = functions.dense_conv1d_fn if x.dim() == 3 else functions.causal_conv3d_fn
    dilation = x.shape[2] if x.dim() == 3 else (x.shape[2], 1, 1)
    options = {"dilation": dilation, "groups": x.shape[1], "return_final_states": True}
    u = function(x, weight, prologue=prologue, **options)[1]
    assert_near(u, *exact_prologue(x, prologue), 16, "the prologue")
    return u


@dataclass
class Dense:
    input: tuple
    filters: int
    taps: tuple
    stride: tuple = (1, 1, 1)
    padding: tuple = (0, 0)
    dilation: tuple = (1, 1, 1)
    groups: int = 1
    padding_mode: str = "zeros"
    start: str = "zeros"
    prologue: str = ""
    residual: bool = False
    states: bool = False  # initial ones
    final: bool = True
    transposed: bool = False
    dtype: torch.dtype = torch.bfloat16
    layout: str = "channels_last"
    tf32: bool = True
    bias: bool = True
    other_layout: str | None = None  # of the states and the residual; by default the input's
    weight_layout: str = "contiguous"
    # Whether a second call repeats the prologue's bits, so that the product can be judged on those.
    repeats_prologue: bool = True

    @property
    def history(self):
        if self.transposed:
            return math.ceil(self.taps[0] / self.stride[0]) - 1
        return max(self.dilation[0] * (self.taps[0] - 1) + 1 - self.stride[0], 0)

    def function(self, functions=causal_conv, kind="fn"):
        options = {"stride": self.stride[0], "groups": self.groups}
        if self.transposed:
            name = "transposed_conv1d"
        elif len(self.taps) == 1:
            name = "dense_conv1d"
            options |= {"dilation": self.dilation[0], "start": self.start}
        else:
            name = "causal_conv3d"
            options |= {"stride": self.stride, "dilation": self.dilation, "start": self.start}
            options |= {"padding": self.padding, "padding_mode": self.padding_mode}
        return partial(getattr(functions, f"{name}_{kind}"), **options)

    def tensors(self, device):
        """((x, weight, bias), keywords)"""

        def draw(*shape, layout=self.other_layout or self.layout):
            return arrange(randn(*shape, dtype=self.dtype), layout, device)

        batch, channels, _, *space = self.input
        outer, inner = (channels, self.filters) if self.transposed else (self.filters, channels)
        x = draw(*self.input, layout=self.layout)
        weight = draw(outer, inner // self.groups, *self.taps, layout=self.weight_layout)
        bias = randn(self.filters, dtype=self.dtype, device=device) if self.bias else None
        keywords = {"prologue": draw_prologue(self.prologue, x)} if self.prologue else {}
        if self.states:
            keywords["initial_states"] = draw(batch, channels, self.history, *space)
        if self.residual:
            keywords["residual"] = draw(*self.define(*in_fp64(x, weight, None, None))[0].shape)
        return (x, weight, bias), keywords

    def define(self, u, weight, bias, past):
        """(y, final states) from the prologue's result, by torch's functions."""
        tokens, rank = u.shape[2], len(self.taps)
        if past is None:
            past = u[:, :, :1] if self.start == "replicate" else torch.zeros_like(u[:, :, :1])
            past = past.repeat_interleave(self.history, 2)
        line = torch.cat([past, u], 2)
        final = line[:, :, tokens:]
        bias = u.new_zeros(self.filters) if bias is None else bias
        if self.transposed:
            step = self.stride[0]
            whole = F.pad(
                F.conv_transpose1d(line, weight, None, step, groups=self.groups), (0, step)
            )
            return whole[:, :, self.history * step :][:, :, : tokens * step] + bias[:, None], final
        if rank == 3:
            height, width = self.padding
            mode = self.padding_mode.replace("zeros", "constant")
            line = F.pad(line, (width, width, height, height, 0, 0), mode)
        # The window of each output ends with the last token of its stride.
        line = line[:, :, max(self.stride[0] - self.dilation[0] * (self.taps[0] - 1) - 1, 0) :]
        convolve = F.conv1d if rank == 1 else F.conv3d
        options = self.stride[:rank], 0, self.dilation[:rank], self.groups
        return convolve(line, weight, bias, *options), final

    def check(self, device, functions=causal_conv):
        """Compares the output and the final states, and returns the kernels that ran."""
        (x, weight, bias), keywords = self.tensors(device)
        with tf32(self.tf32), guarded_allocations(), kernels_run() as kernels:
            result = self.function(functions)(
                x, weight, bias, **keywords, return_final_states=self.final
            )
        y, final = result if self.final else (result, None)
        self.compare(y, final, (x, weight, bias), keywords, functions)
        if self.final:
            assert final.untyped_storage().nbytes() == final.numel() * final.element_size()
        return kernels

    def compare(self, y, final, tensors, keywords, functions):
        prologue, real = keywords.get("prologue"), torch.promote_types(self.dtype, torch.float32)
        x, weight, bias, past = in_fp64(*tensors, keywords.get("initial_states"))
        roundings = torch.finfo(self.dtype).eps / torch.finfo(real).eps
        u, u_size = exact_prologue(x, prologue)
        doubt = 0 * u  # how far the call's own `u` may be from it, in roundings
        if self.repeats_prologue:
            (u,) = in_fp64(after_prologue(tensors[0], prologue, functions))
        elif prologue is not None:
            doubt = 24 * u_size + roundings * (u.abs() + torch.finfo(self.dtype).tiny)

        value, states = self.define(u, weight, bias, past)
        size, _ = self.define(*(t if t is None else t.abs() for t in (u, weight, bias, past)))
        # Two operands rounded to 11 bits are worth 2^13 roundings of fp32.
        terms = weight[0].numel() * (self.input[1] if self.transposed else 1)
        terms += 2**13 * (self.tf32 and self.dtype == torch.float32)
        no_past = past if past is None else 0 * past
        extra, _ = self.define(doubt, weight.abs(), None, no_past)
        if self.residual or self.transposed:  # the sum may be rounded before the last addition
            addend = 0 if bias is None else bias.abs().view(-1, *[1] * len(self.taps))
            extra = extra + (value.abs() + addend) * roundings
        if self.residual:
            value = value + keywords["residual"].cpu()
        assert_near(y, value, size + extra / (terms + 8), terms, "y")
        if final is not None and not doubt.any():
            assert_same_bits(final.cpu().contiguous(), states.to(final.dtype).contiguous())
        elif final is not None:
            assert_near(final, states, self.define(u_size, weight, None, no_past)[1], 16, "states")


@dataclass
class DenseUpdate(Dense):
    slots: int = 5
    conv_state_indices: list | None = None
    has_initial_state: list | None = None
    index_dtype: torch.dtype = torch.int32
    state_dtype: torch.dtype | None = None
    repeats_prologue: bool = False  # On the CPU, an element's bits depend on its place in a vector.

    def check(self, device, functions=causal_conv):
        """Compares each row with a call on its own state, and returns the kernels that ran."""
        (x, weight, bias), keywords = self.tensors(device)
        before = randn(self.slots, x.shape[1], self.history, dtype=self.state_dtype or self.dtype)
        slots = self.conv_state_indices or range(len(x))
        running = self.has_initial_state or [True] * len(x)
        for row, slot in enumerate(slots):  # what must not be read
            if slot < 0:
                x[row] = torch.nan
            elif not running[row]:
                before[slot] = torch.nan
        pool = arrange(before, self.other_layout or self.layout, device)
        indices = {
            name: torch.tensor(values, dtype=self.index_dtype, device=device)
            for name in ("conv_state_indices", "has_initial_state")
            if (values := getattr(self, name)) is not None
        }
        with tf32(self.tf32), guarded_allocations(), kernels_run() as kernels:
            y = self.function(functions, "update")(x, pool, weight, bias, **keywords, **indices)

        assert_gaps_untouched(pool)
        idle = [slot for slot in range(self.slots) if slot not in slots]
        assert_same_bits(pool[idle].cpu().contiguous(), before[idle])
        # A pool of another dtype holds values that have been rounded to both.
        coarser = min(self.dtype, pool.dtype, key=lambda dtype: dtype.itemsize)
        for row, slot in enumerate(slots):
            if slot < 0:
                assert not y[row].any()
                continue
            own = {name: _row_of(value, row) for name, value in keywords.items()}
            own["initial_states"] = before[slot, None].to(self.dtype) if running[row] else None
            final, tensors = pool[slot, None].to(coarser), (x[row, None], weight, bias)
            self.compare(y[row, None], final, tensors, own, causal_conv)
        return kernels


def _row_of(value, row):
    if isinstance(value, Prologue):
        return Prologue(*(_row_of(field, row) for field in value))
    return value[row, None] if torch.is_tensor(value) and value.dim() > 1 else value


def leaves_of(tensors, keywords):
    values = [*tensors, *keywords.values(), *keywords.get("prologue", ())]
    return [value.requires_grad_() for value in values if isinstance(value, torch.Tensor)]


def gradients(results, leaves):
    loss = sum((result.double().cpu().sin()).sum() for result in results)
    return torch.autograd.grad(loss, leaves)


def run_and_define(call, tensors, keywords):
    """Our results, and those of the definition in fp64."""
    x, *rest = *tensors, keywords.get("initial_states")
    u, _ = exact_prologue(x, keywords.get("prologue"))
    y, final = call.define(*in_fp64(u, *rest))
    y = y + keywords["residual"].cpu() if call.residual else y
    return call.function()(*tensors, **keywords, return_final_states=True), (y, final)


def assert_gradients_close(got, expected):
    for ours, exact in zip(got, expected, strict=True):
        largest = exact.abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(ours, exact, rtol=0, atol=1e-3 * largest)
