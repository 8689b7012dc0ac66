"""Trees and the engines' functions under opcheck and torch.compile, against eager mode."""

import pytest
import torch
from support import randn
from support.engine_calls import (
    CALLS,
    DIM,
    TREES,
    Tensors,
    assert_follows_the_rules,
    build,
    function_of,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from causal_conv import tree_conv1d
from causal_conv.engines import sglang

pytestmark = pytest.mark.not_emulated


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def op_samples(device):
    t = Tensors(device, dtype=torch.float32)
    trees = build("sglang_trees", t)
    layer = (t.stored(9, DIM, 8), trees["weight"], trees["bias"])
    slots, bounds, packed = t.ints([3, 0, 1]), t.bounds(2, 1, 3), t.tokens(6)
    prefill = (packed.T, *layer, 1, slots, 0, bounds, t.ints([1, 0, 1]), False)
    update = (packed, *layer, 1, slots, 0, t.ints([1, 1, 2]), bounds, False)
    bcx, windows = randn(6, 3 * DIM, device=device), t.stored(4, 6, DIM, 3)
    links = [trees[f"retrieve_{name}"] for name in ("next_token", "next_sibling", "parent_token")]
    return [
        ("engine_prefill", (*prefill, 0)),
        ("engine_prefill", (*prefill, DIM // 3)),
        ("engine_prefill", (bcx.T, *layer, 0, *prefill[5:-1], True, 0)),
        ("engine_prefill_into", (*prefill, 0, torch.zeros_like(packed.T))),
        ("vllm_update", update),
        ("vllm_early_update", update),
        ("vllm_update", (bcx, *layer, 0, *update[5:-1], True)),
        ("vllm_update_into", (*update, torch.zeros_like(packed))),
        ("sglang_update", (trees["x"], *layer, 1, None, -1, *[None] * 6)),
        ("sglang_update", (trees["x"], *layer, 1, None, -1, None, windows, None, *links)),
        ("tree_forward", (trees["x"], *layer, 1, t.ints(TREES), None, None)),
        ("tree_forward", (trees["x"], *layer, 1, t.ints(TREES), None, windows)),
    ]


@pytest.mark.parametrize("sample", range(len(op_samples("cpu"))))
def test_opcheck(device, sample):
    name, arguments = op_samples(device)[sample]
    torch.library.opcheck(getattr(torch.ops.causal_conv, name).default, arguments)


@pytest.mark.parametrize("name", CALLS)
def test_an_engines_call_is_one_graph(device, name):
    compiled = torch.compile(function_of(name), fullgraph=True, backend="aot_eager")
    assert_follows_the_rules(name, build(name, Tensors(device)), compiled)


def verify_in_sglang(x, pools, windows, layer, weight, slots, parents):
    return sglang.causal_conv1d_update(
        x, pools[layer].mT, weight, None, True, None, slots, None, windows[layer].mT, slots
    )


def verify_a_tree(x, pools, windows, layer, weight, slots, parents):
    states = windows[layer][: x.shape[0], : x.shape[2]].mT
    return tree_conv1d(
        x, pools[layer].mT, weight, parents=parents, conv_state_indices=slots, states_out=states
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", [verify_in_sglang, verify_a_tree])
def test_a_layers_views_are_written_in_place(device, step, dynamic):
    t = Tensors(device, dtype=torch.float32)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=counter)
    buffers = t.stored(10, 100, 3, DIM)[1:], t.stored(10, 100, 8, 3, DIM)[1:]
    eager_buffers, weight = [buffer.clone() for buffer in buffers], t.stored(DIM, 4)
    for layer, seqlen in [(2, 6), (3, 2), (4, 5)] if dynamic else [(2, 6)]:
        x = t.stored(4, seqlen, DIM).mT
        rest = layer, weight, t.ints([7, -1, 2, 5]), t.ints([tree[:seqlen] for tree in TREES])
        y = compiled(x, *buffers, *rest)
        assert_close(
            (y, *buffers), (step(x, *eager_buffers, *rest), *eager_buffers), rtol=0, atol=0
        )
    assert counter.frame_count == 1
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        compiled(x, *buffers, *rest)
    usage = "self_cpu_memory_usage" if device == "cpu" else "self_device_memory_usage"
    largest = max(getattr(event, usage) for event in profiler.events())
    assert y.nbytes <= largest < buffers[0][0].nbytes // 4
