"""Builds calls of lightconv1d and dynamicconv1d, and holds their results to fp64 numpy."""

from dataclasses import dataclass

import numpy as np
import torch

import causal_conv
from support import assert_stored, assert_within_bound, kernels_run, randn, to_numpy
from support.guards import guarded_allocations
from support.oracle import Sum, spans

# The axes of per-token filters (batch, heads, width, seqlen), from the outermost in memory.
FILTER_ORDERS = {"contiguous": (0, 1, 2, 3), "fairseq": (3, 0, 1, 2), "batch_first": (0, 3, 1, 2)}


@np.errstate(invalid="ignore", over="ignore")
def oracle(x, weight, bias, dy, padding_l, past, dfinal, seq_idx, cu_seqlens):
    """y, the final states, and each gradient. `weight` is (batch, heads, width, seqlen)."""
    (batch, dim, seqlen), (_, heads, width, _) = x.shape, weight.shape
    sequences = spans(batch, seqlen, cu_seqlens, seq_idx)
    past = np.zeros((len(sequences), dim, 0)) if past is None else past
    dfinal = np.zeros((len(sequences), dim, 0)) if dfinal is None else dfinal
    bias = np.zeros((dim, 1)) if bias is None else bias[:, None]
    y, dx, dweight, dbias, dpast = map(Sum.zeros, (x.shape, x.shape, weight.shape, dim, past.shape))
    final, columns = np.zeros_like(dfinal), dfinal.shape[2]

    for i, (row, tokens) in enumerate(sequences):
        here, length = np.s_[row, :, tokens], tokens.stop - tokens.start
        zeros = np.zeros((dim, width + columns))
        stream = np.hstack([zeros, past[i], x[here], zeros])
        start = zeros.shape[1] + past.shape[2]
        own_ids = np.zeros(length) if seq_idx is None else seq_idx[row, tokens]
        ids = np.pad(own_ids if length else [0], (start, zeros.shape[1]), mode="edge")
        live, dstream = own_ids >= 0, Sum.zeros(stream.shape)
        incoming = np.where(live, dy[here], 0)
        y.add(here, bias * live, abs(bias) * live)
        dbias.add(..., incoming.sum(1), abs(incoming).sum(1))
        for k in range(width):
            window = start + k - padding_l + np.arange(length)
            counted = live & (ids[window] == own_ids)
            inputs = np.where(counted, stream[:, window], 0)
            taps = np.where(counted, weight[row, :, k, tokens], 0).repeat(dim // heads, axis=0)
            y.add(here, taps * inputs, abs(taps * inputs))
            back = np.where(counted, taps * incoming, 0)
            dstream.add(np.s_[:, window], back, abs(back))
            terms = (incoming * inputs).reshape(heads, dim // heads, length)
            dweight.add(np.s_[row, :, k, tokens], terms.sum(1), abs(terms).sum(1))
        last = np.arange(start + length - columns, start + length)
        kept = ids[last] == ids[start + length - 1]
        final[i] = np.where(kept, stream[:, last], 0)
        dstream.add(np.s_[:, last], dfinal[i] * kept, abs(dfinal[i]))
        dx.add(here, *(part[:, start : start + length] for part in dstream))
        dpast.add(i, *(part[:, zeros.shape[1] : start] for part in dstream))
    gradients = {"x": dx, "weight": dweight, "bias": dbias, "initial_states": dpast}
    return y, final, gradients


@dataclass(kw_only=True)
class HeadCall:
    """Padding holds NaN, in the filters too."""

    batch: int = 2
    dim: int = 16
    seqlen: int = 37
    heads: int = 2
    width: int = 7
    padding_l: int | None = None
    layout: str = "megatron"
    filter_order: str | None = None  # makes the call dynamic
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None
    bias: bool = True
    seq_idx: list | None = None
    cu_seqlens: list | None = None
    initial_spare: int | None = None  # gives initial states, with this many columns beyond history
    final_spare: int | None = None  # asks for final states; above 0, through final_states_out
    state_dtype: torch.dtype | None = None
    state_layout: str = "channel_last"

    def inputs(self, device):
        """x, weight, bias and the incoming gradient."""
        shape, dtype = (self.batch, self.dim, self.seqlen), self.weight_dtype or self.dtype
        x, dy = (randn(*shape, dtype=self.dtype, device=device, layout=self.layout) for _ in "xy")
        bias = randn(self.dim, dtype=dtype, device=device) if self.bias else None
        if self.filter_order is None:
            return x, randn(self.heads, self.width, dtype=dtype, device=device), bias, dy
        order = FILTER_ORDERS[self.filter_order]
        sizes = (self.batch, self.heads, self.width, self.seqlen)
        memory = randn(*(sizes[axis] for axis in order), dtype=dtype, device=device)
        return x, memory.permute([order.index(axis) for axis in range(4)]), bias, dy

    def states(self, spare, device):
        sequences = self.batch if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        shape, dtype = (sequences, self.dim, self.width - 1 + spare), self.state_dtype or self.dtype
        return randn(*shape, dtype=dtype, device=device, layout=self.state_layout)

    def packing(self, device):
        """The keywords, and where the padding is."""
        padding = torch.zeros(self.batch, self.seqlen, dtype=torch.bool, device=device)
        if self.seq_idx is not None:
            ids = torch.tensor(self.seq_idx, dtype=torch.int64, device=device).view_as(padding)
            return {"seq_idx": ids}, ids < 0
        if self.cu_seqlens is None:
            return {}, padding
        padding[:, : self.cu_seqlens[0]] = padding[:, self.cu_seqlens[-1] :] = True
        bounds = torch.tensor(self.cu_seqlens, dtype=torch.int32, device=device)
        return {"cu_seqlens": bounds}, padding

    def check(self, device, functions=causal_conv, inputs=None):
        """Returns the names of the kernels that ran."""
        x, weight, bias, dy = inputs or self.inputs(device)
        keywords, padding = self.packing(device)
        for tensor in (x, dy, *([weight] if self.filter_order else [])) if keywords else ():
            tensor.movedim(-1, 1)[padding] = torch.nan
        named = {"x": x, "weight": weight, "bias": bias}
        if self.initial_spare is not None:
            named["initial_states"] = self.states(self.initial_spare, device)
        if self.final_spare:
            keywords["final_states_out"] = self.states(self.final_spare, device)
        leaves = {name: t.requires_grad_() for name, t in named.items() if t is not None}
        wants_final = self.final_spare is not None
        function = functions.dynamicconv1d if self.filter_order else functions.lightconv1d
        with guarded_allocations(), kernels_run() as kernels:
            results = function(
                **named, **keywords, padding_l=self.padding_l, return_final_states=wants_final
            )
            results = results if wants_final else (results,)
            incoming = [dy, torch.randn_like(results[-1])][: len(results)]
            gradients = torch.autograd.grad(results, list(leaves.values()), incoming)
        assert results[0].dtype == x.dtype

        every_token = (self.batch, -1, -1, self.seqlen)
        filters = weight if self.filter_order else weight[None, :, :, None].expand(every_token)
        y, final, expected = oracle(
            *map(to_numpy, (x, filters, bias, dy)),
            self.width - 1 if self.padding_l is None else self.padding_l,
            to_numpy(named.get("initial_states")),
            to_numpy(incoming[1] if wants_final else None),
            *(to_numpy(keywords.get(name)) for name in ("seq_idx", "cu_seqlens")),
        )
        if not self.filter_order:
            expected["weight"] = Sum(*(part.sum((0, 3)) for part in expected["weight"]))
        real = torch.promote_types(self.dtype, torch.float32)
        assert_within_bound(results[0], y, self.width, computed_in=real, name="y")
        for name, got in zip(leaves, gradients, strict=True):
            assert_within_bound(got, expected[name], self.width, computed_in=real, name=name)
        if wants_final:
            assert_stored(results[1], final)
        return kernels
