"""Any mix of sizes, strides, offsets, dtypes and options gives the fp64 values.

A round is about 1000 calls, and `--rounds` asks for more of them.
"""

import pytest
from hypothesis import given, seed, settings
from hypothesis.strategies import just, sampled_from
from support import EMULATED
from support.calls import Prefill
from support.strategies import convs, head_calls, prefills, splits, updates

from causal_conv import reference

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CONVS = {
    "direct": convs(just(1), sampled_from([1, 1, 1, 1, 2, 4, 8, 32]), sampled_from([1, 3, 4, 4])),
    "dense": convs(
        sampled_from([2, 3, 8, 8, 12]),
        sampled_from([1, 3, 8, 8, 16, 20]),
        sampled_from([1, 1, 2, 3]),
    ),
}


def check_calls(calls, count, round_number, check):
    @seed(round_number)
    @settings(max_examples=count)
    @given(calls)
    def run(call):
        check(call)

    run()


@pytest.mark.parametrize(
    ("calls", "count"), [(prefills, 350), (updates, 300), (head_calls, 100), (splits, 100)]
)
def test_1d(device, calls, count, round_number):
    check_calls(calls(), count, round_number, lambda call: call.check(device))


@pytest.mark.parametrize(("kind", "count"), [("direct", 150), ("dense", 100)])
def test_general(gpu_kernels, kind, count, round_number):
    count = count // 4 if EMULATED else count
    check_calls(CONVS[kind], count, round_number, lambda call: call.check(gpu_kernels))


@pytest.mark.not_emulated
@pytest.mark.parametrize("calls", [prefills, updates, splits])
def test_reference(device, calls):
    def check(call):
        assert call.check(device, reference) == []

    check_calls(calls(), 150, 0, check)


@pytest.mark.not_emulated
def test_the_reference_differentiates_a_state_without_columns(device):
    assert Prefill(width=1, initial_spare=0).check(device, reference) == []
