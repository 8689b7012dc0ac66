"""conv_transpose1d, 2d and 3d behave as torch's do, and so do the modules built on them."""

import copy
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same_bits,
    has_tensor_cores,
    kernels_run,
    randn,
    runs_gpu_kernels,
    with_gradients,
)
from support.conv_calls import TransposedConv, arrange, tf32
from support.tools import count_flops, needs_torchscript, run_in_onnx, saved_and_loaded

import causal_conv
from causal_conv import conv_transpose1d, conv_transpose2d, explain
from causal_conv._general import ops

pytestmark = [
    pytest.mark.usefixtures("without_tf32"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

every_rank = pytest.mark.parametrize("rank", [1, 2, 3])
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])

# The family that runs forward, and the call.
CALLS = {
    "codec": ("gemm", TransposedConv((3, 16, 9), 8, (8,), 4, 2)),
    "U-Net": ("gemm", TransposedConv((3, 16, 3, 4), 8, (2, 2), 2)),
    "GAN": ("gemm", TransposedConv((3, 8, 3, 4), 3, (3, 3), 2, 1, output_padding=1)),
    "inverse STFT": ("gemm", TransposedConv((3, 18, 7), 1, (16,), 4)),
    "grouped 3-D": ("gemm", TransposedConv((3, 4, 2, 3, 2), 6, (2, 1, 3), (2, 1, 2), groups=2)),
    "gaps": ("gemm", TransposedConv((3, 4, 5), 4, (2,), 5, output_padding=4)),
    "wide output padding": (
        "gemm",
        TransposedConv((3, 4, 3, 4), 4, (2, 3), (2, 1), (0, 1), (5, 3), output_padding=(4, 2)),
    ),
    "depthwise 1-D": ("direct", TransposedConv((3, 8, 9), 8, (4,), 2, groups=8)),
    "depthwise 1-D at stride 1": ("channel", TransposedConv((3, 8, 70), 8, (4,), 1, 1, groups=8)),
    "depthwise 2-D": ("strips", TransposedConv((3, 4, 4, 5), 4, (3, 3), 2, 1, groups=4)),
    "depthwise 2-D at stride 1": ("strips", TransposedConv((3, 4, 4, 5), 4, (3, 3), groups=4)),
    "multiplier": ("direct", TransposedConv((3, 2, 4, 5), 6, (2, 3), 2, groups=2)),
}
every_call = pytest.mark.parametrize(("family", "call"), CALLS.values(), ids=CALLS)


def close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4, check_device=False)


def small(rank, dtype=torch.float32):
    sizes, taps = (2, 3, 4)[-rank:], (2, 3, 2)[-rank:]
    return TransposedConv((2, 4, *sizes), 6, taps, 2, 1, groups=2, output_padding=1, dtype=dtype)


@every_call
@both_layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_values_and_gradients(device, family, call, layout, dtype):
    kernels = replace(call, layout=layout, dtype=dtype).check(device)
    assert any(name.startswith(family) for name in kernels) == runs_gpu_kernels(device)
    assert not any(name.startswith("generic") for name in kernels)


def test_the_unwanted_gradient_of_a_tiny_filter_stays_in_its_scratch(device):
    kernels = TransposedConv((3, 1, 6), 1, (2,), padding=3, bias=False).check(device)
    assert any(name.endswith("backward") for name in kernels) == runs_gpu_kernels(device)


@every_call
@both_layouts
def test_a_sample_has_the_same_bits_in_any_batch(gpu_kernels, family, call, layout):
    (x, weight, bias), dy = replace(call, layout=layout, dtype=torch.float32).tensors(gpu_kernels)

    def run(samples):
        return with_gradients(lambda x: call.function()(x, weight, bias), [x[samples]], dy[samples])

    for together, alone in zip(run(slice(None)), run(slice(1, 2)), strict=True):
        assert_same_bits(together[1:2], alone)


@every_call
@both_layouts
def test_the_adjoints_input_is_neither_allocated_nor_read(
    gpu_kernels, family, call, layout, monkeypatch
):
    def spy(dy, placeholder, *rest):
        assert placeholder.untyped_storage().nbytes() <= placeholder[0].nbytes
        return backward_kernels(dy, placeholder, *rest)

    backward_kernels = ops.backward_kernels
    monkeypatch.setattr(ops, "backward_kernels", spy)
    inputs, _ = replace(call, layout=layout).tensors(gpu_kernels)
    with kernels_run() as kernels:
        call.function()(*inputs)
    assert any(name.startswith(family) for name in kernels)
    assert not any(re.search("copy_input|weight_gradient|backward", name) for name in kernels)


@every_rank
def test_unbatched_and_empty(device, rank):
    call = small(rank)
    (x, weight, bias), dy = call.tensors(device)
    for take in (0, slice(0)):
        inputs = x[take], weight, bias
        close(*(with_gradients(call.function(of), inputs, dy[take]) for of in (causal_conv, F)))


