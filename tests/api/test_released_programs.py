"""Programs that earlier releases exported still run, forward and backward.

The scripts in tests/released made them. Those of the first release are in test_released.py.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
from released import programs
from support import kernels_run
from torch.export.passes import move_to_device_pass

FOLDER = Path(programs.__file__).parent
assert_close = partial(
    torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_dtype=False, check_device=False
)
# name: the ops of ours that it holds
OPS = {
    "420e131/training": "split_forward light_forward dynamic_forward",
    "420e131/training_backward": "split_backward light_backward dynamic_backward",
    "420e131/serving": "tree_forward split_update",
    "0.3.0/updates": "routed_tree_forward routed_causal_update routed_split_update opaque_copy",
    "0.3.0/gpu_layers": "prologue conv_forward conv_transpose_forward",
    "0.3.0/gpu_layers_backward": "conv_backward conv_transpose_backward",
}


def opened(name, device):
    """(module, inputs, outputs, the inputs after the call)"""
    program = torch.export.load(FOLDER / f"{name}.pt2")
    held = {str(node.target) for node in program.graph.nodes}
    assert held >= {f"causal_conv.{op}.default" for op in OPS[name].split()}
    inputs, *results = torch.load(FOLDER / f"{name}.pt")
    program = program if device == "cpu" else move_to_device_pass(program, device)
    return program.module(), [tensor.to(device) for tensor in inputs], *results


def check(name, device):
    module, inputs, outputs, after = opened(name, device)
    with kernels_run() as kernels:
        assert_close(list(module(*inputs)), outputs)
    assert kernels
    assert_close(inputs, after)
    if f"{name}_backward" in OPS:
        _, expected, _ = torch.load(FOLDER / f"{name}_backward.pt")
        assert_close(list(programs.gradients(module, *inputs)), expected)


@pytest.mark.not_emulated
@pytest.mark.parametrize("name", [name for name in OPS if "gpu" not in name])
def test_programs(device, name):
    check(name, device)


@pytest.mark.parametrize("name", [name for name in OPS if "gpu" in name])
def test_programs_with_the_ops_of_a_gpu(gpu_kernels, name, without_tf32):
    check(name, gpu_kernels)
