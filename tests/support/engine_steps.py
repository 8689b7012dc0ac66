"""A step of vLLM or SGLang as data, so that its sizes and indices can be drawn at random."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from causal_conv import engines
from support import kernels_run, randn
from support.engine_calls import assert_follows_the_rules
from support.engine_rules import links_from_parents
from support.guards import guarded_allocations


@dataclass(kw_only=True)
class EngineStep:
    engine: str
    is_prefill: bool
    lengths: list  # all equal, unless the step is packed
    slots: list
    is_packed: bool = True
    dim: int = 8
    width: int = 4
    spare: int = 0  # columns of a slot beyond the history
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype | None = None  # also that of the taps
    index_dtype: torch.dtype = torch.int32
    layout: str = "channel_last"
    pool_layout: str = "channel_last"
    activation: str | None = "silu"
    has_initial_state: list | None = None
    accepted: list | None = None
    planes: int = 0
    in_place: bool = False  # `out` is `x`
    trees: list | None = None  # each sequence's parents
    window_order: tuple | None = None  # gives windows, with these axes from the outermost

    @property
    def name(self):
        return f"{self.engine}_{'prefill' if self.is_prefill else 'update'}"

    @property
    def module(self):
        return getattr(engines, self.engine)

    def arguments(self, device):
        def ints(values):
            return values and torch.tensor(values, dtype=self.index_dtype, device=device)

        count, history = len(self.lengths), self.width - 1
        stored = {"dtype": self.state_dtype or self.dtype, "device": device}
        rows, seqlen = (1, sum(self.lengths)) if self.is_packed else (count, self.lengths[0])
        x = randn(rows, self.dim, seqlen, dtype=self.dtype, device=device, layout=self.layout)
        pool = randn(count + 2, self.dim, history + self.spare, **stored, layout=self.pool_layout)
        a = {"weight": randn(self.dim, self.width, **stored), "bias": randn(self.dim, **stored)}
        a["activation"] = self.activation
        if self.is_packed:
            a["query_start_loc"] = ints([0, *accumulate(self.lengths)])
        if self.is_prefill:
            a |= {"x": x[0], "conv_states": pool, "cache_indices": ints(self.slots)}
            a["has_initial_state"] = ints(self.has_initial_state)
            if self.engine == "sglang":
                a["seq_lens_cpu"] = self.lengths
                a["output_split_size"] = self.planes and self.dim // self.planes
            return a
        a |= {"x": x[0].T if self.is_packed else x, "conv_state": pool}
        a["conv_state_indices"] = ints(self.slots)
        counts = "num_accepted_tokens" if self.engine == "vllm" else "num_accept_tokens"
        a[counts] = ints(self.accepted)
        if self.in_place:
            a["out"] = a["x"]
        if self.trees:
            children, siblings = zip(*map(links_from_parents, self.trees), strict=True)
            a |= {"retrieve_next_token": ints(children), "retrieve_next_sibling": ints(siblings)}
            a["retrieve_parent_token"] = ints([[7] * seqlen] * count)
        if order := self.window_order:
            shape = (count + 1, seqlen, self.dim, history)
            windows = randn(*(shape[axis] for axis in order), **stored)
            a["intermediate_conv_window"] = windows.permute([*map(order.index, range(4))])
            a["intermediate_state_indices"] = ints([*range(count, 0, -1)])
        return a

    def check(self, device, functions=None):
        """Returns the names of the kernels that ran."""
        functions = functions or self.module
        function = functions.causal_conv1d_fn if self.is_prefill else functions.causal_conv1d_update
        with kernels_run() as kernels:
            guarded = guarded_allocations()(function)
            assert_follows_the_rules(self.name, self.arguments(device), guarded)
        return kernels
