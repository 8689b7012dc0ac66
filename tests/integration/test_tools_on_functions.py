"""Our own modules and 1-D functions under tracers, exporters, counters and tensor subclasses."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support import kernels_run, randn
from support.models import assert_agree, first_mixer, pair
from support.tools import (
    Wrapped,
    close,
    count_flops,
    needs_torchscript,
    run_in_onnx,
    saved_and_loaded,
)
from torch.nn.utils import prune

import causal_conv
from causal_conv import nn

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


class Calls(torch.nn.Module):
    """Calls `function(x, weight, bias)` with parameters for 6 channels."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(s)) for s in ((6, 3), (6,)))

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


def with_states(x, weight, bias):
    past = x.narrow(2, 0, 3) * 2
    return causal_conv.causal_conv1d_fn(x, weight, bias, None, past, True, residual=x)


def packed(x, weight, bias):
    ids = (x[:, 0] > 0).long().cumsum(1) - 1
    return causal_conv.causal_conv1d_fn(x, weight, bias, ids, return_final_states=True)


def split(x, weight, bias):
    return causal_conv.split_conv1d_fn(x, weight, bias, sizes=(4, 2), l2norm=(2, None))


def update(x, weight, bias):
    state = x.narrow(2, 0, 3) * 2
    return causal_conv.causal_conv1d_update(x[:, :, 3], state, weight, bias, "silu"), state


def update_of_slots(x, weight, bias):
    state, slots = x.narrow(2, 0, 3) * 2, (x[:, 0, 0] * 0).long().add(1).cumsum(0).flip(0) - 1
    y = causal_conv.causal_conv1d_update(x, state, weight, bias, conv_state_indices=slots)
    return y, state


def split_update(x, weight, bias):
    state = x.narrow(2, 0, 3) * 2
    first, second = causal_conv.split_conv1d_update(x, state, weight, bias, sizes=(4, 2))
    return first, second, state


def tree(x, weight, bias):
    parents = ((x[:, 0] * 0).long().add(1).cumsum(1) - 3).clamp(min=-1)
    return causal_conv.tree_conv1d(x, x.narrow(2, 0, 2) * 2, weight, bias, parents=parents)


class Tokens(torch.nn.Sequential):
    def forward(self, x):
        return self[0](x.permute(2, 0, 1))


MODELS = {
    "causal": lambda: nn.CausalConv1d(6, 3, activation="silu", dilation=2),
    "states": lambda: Calls(with_states),
    "packed": lambda: Calls(packed),
    "gated": lambda: Calls(lambda x, w, b: causal_conv.gated_conv1d_fn(x, w[:2], b[:2])),
    "split": lambda: Calls(split),
    "update": lambda: Calls(update),
    "update_of_slots": lambda: Calls(update_of_slots),
    "split_update": lambda: Calls(split_update),
    "tree": lambda: Calls(tree),
    "conv1d": lambda: Calls(lambda x, w, b: causal_conv.conv1d(x, w[:, None], b, 2, 1, 1, 6)),
    "light": lambda: Tokens(nn.LightweightConv(6, 3, 1, 2, 0.0, True, True)),
    "dynamic": lambda: Tokens(nn.DynamicConv(6, 3, 1, 2, 0.0, True, True, True, True)),
}
every_model = pytest.mark.parametrize("name", MODELS)
every_exporter = pytest.mark.parametrize("dynamo", [False, True])


@needs_torchscript
@every_model
def test_a_trace_holds_only_torch_ops_and_takes_other_sizes(device, name):
    model = MODELS[name]().to(device)
    traced = saved_and_loaded(torch.jit.trace(model, randn(2, 6, 7, device=device)))
    x = randn(3, 6, 9, device=device)
    with kernels_run() as kernels:
        got = traced(x)
    assert not kernels
    close(got, model(x))


