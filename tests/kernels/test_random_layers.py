"""The random calls of test_random_calls.py, for the layers of VAEs and codecs and for `Stream`."""

import pytest
import torch
from support import EMULATED
from support.dense_calls import assert_gradients_close, gradients, leaves_of, run_and_define
from support.layer_strategies import dense_calls, dense_updates, streams, transposed_convs
from support.strategies import check_calls

from causal_conv import reference


@pytest.mark.parametrize(
    ("calls", "count"),
    [(dense_calls, 100), (dense_updates, 100), (transposed_convs, 150), (streams, 20)],
)
def test_layers(device, calls, count, round_number):
    count = count // 3 if EMULATED else count
    check_calls(calls(), count, round_number, lambda call: call.check(device))


def test_gradients(device, round_number, without_tf32):
    def check(call):
        tensors, keywords = call.tensors(device)
        leaves = leaves_of(tensors, keywords)
        results = run_and_define(call, tensors, keywords)
        assert_gradients_close(*(gradients(each, leaves) for each in results))

    # The gradient of a norm over one channel is 0, and so leaves nothing to compare with.
    calls = dense_calls(dtypes=[torch.float32], batches=(2, 1)).filter(
        lambda call: call.input[1] > 1 and call.input[2] % call.stride[0] == 0
    )
    check_calls(calls, 15 if EMULATED else 50, round_number, check)


@pytest.mark.not_emulated
@pytest.mark.parametrize("calls", [dense_calls, dense_updates])
def test_reference(calls):
    # Torch's transposed convolution may sum in 16 bits on the CPU.
    calls = calls().filter(lambda call: not call.transposed or call.dtype.itemsize > 2)
    check_calls(calls, 30, 0, lambda call: call.check("cpu", reference))
