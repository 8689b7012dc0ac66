"""Whatever worked on torch's convolution modules still works after `patch`, and means the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import has_tensor_cores, kernels_run, randn, runs_gpu_kernels
from support.conv_calls import tf32
from support.tools import (
    Wrapped,
    close,
    count_flops,
    needs_torchscript,
    run_in_onnx,
    saved_and_loaded,
)
from support.twins import assert_same_on_our_kernels, image, network, step, twins
from torch import nn
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from causal_conv import conv2d, patch, unpatch

pytestmark = [
    pytest.mark.usefixtures("without_tf32"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("tool", ["script", "trace"])
@needs_torchscript
def test_torchscript(device, rank, tool):
    plain, patched = twins(network(rank), device)
    x = image(device, rank)
    made = torch.jit.script(patched) if tool == "script" else torch.jit.trace(patched, x)
    assert "causal_conv::" not in str(made.inlined_graph)
    x = image(device, rank, 3, 6)
    close(step(saved_and_loaded(made), x), step(plain, x))
    assert_same_on_our_kernels(plain, patched, x)


def test_fx_gives_the_same_graph_and_keeps_hooks(device):
    plain, patched = twins(network(), device)
    seen = []
    patched[2].register_forward_hook(lambda _, __, y: seen.append(type(y)))
    graph = torch.fx.symbolic_trace(patched)
    assert graph.code == torch.fx.symbolic_trace(plain).code
    assert_same_on_our_kernels(plain, graph, image(device))
    assert seen == [torch.Tensor]
    close(torch.fx.symbolic_trace(patched[0])(x := image(device)), plain[0](x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(device, dynamo):
    plain, patched = twins(network().eval(), device)
    x = image(device, batch=3, length=7)
    got, ops = run_in_onnx(patched, image(device), x, dynamo)
    close(got, [plain(x)])
    assert ops.count("Conv") == 3


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_our_op(device, strict):
    plain, patched = twins(network(), device)
    program = torch.export.export(patched, (x := image(device),), strict=strict)
    assert ("causal_conv.conv_forward" in str(program.graph)) == runs_gpu_kernels(device)
    close(program.module()(x), plain(x))


@pytest.mark.parametrize("tracks_x", [False, True])
def test_flops(device, tracks_x):
    plain, patched = twins(network(), device)
    x = image(device).requires_grad_(tracks_x)
    assert count_flops(lambda: patched(x)) == count_flops(lambda: plain(x))
    with torch.no_grad():
        assert count_flops(lambda: patched(x)) == count_flops(lambda: plain(x))


def test_flops_of_backward_alone(device):
    def count(model):
        loss = model(image(device)).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    plain, patched = map(count, twins(network(), device))
    assert plain == patched > 0


def with_compiled_autograd(y, leaves, dy):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        return torch.autograd.grad(y, leaves, dy)


def with_batched_gradients(y, leaves, dy):
    return torch.autograd.grad(y, leaves, torch.stack([dy, -dy]), is_grads_batched=True)


@pytest.mark.parametrize("backward", [with_compiled_autograd, with_batched_gradients])
def test_a_tool_that_starts_after_forward(device, backward):
    shapes = (2, 4, 6, 7), (4, 1, 3, 3), (4,)
    leaves = [randn(*shape, device=device).requires_grad_() for shape in shapes]
    dy = randn(2, 4, 4, 5, device=device)
    close(*(backward(conv(*leaves, groups=4), leaves, dy) for conv in (conv2d, F.conv2d)))


def tiled(self, x, weight, bias):
    return torch.conv2d(F.pad(x, (1,) * 4, "circular"), weight, bias)


@pytest.mark.parametrize("where", ["instance", "class", "function"])
def test_a_replaced_method_is_called(device, where, monkeypatch):
    plain, patched = twins(nn.Conv2d(4, 4, 3, padding=1), device)
    if where == "instance":
        patched._conv_forward = tiled.__get__(patched)
    elif where == "class":
        monkeypatch.setattr(nn.Conv2d, "_conv_forward", tiled)
    else:
        monkeypatch.setattr(F, "conv2d", lambda x, w, b, *_: tiled(None, x, w, b))
    close(patched(x := image(device)), tiled(None, x, plain.weight, plain.bias))


@pytest.mark.parametrize(
    "changes",
    [
        {"padding_mode": "circular"},
        {"padding_mode": "constant"},
        {"padding_mode": "replicate", "padding": (0, 0)},
        {"padding_mode": "reflect", "_reversed_padding_repeated_twice": (2, 0, 0, 1)},
        {"padding": 2, "stride": [2, 1], "dilation": (2,)},
    ],
    ids=str,
)
def test_options_that_are_set_later(device, changes):
    plain, patched = twins(nn.Conv2d(4, 4, 3, padding=1), device)
    for module in (plain, patched):
        vars(module).update(changes)
    close(step(patched, x := image(device)), step(plain, x))


def test_complex_layers(device):
    plain, patched = twins(network(), device)
    x = torch.complex(image(device), image(device))
    with pytest.warns(UserWarning, match="Complex modules"):
        plain, patched = plain.to(torch.complex64), patched.to(torch.complex64)
    close(patched(x), plain(x))
    close(conv2d(x, plain[2].weight), plain[2](x))


def test_dtensors(device):
    backend = "gloo" if device == "cpu" else "nccl"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh(device, (1,))
        plain, patched = twins(nn.Conv2d(4, 4, 1), device)
        x = image(device)
        y = distribute_module(patched, mesh)(distribute_tensor(x, mesh, [Replicate()]))
        close(y.full_tensor(), plain(x))
    finally:
        torch.distributed.destroy_process_group()


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function is torch.conv2d else result


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is torch.conv2d else result


@torch.no_grad()
def test_subclasses_and_modes_see_torchs_function(device):
    plain, patched = twins(nn.Conv2d(4, 4, 1), device)
    x = image(device)
    expected = plain(x)
    close(patched(Wrapped(x)).inner, expected)
    close(patched(x.as_subclass(Doubling)).as_subclass(torch.Tensor), 2 * expected)
    with DoublingMode():
        y = patched(x)
        compiled = [torch.compile(m, backend="eager", fullgraph=True)(x) for m in (patched, plain)]
    close(y, 2 * expected)
    close(*compiled)
    with torch.device(device), kernels_run() as kernels:
        close(patched(x), expected)
    assert bool(kernels) == runs_gpu_kernels(device)
    patched.weight = nn.Parameter(Wrapped(patched.weight.detach()), requires_grad=False)
    close(patched(x).inner, expected)


@torch.no_grad()
def test_other_kinds_of_tensor(device):
    plain, patched = twins(nn.Conv2d(4, 4, 1), device)
    x = image(device)
    for unsupported in (x.to_sparse(), torch.nested.nested_tensor(list(x))):
        with pytest.raises(RuntimeError) as theirs:
            plain(unsupported)
        with pytest.raises(type(theirs.value)) as ours:
            patched(unsupported)
        assert str(ours.value) == str(theirs.value)
    close(patched(torch.complex(x, x).conj().imag), plain(-x))
    plain, patched, x = plain.cpu(), patched.cpu(), x.cpu()
    if torch.backends.mkldnn.is_available():
        filters = twins(nn.Conv2d(4, 4, 5, padding=2), "cpu")  # torch takes no small ones
        close(*(module(x.to_mkldnn()).to_dense() for module in filters))
    for module in (plain, patched):
        module.weight = nn.Parameter((module.weight * 9).long(), requires_grad=False)
        module.bias = None
    close(patched(x.long()), plain(x.long()))
    assert twins(network(), "meta")[1](x.to("meta")).shape == (2, 2, 4, 5)


def test_per_sample_gradients(device):
    def by_func(model):
        def loss(weights, sample):
            return torch.func.functional_call(model, weights, sample).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    def by_expanded_weights(model):
        call_for_per_sample_grads(model)(x).square().sum().backward()
        return {name: parameter.grad_sample for name, parameter in model.named_parameters()}

    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    plain, patched = twins(network(), device)
    x = image(device)
    close(by_func(patched), by_func(plain))
    close(by_expanded_weights(patched), by_expanded_weights(plain))


@pytest.mark.parametrize(
    "layer", [(4, 4, 3, 1, 1, 1, 4), (4, 6, 1), (4, 6, 3)], ids=["depthwise", "1x1", "dense"]
)
def test_a_gradient_has_the_strides_of_its_weight(device, layer):
    plain, patched = twins(nn.Conv2d(*layer).to(memory_format=torch.channels_last), device)
    x = image(device).to(memory_format=torch.channels_last)
    patched(x).square().sum().backward()
    close(patched.weight.grad, step(plain, x)[1])
    if runs_gpu_kernels(device):
        assert patched.weight.grad.stride() == patched.weight.stride()
        assert step(patched, x)[1].stride() == patched.weight.stride()


@pytest.mark.parametrize("patched_first", [False, True])
def test_offloading(device, patched_first):
    accelerate = pytest.importorskip("accelerate")
    plain, x = network().to(device), image(device)
    model = copy.deepcopy(plain).cpu()
    names = patch(model, dense=True) if patched_first else []
    accelerate.cpu_offload(model, torch.device(device))
    assert names + patch(model, dense=True) == ["0", "2", "3"]
    for is_patched in (True, False):
        with kernels_run() as kernels:
            close(model(x), plain(x))
        assert bool(kernels) == (is_patched and runs_gpu_kernels(device))
        unpatch(model)


def test_quantisation_after_unpatch():
    quantization = pytest.importorskip("torch.ao.quantization")

    def quantised(model):
        model = quantization.QuantWrapper(model).eval()
        model.qconfig = quantization.default_qconfig
        prepared = quantization.prepare(model)
        prepared(x)
        return quantization.convert(prepared)(x)

    (plain, patched), x = twins(nn.Conv2d(4, 4, 1), "cpu"), image("cpu")
    unpatch(patched)
    assert torch.equal(quantised(patched), quantised(plain))


@torch.no_grad()
def test_without_cudnn_tf32_follows_the_switch_of_matmul(gpu_kernels, monkeypatch):
    def uses_tf32():
        with kernels_run() as kernels:
            conv2d(x, weight)
        return any("tf32" in name for name in kernels)

    x, weight = randn(1, 16, 4, 4, device=gpu_kernels), randn(16, 16, 1, 1, device=gpu_kernels)
    with tf32(True):
        assert uses_tf32() == has_tensor_cores()
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
        assert not uses_tf32()
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert uses_tf32() == has_tensor_cores()
    finally:
        matmul.fp32_precision = before