@needs_torchscript
def test_a_trace_has_the_gradients(device):
    model, x = MODELS["causal"]().to(device), randn(2, 6, 7, device=device).requires_grad_()
    traced = saved_and_loaded(torch.jit.trace(model, x))
    close(*(torch.autograd.grad(m(x).sum(), (x, m.weight, m.bias)) for m in (traced, model)))


@every_model
def test_an_fx_graph_keeps_our_kernels(device, name):
    model, x = MODELS[name]().to(device), randn(2, 6, 7, device=device)
    graph = torch.fx.symbolic_trace(model)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    with kernels_run() as kernels:
        got = graph(x)
    assert kernels or name == "conv1d"
    close(got, model(x))


def dense_layers(x, weight, bias):
    filters, snake = weight[:, None], causal_conv.Prologue(activation="snake", alpha=bias)
    y, state = causal_conv.dense_conv1d_fn(
        x, filters, bias, groups=6, prologue=snake, return_final_states=True
    )
    # Only the state of these two is used.
    causal_conv.dense_conv1d_update(y, state, filters, groups=6)
    causal_conv.transposed_conv1d_update(x[..., :1], state, filters, stride=1, groups=6)
    clip = causal_conv.causal_conv3d_fn(y[..., None, None], filters[..., None, None], groups=6)
    return state, causal_conv.transposed_conv1d_fn(clip.flatten(2), filters, stride=2)


@torch.no_grad()
def test_an_fx_graph_of_dense_layers(device):
    layers = nn.DenseConv1d(6, 6, 3), nn.TransposedConv1d(6, 6, 4, 2), Calls(dense_layers)
    model, x = torch.nn.Sequential(*layers).to(device), randn(2, 6, 7, device=device)
    graph = torch.fx.symbolic_trace(model)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    assert sum("conv" in node.name for node in graph.graph.nodes) == 7
    close(graph(x), model(x))


def test_an_fx_graph_takes_keywords_and_is_pickled(device):
    model, x = MODELS["causal"]().to(device), randn(2, 6, 7, device=device)
    close(torch.fx.symbolic_trace(model)(x, residual=x), model(x) + x)
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(model))
    close(pickle.loads(pickle.dumps(graph))(x), model(x))


@pytest.mark.not_emulated
@every_exporter
@every_model
def test_onnx(device, name, dynamo):
    model, x = MODELS[name]().to(device).eval(), randn(3, 6, 9, device=device)
    got, ops = run_in_onnx(model, randn(2, 6, 7, device=device), x, dynamo)
    expected = model(x)
    close(got, list(expected) if isinstance(expected, tuple) else [expected])
    assert name not in ("causal", "states", "gated", "split") or ops.count("Conv") == 1


@pytest.mark.not_emulated
def test_onnx_of_a_program_that_holds_our_ops(device):
    model, x = MODELS["causal"]().to(device).eval(), randn(2, 6, 7, device=device)
    program = torch.export.export(model, (x,))
    assert "causal_conv.causal_forward" in str(program.graph)
    close(run_in_onnx(program, x, x, True, is_dynamic=False)[0], [model(x)])


class Mixes(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, hidden):
        return self.model(hidden)


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("family", "tool"),
    [
        pytest.param("lfm2", "trace", marks=needs_torchscript),
        pytest.param("qwen3_5", "trace", marks=needs_torchscript),
        ("lfm2", "old_onnx"),
        ("lfm2", "onnx"),
    ],
)
def test_a_patched_mixer_is_traced_and_exported(device, family, tool):
    plain, patched = (Mixes(first_mixer(m)).eval() for m in pair(family, device))
    x = randn(2, 5, 32, device=device)
    if tool == "trace":
        got = saved_and_loaded(torch.jit.trace(patched, x))(x)
    else:
        (got,), _ = run_in_onnx(patched, x, x, tool == "onnx", is_dynamic=False)
    close(got, plain(x))


def _hooked(layer, conv):
    for module in (layer, *layer.children()):
        module.register_forward_hook(lambda _, __, y: y * 2)


def _with_wrapped_filter(layer, conv):
    conv.weight = torch.nn.Parameter(Wrapped(conv.weight.detach()), requires_grad=False)


