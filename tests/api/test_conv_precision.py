"""General convolution is never less precise than torch's own, and escapes its faults."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, has_tensor_cores, kernels_run, randn, with_gradients
from support.conv_calls import Conv, TransposedConv, tf32
from torch.utils._python_dispatch import TorchDispatchMode

import causal_conv
from causal_conv._dense import routes
from causal_conv._dense.arguments import DenseArguments, Geometry
from causal_conv._general import cpu

# The first four run a matrix product forward, and the rest only for the input's gradient.
ONE_CHANNEL_A_GROUP = {
    "banks": Conv((2, 3, 70), 48, (9,), groups=3),
    "2-D banks": Conv((2, 2, 4, 20), 32, (2, 8), groups=2),
    "3-D banks": Conv((1, 2, 2, 3, 12), 32, (2, 1, 8), groups=2),
    "one bank": Conv((2, 1, 150), 20, (10,), 5),
    "multiplier": Conv((2, 4, 6, 7), 8, (3, 3), groups=4),
    "first layer": Conv((2, 1, 6, 7), 16, (4, 4), 2),
}


@pytest.mark.parametrize("call", ONE_CHANNEL_A_GROUP.values(), ids=ONE_CHANNEL_A_GROUP)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_one_input_channel_a_group_is_never_in_tf32(gpu_kernels, call, layout):
    call = replace(call, dtype=torch.float32, layout=layout)
    assert any(name.startswith("gemm_fma") for name in call.check(gpu_kernels))
    (x, weight, bias), dy = call.tensors(gpu_kernels)
    x, dy = x[:1], dy[:1]
    with tf32(False):
        exact = with_gradients(call.function(), (x, weight, bias), dy)
    with tf32(True):
        eager = with_gradients(call.function(), (x, weight, bias), dy)
        by_op = with_gradients(call.function(), (x[0], weight, bias), dy[0])
        with torch.no_grad():
            assert_same_bits(call.function()(x, weight, bias), exact[0])
    for expected, *results in zip(exact, eager, by_op, strict=True):
        for got in results:
            assert_same_bits(got.view(expected.shape), expected)


def test_two_input_channels_a_group_follow_the_switch(gpu_kernels):
    call = Conv((2, 4, 70), 32, (9,), groups=2, dtype=torch.float32)
    with tf32(True), kernels_run() as kernels:
        call.function()(*call.tensors(gpu_kernels)[0])
    assert ("tf32" in kernels[-1]) == has_tensor_cores()


@pytest.mark.not_emulated
def test_nvidias_override_forbids_tf32(monkeypatch):
    script = """
import torch
from causal_conv._general.ops import allows_tf32
print(torch.backends.cudnn.allow_tf32, allows_tf32(torch.ones(8, 8, 3)))
"""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"


@pytest.fixture(params=[True, False], ids=["oneDNN", "no oneDNN"])
def _with_and_without_onednn(request, monkeypatch):
    """Without it every processor runs the kernels that some run for 16 bits, and all for fp64."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", request.param)


def as_module(x, weight, bias, groups):
    module = causal_conv.nn.Conv2d(weight.shape[1] * groups, len(weight), 1, groups=groups)
    return torch.func.functional_call(module, {"weight": weight, "bias": bias}, x)


# Each is channels-last, but for the stride of an axis of size 1.
MISREAD_INPUTS = {
    "unbatched": lambda dtype: randn(5, 4, 6, dtype=dtype).movedim(-1, 0),
    "a batch of one": lambda dtype: randn(5, 4, 6, dtype=dtype).movedim(-1, 0)[None],
    "one column": lambda dtype: randn(2, 5, 6, dtype=dtype).mT[..., None],
}