@every_rank
@pytest.mark.parametrize("moved", ["nothing", "input", "weight"])
def test_either_operand_makes_a_call_channels_last(gpu_kernels, rank, moved):
    layouts = ["channels_last" if moved == name else "contiguous" for name in ("input", "weight")]
    call = replace(small(rank), layout=layouts[0], weight_layout=layouts[1])
    inputs, dy = call.tensors(gpu_kernels)
    y, dx, dweight, _ = with_gradients(call.function(), inputs, dy)
    layout = "contiguous" if moved == "nothing" else "channels_last"
    for result in (y, dx):
        assert result.stride() == arrange(result, layout, "cpu").stride()
    assert dweight.stride() == inputs[1].stride()


def test_each_gradient_alone(device):
    call = small(2)
    inputs, dy = call.tensors(device)
    for wanted, expected in enumerate(with_gradients(call.function(F), inputs, dy)[1:]):
        leaves = [tensor.clone().requires_grad_(i == wanted) for i, tensor in enumerate(inputs)]
        y = call.function()(*leaves).mul_(1)
        leaves[2].detach().add_(1)  # torch allows both changes
        with kernels_run() as kernels:
            y.backward(dy)
        close(leaves[wanted].grad, expected)
        assert bool(kernels) == (runs_gpu_kernels(device) and wanted != 2)


@pytest.mark.parametrize(
    ("name", "rounds"),
    [
        ("codec", True),
        ("inverse STFT", False),
        ("multiplier", False),
        ("wide output padding", False),
    ],
)
def test_tf32_only_where_torch_would_surely_allow_it(gpu_kernels, name, rounds):
    call = replace(CALLS[name][1], dtype=torch.float32)
    with tf32(True), kernels_run() as kernels:
        with_gradients(call.function(), *call.tensors(gpu_kernels))
    products = {"tf32" in name for name in kernels if name.startswith("gemm")}
    assert products == {rounds and has_tensor_cores()}


@pytest.mark.not_emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cpu_sums_halves_in_fp32(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert TransposedConv((6, 4, 9, 9), 4, (7, 7), bias=False, dtype=dtype).check("cpu") == []


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.complex64], ids=str)
def test_integers_and_complex_numbers(device, dtype):
    call = small(2)
    shapes = call.input, call.weight_shape(), (call.filters,)
    if dtype.is_complex:
        tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
        expected = call.function(F)(*tensors)
    else:
        tensors = [torch.randint(-(2**62), 2**62, shape).to(dtype) for shape in shapes]
        expected = call.function(F)(*(tensor.long() for tensor in tensors)).to(dtype)
    got = call.function()(*(tensor.to(device) for tensor in tensors))
    torch.testing.assert_close(got.cpu(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(4, 5)}, r"input must have shape \(batch, channels, height, width\)"),
        ({"input": torch.ones(2, 6, 3, 4)}, "input must have 4 channels"),
        ({"input": torch.ones(2, 4, 0, 4)}, "input must be empty only in its batch"),
        ({"weight": torch.ones(4, 3, 3)}, r"weight must have shape \(in_channels, out_channels /"),
        ({"weight": torch.ones(4, 0, 3, 3)}, "weight must have a filter, and a tap"),
        ({"weight": torch.ones(4, 3, 3, 3).double()}, "weight must have the dtype"),
        ({"bias": torch.ones(4)}, r"bias must have shape \(6,\), got \(4,\)"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"padding": 3}, "padding must leave some of the result"),
        ({"padding": "same"}, "padding must be made of integers"),
        ({"output_padding": -1}, "output_padding must be at least 0"),
        ({"output_padding": (1, 2), "stride": 2}, "output_padding must be under the stride"),
        ({"dilation": (1, 1, 1)}, "dilation must be an integer, or a sequence of 2"),
        ({"groups": 3}, "groups must be a positive divisor of the weight's 4 input channels"),
        ({"weight": None}, "weight must be a tensor"),
    ],
)
def test_an_error_names_the_parameter(device, change, message):
    arguments = dict(zip(("input", "weight", "bias"), small(2).tensors(device)[0], strict=True))
    for name, value in {"groups": 2, **change}.items():
        arguments[name] = value.to(device) if torch.is_tensor(value) else value
    with pytest.raises((RuntimeError, TypeError), match=f"causal_conv: {message}"):
        conv_transpose2d(**arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    call = small(1)
    inputs, dy = call.tensors(device)
    with torch.autocast(device, dtype):
        got = with_gradients(call.function(), inputs, dy.to(dtype))
    expected = with_gradients(call.function(), [t.to(dtype) for t in inputs], dy.to(dtype))
    assert [result.dtype for result in got] == [dtype, *[torch.float32] * 3]
    for ours, cast in zip(got, expected, strict=True):
        assert_same_bits(ours.to(dtype), cast)


def test_higher_derivatives_and_transforms(device):
    call = small(1, torch.float64)
    function, inputs = (
        call.function(),
        [t.clone().requires_grad_() for t in call.tensors(device)[0]],
    )
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    # Second derivatives are torch's, whose sums on a GPU have no fixed order.
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)
    close(torch.vmap(function, (0, None, None))(*inputs), function(*inputs))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_opcheck(gpu_kernels, channels_last, stride):
    call = TransposedConv((2, 4, 3, 4), 4, (3, 3), stride, groups=4, dtype=torch.float32)
    (x, weight, bias), dy = call.tensors(gpu_kernels)
    options = [stride] * 2, [0, 0], [0, 0], [1, 1], 4, channels_last
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    ours, tracked = torch.ops.causal_conv, [t.clone().requires_grad_() for t in (x, weight, bias)]
    for op, arguments in (
        (ours.conv_transpose_forward, (*tracked, *options)),
        (ours.conv_transpose_backward, (dy, x, weight, *options, True, True, True)),
    ):
        torch.library.opcheck(op.default, arguments, test_utils=checks)