def _parametrised(layer, conv):
    torch.nn.utils.parametrizations.weight_norm(conv)
    conv.parametrizations.weight.original0.mul_(2)


def _offloaded(layer, conv):
    pytest.importorskip("accelerate").cpu_offload(layer, conv.weight.device)


def _pruned(layer, conv):
    prune.l1_unstructured(conv, "weight", 0.5)


@pytest.mark.not_emulated
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
@pytest.mark.parametrize(
    "change", [_hooked, _with_wrapped_filter, _parametrised, _offloaded, _pruned]
)
@torch.no_grad()
def test_a_patched_mixer_follows_a_change_as_the_original_does(device, family, change):
    layers, x = [first_mixer(m) for m in pair(family, device)], randn(2, 5, 32, device=device)
    for layer in layers:
        change(layer, next(c for c in layer.children() if isinstance(c, torch.nn.Conv1d)))
    assert repr(layers[1]).startswith("causal_conv.Fused")
    close(*(Wrapped.unwrap(layer(x)) for layer in layers))


@pytest.mark.not_emulated
def test_per_sample_gradients_of_a_patched_mixer(device):
    def gradients(layer):
        def loss(weights, sample):
            return torch.func.functional_call(layer, weights, sample[None]).square().mean()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), x)

    x = randn(2, 5, 32, device=device)
    assert_agree(*(gradients(first_mixer(m)) for m in pair("lfm2", device)), tolerance=5e-3)


@pytest.mark.parametrize("name", ["causal", "states", "gated", "split", "conv1d", "light"])
def test_a_subclass_that_implements_only_torch_ops(device, name):
    model, x = MODELS[name]().to(device), randn(2, 6, 7, device=device)
    with torch.no_grad():
        close(Wrapped.unwrap(model(Wrapped(x))), model(x))
        weights = {key: Wrapped(value) for key, value in model.state_dict().items()}
        close(Wrapped.unwrap(torch.func.functional_call(model, weights, x)), model(x))


@pytest.mark.parametrize("tracked", [(True, True), (False, True), (True, False)])
def test_flops_are_those_of_torch(device, tracked):
    x, weight = randn(2, 8, 10, device=device), randn(8, 3, device=device)
    x, weight = x.requires_grad_(tracked[0]), weight.requires_grad_(tracked[1])
    expected = count_flops(lambda: F.conv1d(F.pad(x, (2, 0)), weight[:, None], groups=8))
    assert expected[0] == 960
    assert count_flops(lambda: causal_conv.causal_conv1d_fn(x, weight)) == expected
    assert count_flops(lambda: causal_conv.gated_conv1d_fn(x.repeat(1, 3, 1), weight)) == expected
    assert count_flops(lambda: causal_conv.split_conv1d_fn(x, weight, sizes=[8])[0]) == expected
    assert count_flops(lambda: causal_conv.lightconv1d(x, weight[:2])) == expected
    filters = weight[None, :2, :, None].expand(2, 2, 3, 10)
    assert count_flops(lambda: causal_conv.dynamicconv1d(x, filters)) == (960, 960 * sum(tracked))


def test_flops_without_a_gradient(device):
    x, weight = randn(2, 8, 10, device=device), randn(8, 3, device=device)
    state, out = x[:, :, :2].clone(), torch.empty_like(x)
    parents = torch.full((2, 10), -1, device=device)
    for call in (
        lambda: causal_conv.causal_conv1d_fn(x, weight, out=out),
        lambda: causal_conv.causal_conv1d_update(x, state, weight),
        lambda: causal_conv.causal_conv1d_update(x, state, weight, out=out),
        lambda: causal_conv.split_conv1d_update(x, state, weight, sizes=[8])[0],
        lambda: causal_conv.tree_conv1d(x, state, weight, parents=parents),
        lambda: causal_conv.engines.vllm.causal_conv1d_update(x, state, weight),
    ):
        assert count_flops(call) == (960, 0)
