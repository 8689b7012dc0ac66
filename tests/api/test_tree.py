"""tree_conv1d and its twin: against fp64, against decoding each path, and on bad input."""

import inspect

import pytest
import torch
from support import (
    assert_same_bits,
    kernels_run,
    runs_gpu_kernels,
)
from support.tree_calls import assert_is_right, tree_call

import causal_conv
from causal_conv import causal_conv1d_update, reference, tree_conv1d

BOTH = pytest.mark.parametrize("function", [tree_conv1d, reference.tree_conv1d], ids=["op", "twin"])


def test_signature():
    assert inspect.signature(tree_conv1d) == inspect.signature(reference.tree_conv1d)
    parameters = inspect.signature(tree_conv1d).parameters.values()
    names = [("*" if p.kind == p.KEYWORD_ONLY else "") + p.name for p in parameters]
    expected = "x conv_state weight bias activation *parents *conv_state_indices *states_out"
    assert " ".join(names) == expected


@pytest.mark.parametrize("width", [2, 4, 8])
def test_a_token_has_the_bits_of_decoding_its_path(device, width):
    call = tree_call(device, batch=1, seqlen=20, width=width, indexed=False)
    y, states = tree_conv1d(**call), {-1: call["conv_state"][:1]}
    for t, parent in enumerate(call["parents"][0].tolist()):
        states[t] = states[parent].clone()
        decoded = causal_conv1d_update(
            call["x"][..., t], states[t], call["weight"], call["bias"], "silu"
        )
        assert_same_bits(y[..., t], decoded)
        assert_same_bits(call["states_out"][:, t], states[t])
    assert_same_bits(tree_conv1d(**call | {"states_out": None}), y)


@BOTH
def test_a_nan_reaches_only_the_descendants_within_the_width(device, function):
    call = tree_call(device, batch=1, seqlen=6, width=3)
    call["parents"][0] = torch.tensor([-1, 0, 0, 1, 3, 4])
    call["x"][0, 5, 1] = torch.nan
    assert function(**call).isnan().nonzero().tolist() == [[0, 5, 1], [0, 5, 3], [0, 5, 4]]


@BOTH
@pytest.mark.parametrize("is_tracked", [False, True])
def test_only_states_out_is_marked(device, function, is_tracked):
    call = tree_call(device)
    call["x"].requires_grad_(is_tracked), call["weight"].requires_grad_(is_tracked)
    pool, states = call["conv_state"]._version, call["states_out"]._version
    y = function(**call)
    assert y.requires_grad == is_tracked
    assert y.stride() == torch.empty_like(call["x"]).stride()
    assert call["conv_state"]._version == pool
    assert call["states_out"]._version > states


def test_a_pool_that_is_only_read_may_repeat_its_elements(device):
    call = tree_call(device)
    assert_is_right(tree_conv1d, call | {"conv_state": call["conv_state"][:1].expand(4, -1, -1)})


def test_torch_func_runs_the_twin(device):
    call = tree_call(device, dtype=torch.float32) | {"states_out": None}
    x = call.pop("x")
    with kernels_run() as kernels:
        y = torch.vmap(lambda x: tree_conv1d(x, **call))(torch.stack([x, -x]))
    assert kernels == []
    torch.testing.assert_close(y[1], tree_conv1d(-x, **call))


def test_explain(device):
    call = tree_call(device)
    before = call["states_out"].clone()
    plan = causal_conv.explain(tree_conv1d, **call)
    assert_same_bits(call["states_out"], before)
    with kernels_run() as kernels:
        y = tree_conv1d(**call)
    assert (plan.kernel, plan.backward_kernel) == (" + ".join(kernels), None)
    assert plan.flops == 2 * 4 * y.numel()
    tensors = [value for value in call.values() if isinstance(value, torch.Tensor)]
    assert plan.bytes == sum(t.nbytes for t in (y, *tensors)) - call["conv_state"][0].nbytes


REFUSALS = [
    ("x", lambda x: x[..., 0]),
    ("conv_state", lambda pool: pool[..., :2]),
    ("parents", lambda _: None),
    ("parents", lambda parents: parents[:, 1:]),
    ("parents", torch.Tensor.float),
    ("conv_state_indices", lambda slots: slots[1:]),
    ("states_out", lambda states: states.mT),
    ("states_out", lambda states: states[1:]),
    ("states_out", torch.Tensor.long),
    ("states_out", lambda states: states.clone().requires_grad_()),
    ("activation", lambda _: "relu"),
]


@BOTH
@pytest.mark.parametrize(("fault", "change"), REFUSALS)
def test_a_bad_argument_is_named(device, function, fault, change):
    call = tree_call(device)
    with pytest.raises(RuntimeError, match=f"causal_conv: {fault} must"):
        function(**call | {fault: change(call[fault])})
    assert_same_bits(call["states_out"], tree_call(device)["states_out"])


def test_states_out_shares_no_memory(device):
    call = tree_call(device)
    with pytest.raises(RuntimeError, match="states_out is written, so it must not share memory"):
        tree_conv1d(**call | {"conv_state": call["states_out"][:, 0]})
    sliding = call["x"].new_zeros(3, 16, 9).unfold(2, 3, 1).transpose(1, 2)
    with pytest.raises(RuntimeError, match="states_out is written, so its elements must not"):
        tree_conv1d(**call | {"states_out": sliding})


@BOTH
@pytest.mark.parametrize(
    ("fault", "entry", "value"),
    [
        *(("parents", (0, 3), value) for value in (3, 6, -2, 2**32, -(2**63))),
        ("conv_state_indices", 0, 4),
    ],
)
def test_a_bad_index_harms_no_other_sequence(device, function, fault, entry, value):
    call, as_padding = tree_call(device), tree_call(device)
    call[fault][entry] = value
    if device == "cpu" and not (function is tree_conv1d and runs_gpu_kernels(device)):
        with pytest.raises(RuntimeError, match=f"causal_conv: {fault}"):
            function(**call)
    else:
        as_padding["conv_state_indices"][0] = -1
        y = function(**call)
        assert y[0].isnan().all()
        assert_same_bits(y[1:], function(**as_padding)[1:])
    assert_same_bits(call["states_out"], as_padding["states_out"])


@BOTH
def test_padding_may_hold_anything(device, function):
    call = tree_call(device)
    call["parents"][1], call["x"][1] = 99, torch.nan
    assert not assert_is_right(function, call)[1].any()


def test_a_graph_replays_other_trees(gpu):
    call, graph = tree_call(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tree_conv1d(**call)
    for _ in range(3):
        for name in ("parents", "conv_state_indices"):
            call[name].copy_(call[name].roll(1, 0))
        assert_is_right(lambda **_: graph.replay() or y, call)
