"""General convolution of integer and complex tensors, against torch's on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support import kernels_run, runs_gpu_kernels, with_gradients
from support.conv_calls import tf32

import causal_conv

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:ComplexHalf")

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
# The shapes of the input and the weight, and the options.
CALLS = {
    "dilated": ((2, 4, 9), (6, 2, 2), {"padding": "same", "dilation": 3, "groups": 2}),
    "depthwise": ((3, 5, 6), (3, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 3}),
    "dense": ((1, 3, 3, 4, 4), (2, 3, 2, 1, 3), {}),
    "empty": ((0, 2, 5), (3, 2, 2), {}),
}


def function(library, call):
    _, weight, options = CALLS[call]
    convolve = getattr(library, f"conv{len(weight) - 2}d")
    return lambda *tensors: convolve(*tensors, **options)


def shapes(call):
    x, weight, _ = CALLS[call]
    return x, weight, weight[:1]


def any_bits(shape, dtype):
    return torch.empty(shape, dtype=torch.int64).random_(-(2**63), None).to(dtype)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_and_wrap(device, call, dtype):
    tensors = [any_bits(shape, dtype) for shape in shapes(call)]
    # Torch dilates only int64, whose low bits are those of any narrower result.
    expected = function(F, call)(*(tensor.long() for tensor in tensors)).to(dtype)
    with kernels_run() as kernels:
        got = function(causal_conv, call)(*(tensor.to(device) for tensor in tensors))
    assert got.dtype == dtype
    assert torch.equal(got.cpu(), expected)
    assert bool(kernels) == (runs_gpu_kernels(device) and call != "empty")


@pytest.mark.not_emulated
@pytest.mark.parametrize("terms", [2**21, 2**22 + 1])
def test_the_largest_digits_in_a_long_sum(device, terms):
    x = torch.full((1, terms, 1), -1, dtype=torch.int32, device=device)
    assert causal_conv.conv1d(x, x).item() == terms


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_values_and_gradients(device, call, dtype):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in shapes(call))
    dy = torch.randn_like(function(F, call)(x, weight, bias))
    *exact, exact_dy = (t.to(torch.complex128) for t in (x, weight.conj(), bias, dy))
    expected = with_gradients(function(F, call), exact, exact_dy)
    given = x.to(device), weight.to(device).conj(), bias.to(device)
    with tf32(True), kernels_run() as kernels:
        got = with_gradients(function(causal_conv, call), given, dy.to(device))
    assert bool(kernels) == runs_gpu_kernels(device)
    tolerance = 200 * torch.finfo(dtype).eps
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.to(dtype), rtol=0, atol=tolerance)


def test_complex_halves(gpu_kernels):
    x, weight = (torch.randn(shape, dtype=torch.cfloat).chalf() for shape in shapes("dense")[:2])
    got = causal_conv.conv3d(x.to(gpu_kernels), weight.to(gpu_kernels))
    assert got.dtype == torch.complex32
    expected = F.conv3d(x.cdouble(), weight.cdouble())
    torch.testing.assert_close(got.cpu().cdouble(), expected, rtol=2**-10, atol=2**-20)


@pytest.mark.parametrize("dtype", [torch.int32, torch.complex64], ids=str)
def test_layout_compilation_and_explain(device, dtype):
    x = torch.randint(-9, 9, (2, 4, 5, 3), device=device).to(dtype).movedim(-1, 1)
    weight = torch.randint(-9, 9, (2, 3, 2, 2), device=device).to(dtype)
    with kernels_run() as kernels:
        y = causal_conv.conv2d(x, weight)
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.compiler.reset()
    compiled = torch.compile(causal_conv.conv2d, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, weight), y)
    found = causal_conv.explain(causal_conv.conv2d, x, weight)
    assert found.kernel == (" + ".join(kernels) or "torch")
    assert (found.backward_kernel is None) == (dtype == torch.int32)
