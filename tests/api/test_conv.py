"""conv1d, conv2d and conv3d behave as torch's do, and so do the modules built on them."""

import copy
import hashlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import EMULATED, assert_same_bits, kernels_run, randn, runs_gpu_kernels, with_gradients
from support.conv_calls import Conv, TransposedConv, arrange, tf32
from torch._subclasses import FakeTensorMode

import causal_conv
from causal_conv import conv1d, conv2d, conv3d, explain, patch, pinned_conv
from causal_conv._general import modules, ops

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CONVS = {1: conv1d, 2: conv2d, 3: conv3d}
every_rank = pytest.mark.parametrize("rank", CONVS)


@pytest.fixture(autouse=True)
def _full_precision():
    with tf32(False):
        yield


def operands(rank, device, dtype=torch.float32):
    shapes = (2, 4, *(4, 5, 6)[-rank:]), (6, 2, *(2, 3, 2)[-rank:]), (6,)
    return [randn(*shape, dtype=dtype, device=device) for shape in shapes]


def close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4)


@every_rank
@pytest.mark.parametrize(
    "options",
    [{"padding": "same", "dilation": 2}, {"padding": "valid"}, {"stride": [2], "padding": (1,)}],
    ids=str,
)
def test_batched_unbatched_and_empty(device, rank, options):
    x, weight, bias = operands(rank, device)
    for given in (x, x[0], x[:0]):
        expected = getattr(F, f"conv{rank}d")(given, weight, bias, groups=2, **options)
        close(CONVS[rank](given, weight, bias, groups=2, **options), expected)


@every_rank
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_output_and_the_gradient_follow_the_input(gpu_kernels, rank, layout):
    x, weight, _ = operands(rank, gpu_kernels)
    x = arrange(x, layout, gpu_kernels).requires_grad_()
    y = CONVS[rank](x, weight, groups=2)
    assert y.stride() == arrange(y, layout, "cpu").stride()
    assert torch.autograd.grad(y.sum(), x)[0].stride() == x.stride()


def test_the_weight_settles_the_layout_of_a_single_channel(gpu_kernels):
    x, weight = randn(2, 1, 6, 6, device=gpu_kernels), randn(4, 1, 3, 3, device=gpu_kernels)
    for filters in (weight, weight.to(memory_format=torch.channels_last)):
        assert conv2d(x, filters).stride() == F.conv2d(x, filters).stride()


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("moved", ["nothing", "input", "weight"])
@pytest.mark.parametrize(
    ("size", "taps", "groups"),
    [(3, 3, 1), (2, 1, 1), (3, 3, 4), (2, 2, 4), (1, 2, 1)],
    ids=["dense", "1x1", "depthwise 3", "depthwise 2", "one pixel"],
)
def test_either_operand_makes_a_call_channels_last(gpu_kernels, rank, moved, size, taps, groups):
    """On the CPU a batch of 16 always goes to oneDNN, whose rule is cuDNN's."""
    call = Conv(
        (16, 4, *[size] * rank), 4, (taps,) * rank, 1, 1, groups=groups, dtype=torch.float32
    )
    (x, weight, bias), dy = call.tensors("cpu")
    form = torch.channels_last if rank == 2 else torch.channels_last_3d
    x = x.to(memory_format=form) if moved == "input" else x
    weight = weight.to(memory_format=form) if moved == "weight" else weight
    expected = with_gradients(call.function(F), (x, weight, bias), dy)
    assert expected[0].is_contiguous() == (moved == "nothing")

    *inputs, dy = (t.to(gpu_kernels) for t in (x, weight, bias, dy))
    got = with_gradients(call.function(), inputs, dy)
    close([t.cpu() for t in got], expected)
    with FakeTensorMode() as mode:
        fake = call.function()(*map(mode.from_tensor, inputs))
    assert got[0].stride() == fake.stride() == expected[0].stride()
    assert got[1].is_contiguous() == expected[1].is_contiguous()
    assert got[2].stride() == weight.stride()


def test_a_weight_that_is_stored_taps_first_leaves_a_call_contiguous(device):
    weight = randn(3, 3, 4, 1, device=device).permute(2, 3, 0, 1)
    assert conv2d(randn(2, 4, 5, 6, device=device), weight, groups=4).is_contiguous()