def test_explain(device):
    x, weight = randn(2, 8, 5, device=device), randn(8, 16, 4, device=device)
    found = explain(conv_transpose1d, x, weight, stride=2)
    assert found.flops == 2 * (2 * 8 * 5) * (16 * 4)
    assert found.bytes == 4 * (x.numel() + weight.numel() + 2 * 16 * 12)
    with kernels_run() as kernels:
        y = conv_transpose1d(x.requires_grad_(), weight.requires_grad_(), stride=2)
    with kernels_run() as backward_kernels:
        y.backward(torch.ones_like(y))
    assert bool(kernels) == runs_gpu_kernels(device)
    assert found.kernel == (" + ".join(kernels) or "torch")
    assert found.backward_kernel == (" + ".join(backward_kernels) or "torch")


def modules(rank, device):
    """Torch's, ours with the same parameters, and an input."""
    arguments = (4, 6, (2, 3, 4)[-rank:], 2, 1, 1, 2)
    theirs, ours = (
        getattr(library, f"ConvTranspose{rank}d")(*arguments, device=device)
        for library in (torch.nn, causal_conv.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours, randn(2, 4, *(2, 3, 4)[-rank:], device=device)


@every_rank
def test_modules(device, rank):
    theirs, ours, x = modules(rank, device)
    assert repr(ours) == f"causal_conv.{theirs!r}"
    shorter = [size - 1 for size in theirs(x).shape[2:]]
    for output_size in (None, shorter, [2, 6, *shorter]):
        with kernels_run() as kernels:
            got = with_gradients(ours, [x], output_size=output_size)
        assert bool(kernels) == runs_gpu_kernels(device)
        close(got, with_gradients(theirs, [x], output_size=output_size))
    with pytest.raises(ValueError, match="valid sizes range"):
        ours(x, [99] * rank)
    x.requires_grad_()
    assert count_flops(lambda: ours(x)) == count_flops(lambda: theirs(x))


def test_one_compiled_graph_serves_every_length(device):
    theirs, ours, _ = modules(2, device)
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((9, "default"), (13, "fail_on_recompile")):
        x = arrange(randn(3, 4, length, 7), "channels_last", device).requires_grad_()
        with torch.compiler.set_stance(stance), kernels_run() as kernels:
            y = compiled(x)
        assert bool(kernels) == runs_gpu_kernels(device)
        results = [
            (y, *torch.autograd.grad(y.sum(), (x, *module.parameters())))
            for y, module in ((y, ours), (theirs(x), theirs))
        ]
        close(*results)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_free_length(device, strict):
    theirs, ours, x = modules(1, device)
    free = ({2: torch.export.Dim("length", min=2, max=1000)},)
    program = torch.export.export(ours, (x,), dynamic_shapes=free, strict=strict)
    assert ("causal_conv.conv_transpose_forward" in str(program.graph)) == runs_gpu_kernels(device)
    x = randn(2, 4, 11, device=device)
    close(with_gradients(program.module(), [x]), with_gradients(theirs, [x]))


@every_rank
@needs_torchscript
def test_torchscript(device, rank):
    theirs, ours, x = modules(rank, device)
    script, trace = torch.jit.script(copy.deepcopy(ours)), torch.jit.trace(ours, x)
    for made in (script, trace):
        assert "causal_conv::" not in str(made.inlined_graph)
        close(saved_and_loaded(made)(x), theirs(x))
    shorter = [size - 1 for size in theirs(x).shape[2:]]
    close(script(x, shorter), theirs(x, shorter))


def test_onnx(device):
    theirs, ours, x = modules(1, device)
    got, names = run_in_onnx(ours.eval(), x, longer := randn(3, 4, 9, device=device), dynamo=True)
    close(got, [theirs(longer)])
    assert "ConvTranspose" in names


@pytest.mark.parametrize("where", ["class", "function"])
def test_code_in_the_place_of_torchs_is_called(device, where, monkeypatch):
    _, ours, x = modules(2, device)
    if where == "class":
        monkeypatch.setattr(torch.nn.ConvTranspose2d, "forward", lambda _, x: -x)
    else:
        monkeypatch.setattr(F, "conv_transpose2d", lambda x, *_: -x)
    assert torch.equal(ours(x), -x)
