"""Plays an inference server. A request's outputs must be those of one plain call, bit for bit."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, randn

import causal_conv

DIM, SLOTS, MAX_DRAFTS = 8, 12, 3
# Every step has the same shapes, so that one graph can replay them all.
MAX_SEQUENCES, MAX_TOKENS = 6, 160


@dataclass
class Request:
    prompt_left: int
    read_slot: int  # a cached prefix's, for its first step
    slot: int
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    rejected: int = 0


class Server:
    def __init__(self, device, width, dilation, gated, state_layout, graphed):
        self.fn = causal_conv.gated_conv1d_fn if gated else causal_conv.causal_conv1d_fn
        update = causal_conv.gated_conv1d_update if gated else causal_conv.causal_conv1d_update
        like = {"dtype": torch.bfloat16, "device": device}
        self.options = {
            "weight": randn(DIM, width, **like),
            "bias": randn(DIM, **like),
            "dilation": dilation,
        }
        if not gated:
            self.options["activation"] = "silu"
        columns = (width - 1) * dilation + MAX_DRAFTS
        self.pool = randn(SLOTS, DIM, columns, **like, layout=state_layout).fill_(torch.nan)
        self.x = randn(1, DIM * (3 if gated else 1), MAX_TOKENS, **like, layout="channel_last")
        self.table = torch.full((5, MAX_SEQUENCES + 1), -1, dtype=torch.int32, device=device)
        self.table[0] = 0
        names = ["conv_state_indices", "write_indices", "has_initial_state", "rollback"]
        indices = dict(zip(names, self.table[1:, 1:], strict=True), cu_seqlens=self.table[0])
        self.call = lambda: update(self.x, self.pool, **self.options, **indices)
        if graphed:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = self.call()
            self.call = lambda: graph.replay() or y
        self.free, self.running, self.prefixes, self.checked = list(range(SLOTS)), [], [], 0

    def admit(self, rng):
        request = Request(rng.randint(1, 60), slot := self.free.pop(), slot)
        if self.prefixes and rng.random() < 0.6:
            prefix = rng.choice(self.prefixes)
            request.read_slot = prefix.slot
            request.inputs, request.outputs = list(prefix.inputs), list(prefix.outputs)
        self.running.append(request)

    def step(self, rng):
        batch = rng.sample(self.running, min(len(self.running), rng.randint(1, MAX_SEQUENCES)))
        batch += [None] * (MAX_SEQUENCES - len(batch))
        rng.shuffle(batch)
        rows = [(0, 0, 0, 0, 0)]
        for request in batch:
            if request is None:
                rows.append((rows[-1][0] + rng.randint(0, 2), -1, 0, 1, 0))
                continue
            most = min(request.prompt_left, 25) or 1 + MAX_DRAFTS
            end = rows[-1][0] + rng.randint(0, most)
            rows.append(
                (end, request.read_slot, request.slot, bool(request.inputs), request.rejected)
            )
        self.table.copy_(torch.tensor(rows).T)
        x, y = self.x.normal_().cpu().clone()[0].T, self.call().cpu().clone()[0].T

        assert (y[rows[-1][0] :] == 0).all()
        for request, (begin, *_), (end, *_) in zip(batch, rows, rows[1:], strict=False):
            if request is None:
                assert (y[begin:end] == 0).all()
                continue
            drafts = 0 if request.prompt_left else max(end - begin - 1, 0)
            request.rejected = rng.randint(0, drafts)
            request.prompt_left = max(request.prompt_left - (end - begin), 0)
            request.read_slot = request.slot
            request.inputs += x[begin : end - request.rejected]
            request.outputs += y[begin : end - request.rejected]

    def finish(self, request):
        self.running.remove(request)
        if request.inputs:
            whole = torch.stack(request.inputs, 1)[None].to(self.x.device)
            assert_same_bits(
                torch.stack(request.outputs, 1), self.fn(whole, **self.options)[0].cpu()
            )
            self.checked += 1
        is_reusable = request.inputs and not request.rejected and request.read_slot == request.slot
        if is_reusable and len(self.prefixes) < 3:
            self.prefixes.append(request)
        else:
            self.free.append(request.slot)

    def play(self, rng):
        for _ in range(40):
            while self.free and rng.random() < 0.4:
                self.admit(rng)
            self.step(rng)
            for request in [request for request in self.running if rng.random() < 0.1]:
                self.finish(request)
        for request in list(self.running):
            self.finish(request)
        assert self.checked


servers = st.fixed_dictionaries(
    {
        "width": st.sampled_from([4, 3, 2, 8]),
        "dilation": st.sampled_from([1, 1, 3]),
        "gated": st.booleans(),
        "state_layout": st.sampled_from(["channel_last", "channel_first"]),
    }
)


@settings(max_examples=20)
@given(server=servers, seed=st.integers(0, 1000))
def test_requests_get_their_own_outputs(device, server, seed):
    Server(device, **server, graphed=False).play(random.Random(seed))


@pytest.mark.not_emulated
@settings(max_examples=10)
@given(server=servers, seed=st.integers(0, 1000))
def test_one_graph_replays_every_step(gpu, server, seed):
    Server(gpu, **server, graphed=True).play(random.Random(seed))
