"""Builds whole calls of the causal functions, runs them, and holds the results to the oracle."""

from dataclasses import dataclass

import torch

import causal_conv
from support import (
    assert_gaps_untouched,
    assert_stored,
    assert_within_bound,
    kernels_run,
    oracle,
    randn,
    rounding_to,
    to_numpy,
)
from support.guards import guarded_allocations


@dataclass(kw_only=True)
class Call:
    batch: int = 2
    dim: int = 8
    seqlen: int = 37
    width: int = 4
    dilation: int = 1
    layout: str = "channel_last"
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    state_dtype: torch.dtype | None = None
    state_layout: str = "channel_last"
    index_dtype: torch.dtype = torch.int32
    bias: bool = True
    activation: str | None = "silu"
    residual: bool = False
    gated: bool = False  # takes the place of the activation and the residual
    cu_seqlens: list | None = None
    out_layout: str | None = None  # gives `out`
    # Pairs such as ("out", "residual"): the first argument is the very tensor that the second is.
    shared: tuple = ()

    @property
    def history(self):
        return (self.width - 1) * self.dilation

    @property
    def sequences(self):
        return self.batch if self.cu_seqlens is None else len(self.cu_seqlens) - 1

    def tokens(self, device, layout=None, channels=1):
        shape = (self.batch, channels * self.dim, self.seqlen)
        return randn(*shape, dtype=self.dtype, device=device, layout=layout or self.layout)

    def states(self, count, columns, device):
        dtype = self.state_dtype or self.dtype
        return randn(count, self.dim, columns, dtype=dtype, device=device, layout=self.state_layout)

    def indices(self, values, device):
        return (
            None if values is None else torch.tensor(values, dtype=self.index_dtype, device=device)
        )

    def inputs(self, device):
        """x, weight and bias, and the keywords that both functions take."""
        dtype = self.weight_dtype or self.dtype
        x = self.tokens(device, channels=3 if self.gated else 1)
        weight = randn(self.dim, self.width, dtype=dtype, device=device)
        bias = randn(self.dim, dtype=dtype, device=device) if self.bias else None
        keywords = {"dilation": self.dilation, "cu_seqlens": self.indices(self.cu_seqlens, device)}
        if not self.gated:
            keywords["activation"] = self.activation
            keywords["residual"] = self.tokens(device) if self.residual else None
        if ("residual", "x") in self.shared:
            keywords["residual"] = x
        return x, weight, bias, keywords

    def destinations(self, device, inputs):
        """`out` if there is one, and any other destination that is one of `inputs`."""
        given = {"out": self.tokens(device, self.out_layout)} if self.out_layout else {}
        return given | {name: inputs[other] for name, other in self.shared if name != "residual"}

    def ask_oracle(self, function, *arguments, **keywords):
        keywords = {name: to_numpy(value) for name, value in keywords.items()}
        rounding = rounding_to(self.dtype) if self.gated else None
        return function(*map(to_numpy, arguments), round_product=rounding, **keywords)

    def compare(self, name, got, expected, **allowances):
        real = torch.promote_types(self.dtype, torch.float32)
        assert_within_bound(got, expected, self.width, computed_in=real, name=name, **allowances)