@pytest.mark.not_emulated
@pytest.mark.usefixtures("_with_and_without_onednn")
@pytest.mark.parametrize("convolve", [causal_conv.conv2d, as_module], ids=["function", "module"])
@pytest.mark.parametrize("name", MISREAD_INPUTS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("step", [1, 2], ids=["dense weight", "sliced weight"])
def test_a_grouped_channels_last_gradient_on_the_cpu(convolve, name, dtype, step):
    weight = randn(4, 3, 1, 3 * step, dtype=dtype).movedim(-1, 1)[:, ::step]
    inputs = MISREAD_INPUTS[name](dtype), weight, randn(4, dtype=dtype)
    plain = [t.double().clone(memory_format=torch.contiguous_format) for t in inputs]
    dy = torch.randn_like(F.conv2d(*plain, groups=2)).to(dtype)
    expected = with_gradients(F.conv2d, plain, dy.double(), groups=2)
    for incoming in (dy, dy.movedim(-3, -1).contiguous().movedim(-1, -3)):
        got = with_gradients(convolve, inputs, incoming, groups=2)
        for ours, exact in zip(got, expected, strict=True):
            torch.testing.assert_close(ours, exact.to(dtype))


@pytest.mark.not_emulated
@pytest.mark.usefixtures("_with_and_without_onednn")
@pytest.mark.parametrize("convolve", [causal_conv.conv2d, as_module], ids=["function", "module"])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_channels_last_weight_of_one_column_on_the_cpu(convolve, groups):
    x = randn(2, 5, 4, 3 * groups).movedim(-1, 1)
    inputs = x, randn(4, 2, 3).mT[..., None], randn(4)
    plain = [t.double().clone(memory_format=torch.contiguous_format) for t in inputs]
    got = with_gradients(convolve, inputs, groups=groups)
    for ours, exact in zip(got, with_gradients(F.conv2d, plain, groups=groups), strict=True):
        torch.testing.assert_close(ours, exact.float())


@pytest.mark.not_emulated
@pytest.mark.usefixtures("_with_and_without_onednn")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        Conv((6, 4, 12, 12), 4, (7, 7), padding=3, groups=4),
        Conv((6, 4, 40), 6, (5,), dilation=2, layout="channels_last"),
        Conv((6, 4, 4, 5, 6), 6, (3, 3, 3), padding=1, groups=2),
    ],
    ids=["depthwise", "dilated", "3-D"],
)
def test_the_cpu_sums_halves_in_fp32(call, dtype):
    assert replace(call, dtype=dtype).check("cpu") == []


@pytest.mark.not_emulated
@pytest.mark.usefixtures("_with_and_without_onednn")
@pytest.mark.parametrize("route", ["cast", "autocast", "compiled"])
def test_a_module_on_the_cpu_sums_halves_in_fp32(route):
    """Each gradient is 2^8 plus 48 ones, of which a sum in bf16 would lose some."""
    module = causal_conv.nn.Conv1d(1, 1, 49, padding=48, bias=False)
    module.weight.data.fill_(1)[..., 0] = 2**8
    x = torch.ones(1, 1, 4)
    if route == "cast":
        module, x = module.bfloat16(), x.bfloat16()
    elif route == "compiled":
        torch.compiler.reset()
        module = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16, enabled=route != "cast"):
        y = module(x.requires_grad_())
    assert y.dtype == torch.bfloat16
    assert torch.autograd.grad(y.sum(), x)[0].unique().item() == 2**8 + 48


class FaultyStrides(TorchDispatchMode):
    """A processor whose strided and transposed kernels are wrong in 16 bits."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
            given = dict(zip((a.name for a in op._schema.arguments), args, strict=True))
            if args[0].dtype.itemsize == 2 and (given["transposed"] or max(given["stride"]) > 1):
                args = (args[0] * torch.nan, *args[1:])
        return op(*args, **(kwargs or {}))


def by_a_module(call):
    kind = "ConvTranspose1d" if isinstance(call, TransposedConv) else "Conv1d"
    module = getattr(causal_conv.nn, kind)(call.input[1], call.filters, call.taps, call.stride)
    return lambda x, weight, _: torch.func.functional_call(
        module, {"weight": weight, "bias": None}, x
    )


def by_a_fused_block(call):
    transposed = isinstance(call, TransposedConv)
    g = Geometry((call.stride,), (1,), (0, 0), transposed=transposed)
    return lambda *tensors: routes.convolve(DenseArguments(*tensors, g), dense=False)[0]


@pytest.mark.not_emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_cast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize("route", [lambda call: call.function(), by_a_module, by_a_fused_block])
@pytest.mark.parametrize(("kind", "stride"), [(Conv, 2), (TransposedConv, 1), (TransposedConv, 4)])
def test_the_cpu_runs_strided_halves_in_fp32(kind, stride, route, is_cast, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "_ONEDNN_DTYPES", {dtype, torch.float32})
    call = kind((2, 16, 20), 8, (8,), stride, bias=False, dtype=dtype)
    (x, weight, _), dy = call.tensors("cpu")
    expected = with_gradients(call.function(F), (x.double(), weight.double(), None), dy.double())
    inputs = (x.float(), weight.float(), None) if is_cast else (x, weight, None)
    convolve = torch.autocast("cpu", dtype, enabled=is_cast)(route(call))
    with FaultyStrides():
        got = with_gradients(convolve, inputs, dy)
    assert got[0].dtype == dtype
    for ours, exact in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.to(dtype), exact.to(dtype))
