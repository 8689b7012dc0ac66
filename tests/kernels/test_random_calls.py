"""Any mix of sizes, strides, offsets, dtypes and options gives the fp64 values.

A round is over 1000 calls, and `--rounds` asks for more of them.
"""

import pytest
import torch
from support import EMULATED
from support.aimed_calls import AIMED
from support.calls import Prefill
from support.layer_strategies import dense_updates
from support.strategies import (
    CONVS,
    check_calls,
    engine_steps,
    head_calls,
    prefills,
    splits,
    stateful_calls,
    trees,
    updates,
    with_shared_memory,
)
from support.wrappers import check_through, indices_of

from causal_conv import reference

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize(
    ("calls", "count"),
    [
        (prefills, 300),
        (updates, 250),
        (head_calls, 100),
        (splits, 100),
        (trees, 50),
        (engine_steps, 100),
    ],
)
def test_1d(device, calls, count, round_number):
    check_calls(calls(), count, round_number, lambda call: call.check(device))


@pytest.mark.parametrize(("calls", "count"), [(prefills, 120), (updates, 80), (splits, 20)])
def test_arguments_that_share_memory(device, calls, count, round_number):
    check_calls(with_shared_memory(calls()), count, round_number, lambda call: call.check(device))


@pytest.mark.parametrize(("kind", "count"), [("direct", 150), ("dense", 100)])
def test_general(gpu_kernels, kind, count, round_number):
    count = count // 4 if EMULATED else count
    check_calls(CONVS[kind], count, round_number, lambda call: call.check(gpu_kernels))


@pytest.mark.parametrize("kernel", AIMED)
def test_kernels_with_narrow_conditions(gpu_kernels, kernel, round_number):
    def check(call):
        kernels = call.check(gpu_kernels)
        assert any(name.removesuffix("[boxes]").endswith(kernel) for name in kernels), kernels

    check_calls(AIMED[kernel], 15, round_number, check)


def replay_with_other_indices(function, arguments):
    """Captures a call while its index tensors hold zeros, and replays it with their values."""
    indices = [(tensor, tensor.clone()) for tensor in indices_of(arguments).values()]
    for tensor, _ in indices:
        tensor.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(**arguments)
    for tensor, values in indices:
        tensor.copy_(values)
    graph.replay()
    return result


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("calls", "count"), [(stateful_calls, 100), (dense_updates, 30)])
def test_a_graph_replays_other_indices(gpu, calls, count, round_number):
    def check(call):
        check_through(replay_with_other_indices, call, gpu)

    check_calls(calls(), count, round_number, check)


@pytest.mark.not_emulated
@pytest.mark.parametrize("calls", [prefills, updates, splits, trees, head_calls])
def test_reference(device, calls):
    def check(call):
        assert call.check(device, reference) == []

    check_calls(calls(), 150, 0, check)
    if calls not in (trees, head_calls):
        check_calls(with_shared_memory(calls()), 30, 0, check)


@pytest.mark.not_emulated
def test_the_reference_differentiates_a_state_without_columns(device):
    assert Prefill(width=1, initial_spare=0).check(device, reference) == []
