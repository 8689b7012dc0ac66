"""The engines' functions against the engines' own Triton kernels.

They come from CAUSAL_CONV_ENGINE_SOURCES, a folder of unpacked wheels, or an installed engine.
They run on a GPU, or with TRITON_INTERPRET=1 on the CPU, given Triton 3.6 and numpy before 2.4.
"""

import os

import pytest
import torch
from benchmarks.engines import load, vllm_metadata
from support import assert_same_bits, to_numpy
from support.engine_calls import CALLS, Tensors, buffers_of, build, engine_of, function_of
from support.engine_rules import serve

pytestmark = pytest.mark.not_emulated

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Each case compiles a kernel of theirs, so few calls get more than one.
CASES = [
    *((name, {}) for name in CALLS),
    ("vllm_packed_drafts", {"width": 7, "state_dtype": torch.float32}),
    ("vllm_prefill", {"width": 2, "pool_layout": "channel_first"}),
    ("sglang_trees", {"width": 3, "pool_layout": "channel_first"}),
]


def their_function(name):
    if (module := load(engine_of(name))) is None:
        pytest.skip(f"needs Triton, and {engine_of(name)} in CAUSAL_CONV_ENGINE_SOURCES")
    return function_of(name, module)


class GridOnTheHost:
    """The grid of vLLM's prefill swaps tensors into the launch, and so breaks the interpreter."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return lambda *tensors, **sizes: self.kernel[grid(dict(sizes))](*tensors, **sizes)


@pytest.mark.parametrize(("name", "variant"), CASES, ids=str)
def test_results_agree_and_buffers_are_equal(request, monkeypatch, name, variant):
    function = their_function(name)
    # Triton's interpreter has no bf16 arithmetic.
    device, dtype = ("cpu", torch.float16) if INTERPRETED else ("cuda", torch.bfloat16)
    if not INTERPRETED:
        request.getfixturevalue("gpu")
    ours, theirs = (build(name, Tensors(device, dtype=dtype, **variant)) for _ in range(2))
    if name == "vllm_prefill":
        theirs["metadata"] = vllm_metadata(theirs["query_start_loc"].diff().tolist(), device)
        if INTERPRETED:
            kernel = GridOnTheHost(load("vllm")._causal_conv1d_fwd_kernel)
            monkeypatch.setattr(load("vllm"), "_causal_conv1d_fwd_kernel", kernel)
    size = serve(engine_of(name), ours)[0].size
    y, their_y = function_of(name)(**ours), function(**theirs)

    assert (y.shape, y.dtype) == (their_y.shape, their_y.dtype)
    live = size > 0  # They leave anything in the rows of padding.
    assert live.any()
    # They round each product, and both of us round the sum.
    error = abs(to_numpy(y)[live] - to_numpy(their_y)[live])
    assert (error <= 2 * torch.finfo(dtype).eps * (size + abs(to_numpy(y)))[live]).all()
    for key, buffer in buffers_of(ours).items():
        assert_same_bits(buffer, theirs[key])