def test_a_model_in_channels_last_converts_its_input(device):
    model = torch.nn.Sequential(
        causal_conv.nn.Conv2d(4, 4, 3, groups=4), causal_conv.nn.Conv2d(4, 6, 1)
    ).to(device, memory_format=torch.channels_last)
    x = randn(2, 4, 5, 6, device=device)
    torch.compiler.reset()
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        for result in with_gradients(function, [x]):
            assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(4, 5)}, r"input must have shape \(batch, channels, height, width\)"),
        ({"input": torch.ones(2, 3, 5, 6)}, "input must have 4 channels"),
        ({"input": torch.ones(2, 4, 2, 6)}, "input must be, with its padding, as large"),
        ({"input": torch.ones(2, 4, 0, 6), "padding": 2}, "input must be empty only"),
        ({"input": torch.ones(2, 4, 5, 6, dtype=torch.bool)}, "input must be float16"),
        ({"weight": torch.ones(6, 2, 3)}, "weight must have shape"),
        ({"weight": torch.ones(6, 2, 0, 3)}, "weight must have a filter, and a tap"),
        ({"weight": torch.ones(6, 2, 3, 3).double()}, "weight must have the dtype"),
        ({"weight": torch.ones(6, 2, 3, 3, device="meta")}, "weight must be on the device"),
        ({"bias": torch.ones(5)}, r"bias must have shape \(6,\), got \(5,\)"),
        ({"bias": torch.ones(6).half()}, "bias must have the dtype"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": (1, 1, 1)}, "stride must be an integer, or a sequence of 2"),
        ({"stride": 2, "padding": "same"}, "stride must be 1"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"padding": "full"}, 'padding must be "same", "valid" or numbers'),
        ({"dilation": (1, 0)}, "dilation must be at least 1"),
        ({"dilation": 3}, "dilated filter"),
        ({"groups": 0}, "groups must be a positive divisor"),
        ({"groups": 4}, "groups must be a positive divisor"),
    ],
)
def test_an_error_names_the_parameter(device, change, message):
    given = dict(zip(("input", "weight", "bias"), operands(2, device), strict=True), groups=2)
    for name, value in change.items():
        given[name] = value.to(device) if torch.is_tensor(value) and not value.is_meta else value
    with pytest.raises(RuntimeError, match=message):
        conv2d(**given)


@pytest.mark.parametrize(
    "change", [{"stride": 1.5}, {"groups": None}, {"bias": 1}, {"weight": None}]
)
def test_a_wrong_type_is_named(change):
    given = dict(zip(("input", "weight"), operands(2, "cpu"), strict=False), groups=2)
    with pytest.raises(TypeError, match=f"{next(iter(change))} must be"):
        conv2d(**given | change)


@pytest.mark.parametrize(
    "change",
    [{3: [0, 1]}, {4: [0, 0]}, {4: [0, 0, -9, 0]}, {5: [9, 1]}, {6: 1}, {2: torch.ones(2)}],
)
def test_the_bare_op_stays_within_its_tensors(gpu_kernels, change):
    given = [*operands(2, gpu_kernels), [1, 1], [0] * 4, [1, 1], 2, False]
    with pytest.raises(RuntimeError, match="causal_conv: "):
        torch.ops.causal_conv.conv_forward(*(change.get(i, v) for i, v in enumerate(given)))