@dataclass(kw_only=True)
class Prefill(Call):
    """Backward is checked too, unless there is an `out` or shared memory. Padding holds NaN."""

    seq_idx: list | None = None
    initial_spare: int | None = None  # gives initial states, with this many columns beyond history
    final_spare: int | None = None  # asks for final states; above 0, through final_states_out
    dy_layout: str | None = None

    def check(self, device, functions=causal_conv):
        """Returns the names of the kernels that ran."""
        x, weight, bias, keywords = self.inputs(device)
        dy = self.tokens(device, self.dy_layout)
        padding = torch.zeros(self.batch, 1, self.seqlen, dtype=torch.bool, device=device)
        if self.seq_idx is not None:
            keywords["seq_idx"] = self.indices(self.seq_idx, device).view(self.batch, self.seqlen)
            padding = keywords["seq_idx"][:, None] < 0
        if self.cu_seqlens is not None:
            padding[..., : self.cu_seqlens[0]] = padding[..., self.cu_seqlens[-1] :] = True
        for tensor in (x, dy, keywords.get("residual")):
            if tensor is not None:
                tensor.masked_fill_(padding, torch.nan)
        if self.initial_spare is not None:
            keywords["initial_states"] = self.states(
                self.sequences, self.history + self.initial_spare, device
            )
        wants_final = self.final_spare is not None
        final_len = self.history + self.final_spare if wants_final else 0
        destinations = {"return_final_states": wants_final}
        if self.final_spare:
            destinations["final_states_out"] = self.states(self.sequences, final_len, device)
        named = {"x": x, "weight": weight, "bias": bias, **keywords}
        destinations |= self.destinations(device, named)

        before = {name: v.clone() if torch.is_tensor(v) else v for name, v in named.items()}
        is_tracked = not self.out_layout and not self.shared
        leaves = {
            name: value.requires_grad_()
            for name, value in named.items()
            if is_tracked and torch.is_tensor(value) and value.is_floating_point()
        }
        function = functions.gated_conv1d_fn if self.gated else functions.causal_conv1d_fn
        with guarded_allocations(), kernels_run() as kernels:
            results = function(x, weight, bias, **keywords, **destinations)
            results = results if wants_final else (results,)
            incoming = [dy, torch.randn_like(results[-1])][: len(results)]
            gradients = (
                torch.autograd.grad(results, list(leaves.values()), incoming) if leaves else []
            )

        dfinal = incoming[1] if wants_final else None
        filters = [before.pop(name) for name in ("x", "weight", "bias")]
        expected = self.ask_oracle(
            oracle.convolve, *filters, **before, final_len=final_len, dy=dy, dfinal=dfinal
        )
        self.compare("y", results[0], expected["y"])
        if wants_final:
            assert_stored(results[1], expected["final"].value)
        rounds_dz = self.activation is not None and "wide_tensor_backward" in kernels
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            assert gradient.dtype == leaf.dtype
            self.compare(name, gradient, expected[name], terms_rounded=rounds_dz)
        for name, result in zip(("out", "final_states_out"), results, strict=False):
            if name in destinations:
                assert result is destinations[name]
                assert_gaps_untouched(result.detach())
        return kernels


@dataclass(kw_only=True)
class Update(Call):
    seqlen: int = 1
    state_layout: str = "channel_first"
    state_spare: int = 1
    slots: int | None = None
    conv_state_indices: list | None = None
    write_indices: list | None = None
    has_initial_state: list | None = None
    rollback: list | None = None
    cache_seqlens: list | None = None

    def check(self, device, functions=causal_conv):
        """Returns the names of the kernels that ran."""
        x, weight, bias, keywords = self.inputs(device)
        slots = self.sequences if self.slots is None else self.slots
        pool = self.states(slots, self.history + self.state_spare, device)
        for name in ("conv_state_indices", "write_indices", "rollback", "cache_seqlens"):
            keywords[name] = self.indices(getattr(self, name), device)
        if self.has_initial_state is not None:
            keywords["has_initial_state"] = self.indices(self.has_initial_state, device).bool()
        y, after = self.ask_oracle(oracle.update, x, pool, weight, bias, **keywords)

        out = self.destinations(device, {"x": x, **keywords}).get("out")
        function = functions.gated_conv1d_update if self.gated else functions.causal_conv1d_update
        with guarded_allocations(), kernels_run() as kernels:
            result = function(x, pool, weight, bias, **keywords, out=out)
        self.compare("y", result, y)
        assert_stored(pool, after)
        assert_gaps_untouched(pool)
        if out is not None:
            assert result is out
            assert_gaps_untouched(out)
        return kernels