@pytest.mark.parametrize("tracked", [False, True])
def test_a_failure_with_good_arguments_is_raised_and_not_tried_again(device, tracked, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise RuntimeError("a passing fault")

    layer = causal_conv.nn.Conv2d(4, 4, 1, device=device).requires_grad_(tracked)
    if runs_gpu_kernels(device):
        monkeypatch.setattr(ops, "forward_kernels", fail_once)
    else:
        monkeypatch.setattr(modules, "_by_torch", fail_once)
    with pytest.raises(RuntimeError, match="a passing fault"):
        layer(operands(2, device)[0])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"stride": (1, 1), "padding": (1,), "dilation": (1,)}),
        (torch.float32, {"stride": tuple(np.array([2, 1])), "padding": (0, 0), "dilation": (1, 1)}),
        (torch.complex64, {}),
    ],
    ids=["short tuples", "numpy", "complex"],
)
def test_a_rare_call_does_not_fail_on_its_way(gpu_kernels, dtype, options):
    given = [tensor.to(dtype) for tensor in operands(2, gpu_kernels)]
    close(conv2d(*given, groups=2, **options), F.conv2d(*given, groups=2, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    x, weight, bias = (t.requires_grad_() for t in operands(2, device))
    with torch.autocast(device, dtype):
        y = conv2d(x.bfloat16(), weight, bias, groups=2)
        assert conv2d(x.double(), weight.double(), groups=2).dtype == torch.float64
    assert_same_bits(y, conv2d(x.bfloat16().to(dtype), weight.to(dtype), bias.to(dtype), groups=2))
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


def test_higher_derivatives_and_transforms(device):
    x, weight, bias = (t.requires_grad_() for t in operands(1, device, torch.float64))

    def function(*tensors):
        return conv1d(*tensors, padding="same", groups=2)

    assert torch.autograd.gradcheck(
        function, (x, weight, bias), fast_mode=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(function, (x, weight, bias), fast_mode=True)
    close(torch.vmap(function, (0, None, None))(x, weight, bias), function(x, weight, bias))


@pytest.mark.parametrize("batched", [True, False], ids=["batched", "unbatched"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_bias_and_the_result_may_change_before_backward(device, batched, create_graph):
    def gradients(convolve):
        leaves = [tensor.clone().requires_grad_() for tensor in given]
        y = convolve(leaves[0] if batched else leaves[0][0], *leaves[1:], groups=2)
        with torch.no_grad():
            leaves[2].add_(1)
        first = torch.autograd.grad(y.mul_(2).square().sum(), leaves, create_graph=create_graph)
        return torch.autograd.grad(first[2].sum(), leaves) if create_graph else first

    given = operands(2, device, torch.float64)
    close(gradients(conv2d), gradients(F.conv2d))


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(gpu_kernels, channels_last):
    tensors = [t.requires_grad_() for t in operands(2, gpu_kernels)]
    arguments = (*tensors, [2, 1], [1, 0, 1, 1], [1, 1], 2, channels_last)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.causal_conv.conv_forward.default, arguments, test_utils=checks)


def test_one_compiled_graph_serves_every_length(device):
    layer = causal_conv.nn.Conv2d(4, 6, 3, 2, 1, groups=2, device=device)
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((9, "default"), (13, "fail_on_recompile")):
        x = arrange(randn(3, 4, length, 7), "channels_last", device).requires_grad_()
        with torch.compiler.set_stance(stance), kernels_run() as kernels:
            y = compiled(x)
        assert bool(kernels) == runs_gpu_kernels(device)
        results = [(y, *torch.autograd.grad(y.sum(), (x, layer.weight))) for y in (y, layer(x))]
        close(*results)


@pytest.mark.parametrize("kind", [Conv, TransposedConv])
def test_a_cuda_graph_replays_forward_and_backward(gpu, kind):
    call = kind((2, 8, 9, 9), 8, (3, 3), 2, 1)
    inputs, dy = call.tensors(gpu)
    graph = torch.cuda.CUDAGraph()
    with_gradients(call.function(), inputs, dy)
    with torch.cuda.graph(graph):
        captured = with_gradients(call.function(), inputs, dy)
    inputs[0].normal_()
    graph.replay()
    for replayed, eager in zip(captured, with_gradients(call.function(), inputs, dy), strict=True):
        assert_same_bits(replayed, eager)


def digest(device):
    """Of the outputs and gradients of each family, with several parts to every sum."""
    torch.manual_seed(0)
    batch, result = 2 if EMULATED else 32, hashlib.sha256()
    for call in (
        Conv((batch, 8, 300), 8, (4,), groups=8),
        Conv((batch, 4, 20, 20), 4, (7, 7), padding=3, groups=4),
        Conv((batch, 8, 20, 20), 16, (3, 3), 2, 1, layout="channels_last"),
        Conv((batch, 3, 4, 9, 9), 8, (2, 2, 2), dtype=torch.float32),
        TransposedConv((batch, 8, 40), 8, (4,), 2),
    ):
        with tf32(False):
            for tensor in with_gradients(call.function(), *call.tensors(device)):
                result.update(tensor.detach().float().cpu().numpy().tobytes())
    return result.hexdigest()


def test_another_process_gets_the_same_bits(gpu_kernels):
    module = sys.modules["causal_conv._C"].__file__
    script = f"""
import importlib.util, sys, torch
sys.path[:0] = {[str(Path(causal_conv.__file__).parents[1]), *sys.path]}
spec = importlib.util.spec_from_file_location("causal_conv._C", {module!r})
spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
import os, test_conv
os.environ["CAUSAL_CONV_EMULATOR_ORDER"] = "shuffled"
print(test_conv.digest({gpu_kernels!r}))
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as other:
        assert digest(gpu_kernels) == other.communicate()[0].strip()


def test_explain(device):
    x, weight, bias = operands(2, device)
    found = explain(conv2d, x, weight, bias, groups=2)
    assert found.flops == 2 * (2 * 6 * 3 * 5) * (2 * 3 * 2)
    assert found.bytes == 4 * (x.numel() + weight.numel() + 6 + 2 * 6 * 3 * 5)
    if not runs_gpu_kernels(device):
        assert (found.kernel, found.backward_kernel) == ("torch", "torch")
        return
    with kernels_run() as kernels:
        y = conv2d(x.requires_grad_(), weight.requires_grad_(), bias, groups=2)
    with kernels_run() as backward_kernels:
        y.backward(torch.ones_like(y))
    assert found.kernel == " + ".join(kernels) == "pack_filters + gemm_fma_16_gather"
    assert found.backward_kernel == " + ".join(backward_kernels)


@every_rank
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", 2])
def test_modules_in_every_padding_mode(device, rank, mode, padding):
    arguments = (4, 6, (2, 3, 4)[-rank:], 1, padding, 1, 2, True, mode, device)
    theirs = getattr(torch.nn, f"Conv{rank}d")(*arguments)
    ours = getattr(causal_conv.nn, f"Conv{rank}d")(*arguments)
    ours.load_state_dict(theirs.state_dict())
    x = operands(rank, device)[0][:1]
    for given in (arrange(x, "channels_last", device), x[0]):
        dy = torch.randn_like(theirs(given))
        with kernels_run() as kernels:
            results = with_gradients(ours, [given], dy)
        assert bool(kernels) == runs_gpu_kernels(device)
        close(results, with_gradients(theirs, [given], dy))
        assert_same_bits(pinned_conv(theirs, given), results[0])


def test_pinned_conv_runs_no_hooks_and_refuses_what_it_cannot_do():
    layer = torch.nn.Conv1d(2, 2, 3, padding=4, padding_mode="reflect")
    layer.register_forward_hook(lambda *_: pytest.fail("a hook ran"))
    assert pinned_conv(layer, torch.ones(1, 2, 5)).shape == (1, 2, 11)
    with pytest.raises(RuntimeError, match="padding must fit reflect padding of an axis of size 4"):
        pinned_conv(layer, torch.ones(1, 2, 4))
    with pytest.raises(TypeError, match="got ConvTranspose1d"):
        pinned_conv(torch.nn.ConvTranspose1d(2, 2, 3), torch.ones(1, 2, 5))


class Subclass(torch.nn.Conv2d):
    pass


def front_end(device):
    nn = torch.nn
    layers = [
        nn.Conv2d(1, 8, 3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 4, 1),
        nn.Conv2d(4, 4, 3, padding=1),
        Subclass(4, 4, 1),
        nn.ConvTranspose2d(4, 4, 1),
    ]
    return nn.Sequential(*layers).to(device)


def test_patch_takes_the_dense_convolutions_only_when_asked(device):
    model, x = front_end(device), randn(2, 1, 9, 8, device=device)
    original, parameters, seen = copy.deepcopy(model), list(model.parameters()), []
    assert patch(model) == ["0", "1", "2", "4"]
    assert patch(model) == []
    assert patch(model, dense=True) == ["3", "5"]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.state_dict().keys() == original.state_dict().keys()
    assert type(pickle.loads(pickle.dumps(model))[3]) is causal_conv.nn.Conv2d
    model[3].register_forward_hook(lambda *_: seen.append(True))
    with kernels_run() as kernels:
        close(model(x), original(x))
    assert seen == [True]
    convolutions = [name for name in kernels if name.startswith(("gemm", "strips", "direct"))]
    assert len(convolutions) == (6 if runs_gpu_kernels(device) else 0)


def test_patch_leaves_a_replaced_forward_alone():
    model = front_end("cpu")
    model[1].forward = lambda x: x
    assert patch(model) == ["0", "2", "4"]
