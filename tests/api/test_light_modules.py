"""nn.LightweightConv and nn.DynamicConv."""

import copy
import gc
import pickle

import pytest
import torch
from support import kernels_run
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from causal_conv.nn import DynamicConv, LightweightConv

C, H = 16, 2
KINDS = {
    "light": (LightweightConv, {"bias": True}),
    "dynamic": (DynamicConv, {"bias": True, "conv_bias": True}),
    "renormalized": (DynamicConv, {"renorm_padding": True}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, device, width, **options):
    layer_type, defaults = KINDS[kind]
    layer = layer_type(C, width, **{"num_heads": H, "weight_softmax": True} | defaults | options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return layer.to(device)


def token_by_token(layer, x, query=None):
    """The layer's definition, in fp64."""
    x = x.double()
    (length, batch, _), width = x.shape, layer.kernel_size
    if isinstance(layer, DynamicConv):
        linear = layer.weight_linear
        filters = (x if query is None else query.double()) @ linear.weight.double().T
        filters = filters if linear.bias is None else filters + linear.bias
        filters, bias = filters.view(length, batch, H, width), layer.conv_bias
    else:
        filters, bias = layer.weight[:, 0].double().expand(length, batch, H, width), layer.bias
    outputs = []
    for t in range(length):
        taps = [k for k in range(width) if 0 <= t + k - layer.padding_l < length]
        weights = filters[t][..., taps]
        if layer.weight_softmax:
            renormalized = getattr(layer, "renorm_padding", False)
            weights = weights.softmax(-1) if renormalized else filters[t].softmax(-1)[..., taps]
        inputs = x[[t + k - layer.padding_l for k in taps]].permute(1, 2, 0)
        outputs.append((weights.repeat_interleave(C // H, 1) * inputs).sum(-1))
    return (torch.stack(outputs) + (0 if bias is None else bias)).float()


@each_kind
@pytest.mark.not_emulated
@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize(("width", "padding_l"), [(1, None), (3, 1), (9, 8), (17, 8), (31, None)])
def test_values_and_gradients(device, width, padding_l, softmax, kind):
    layer = build(kind, device, width, padding_l=padding_l, weight_softmax=softmax)
    x = torch.randn(20, 3, C, device=device, requires_grad=True)
    y, expected = layer(x), token_by_token(layer, x)
    assert y.is_contiguous()
    assert_close(y, expected, atol=1e-4, rtol=1e-4)
    dy = torch.randn_like(y)
    gradients = (torch.autograd.grad(out, (x, *layer.parameters()), dy) for out in (y, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_query(device):
    layer = build("dynamic", device, 7, query_size=5)
    x, query = torch.randn(9, 2, C, device=device), torch.randn(9, 2, 5, device=device)
    assert_close(layer(x, query=query), token_by_token(layer, x, query))
    with pytest.raises(RuntimeError, match=r"query must have shape \(9, 2, 5\)"):
        layer(x)


@each_kind
@pytest.mark.parametrize("width", [1, 3, 9, 17])
@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param([10, 10, 10], id="tens", marks=pytest.mark.not_emulated),
        pytest.param([1] * 20, id="single", marks=pytest.mark.not_emulated),
        pytest.param([2, 0, 1, 25, 1], id="uneven"),
    ],
)
def test_decoding_equals_the_full_pass(device, chunks, width, kind):
    layer, state = build(kind, device, width), {}
    x = torch.randn(sum(chunks), 2, C, device=device, requires_grad=True)
    decoded, whole = torch.cat([layer(chunk, state) for chunk in x.split(chunks)]), layer(x)
    assert_close(decoded, whole)
    dy = torch.randn_like(whole)
    assert_close(*(torch.autograd.grad(y, x, dy) for y in (decoded, whole)), atol=1e-4, rtol=1e-4)


@each_kind
@torch.no_grad()
def test_beam_reordering(device, kind):
    layer, state = build(kind, device, 7), {}
    x, order = torch.randn(9, 3, C, device=device), torch.tensor([2, 2, 0, 1], device=device)
    layer.reorder_incremental_state(state, order)  # nothing to reorder yet
    layer(x[:5], state)
    layer.reorder_incremental_state(state, order)
    assert_close(layer(x[5:, order], state), layer(x[:, order])[5:])


@each_kind
@torch.no_grad()
def test_a_reloaded_layer_continues_its_state(device, kind):
    layer, state, x = build(kind, device, 5), {}, torch.randn(6, 2, C, device=device)
    expected, _ = layer(x)[3:], layer(x[:3], state)
    stored, rebuilt = pickle.dumps((layer, state)), build(kind, device, 5)
    del layer
    gc.collect()
    layer, state = pickle.loads(stored)
    assert_close(layer(x[3:], state), expected)
    del layer
    gc.collect()
    with pytest.raises(RuntimeError, match="needs a new incremental_state"):
        rebuilt(x, state)


@each_kind
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@torch.no_grad()
def test_a_copy_carries_on(device, kind, duplicate, tokens):
    layer, state, x = build(kind, device, 5), {}, torch.randn(6, 2, C, device=device)
    layer(x[:tokens], state)
    together, apart = duplicate((layer, state)), (duplicate(duplicate(layer)), duplicate(state))
    for each_layer, its_state in (together, apart, (layer, state)):
        steps = [each_layer(token, its_state) for token in x[tokens:].split(1)]
        assert_close(torch.cat(steps), layer(x)[tokens:])


@each_kind
@torch.no_grad()
def test_a_rebuilt_layer_refuses_a_state_under_way(device, kind):
    layer, rebuilt, state = build(kind, device, 5), build(kind, device, 5), {}
    x = torch.randn(4, 2, C, device=device)
    layer(x[:3], state)
    rebuilt(x[3:], dict(state))  # another layer may follow at a lower rate
    rebuilt.load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match="needs a new incremental_state"):
        rebuilt(x[3:], state)


def captured(step, device):
    """A CUDA graph of `step`. On the CPU, its ops with the same tensors and numbers each time."""
    if device == "cpu":
        calls = []

        class Record(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                calls.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
                return calls[-1][-1]

        def replay():
            for op, args, kwargs, result in calls:
                result.copy_(op(*args, **kwargs))

        with Record():
            return step(), replay
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step()
    graph.replay()
    return y, graph.replay


@each_kind
@pytest.mark.not_emulated
@torch.no_grad()
def test_a_replayed_step_advances_its_state(device, kind):
    layer, state, x = build(kind, device, 5), {}, torch.randn(8, 2, C, device=device)
    layer(x[:1], state)
    token, swap = x[1:2].clone(), torch.tensor([1, 0], device=device)
    y, replay = captured(lambda: layer(token, state), device)
    layer.reorder_incremental_state(state, swap)
    for t, expected in enumerate(layer(x[:, swap])[2:], 2):
        token.copy_(x[t, swap])
        replay()
        assert_close(y[0], expected)


@each_kind
@pytest.mark.parametrize("tokens", [2, 4])
def test_a_buffer_of_the_inputs_alone_as_releases_stored_it(device, kind, tokens):
    layer, state, x = build(kind, device, 5), {}, torch.randn(7, 2, C, device=device)
    layer(x, state)
    state = dict.fromkeys(state, x[:tokens].clone())
    steps = [layer(token, state) for token in x[tokens:].split(1)]
    assert_close(torch.cat(steps), layer(x)[tokens:])


@each_kind
@pytest.mark.not_emulated
def test_decoding_that_was_exported_without_gradients_has_them(device, kind):
    layer, x = build(kind, device, 4), torch.randn(6, 2, C, device=device)

    class Decode(torch.nn.Sequential):
        def forward(self, x):
            state = {}
            return torch.cat([self[0](x[:3], state), self[0](x[3:], state)])

    with torch.no_grad():
        program = torch.export.export(Decode(layer), (x,)).module()
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (program, layer)))


@each_kind
def test_a_state_outlives_inference_mode(device, kind):
    layer, state, x = build(kind, device, 5), {}, torch.randn(4, 2, C, device=device)
    with torch.inference_mode():
        layer(x[:3], state)
    assert_close(layer(x[3:], state), layer(x)[3:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@torch.no_grad()
def test_a_buffer_belongs_to_one_layer_and_not_to_the_caller(device, duplicate):
    first, state = build("light", device, 5), {}
    second, x = duplicate(first), torch.randn(6, 2, C, device=device)
    reused, outputs = torch.empty_like(x[:1]), []
    for token in x:
        outputs.append(second(first(reused.copy_(token), state), state))
    assert_close(torch.cat(outputs), second(first(x)))


@pytest.mark.parametrize("kind", ["light", "dynamic"])
def test_dropout_follows_the_softmax_in_training_only(device, kind):
    layer = build(kind, device, 4, weight_dropout=0.5, num_heads=C)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)  # so each tap is 1/4, and 1/2 if dropout keeps it
    x = torch.ones(8, 2, C, device=device)
    assert {0.5, 1, 1.5} <= set(layer(x)[3:].unique().tolist()) <= {0, 0.5, 1, 1.5, 2}
    assert layer.eval()(x)[3:].eq(1).all()


def test_state_dicts_are_fairseqs():
    def shapes(layer):
        return {name: tuple(value.shape) for name, value in layer.state_dict().items()}

    assert shapes(build("light", "cpu", 7)) == {"weight": (H, 1, 7), "bias": (C,)}
    assert shapes(DynamicConv(C, 7, num_heads=H)) == {"weight_linear.weight": (H * 7, C)}
    assert shapes(build("dynamic", "cpu", 7, query_size=5)) == {
        "weight_linear.weight": (H * 7, 5),
        "weight_linear.bias": (H * 7,),
        "conv_bias": (C,),
    }
    model = torch.nn.Sequential(LightweightConv(C, 7, num_heads=H))
    for weight in (torch.randn(H, 7), torch.randn(H, 1, 7)):
        model.load_state_dict({"0.weight": weight})
        assert torch.equal(model[0].weight, weight.view(H, 1, 7))


@pytest.mark.parametrize("kind", ["light", "dynamic"])
@pytest.mark.not_emulated
def test_nothing_is_copied(device, kind):
    layer, seen = build(kind, device, 15), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    x = torch.randn(12, 3, C, device=device, requires_grad=True)
    dy = torch.randn_like(x)
    with Watch(), kernels_run() as kernels:
        torch.autograd.grad(layer(x), x, dy)
    assert {"heads_forward", "heads_backward"} <= set(seen)
    assert not {"clone", "copy_", "_to_copy", "copy_gradient"} & {*seen, *kernels}

    with torch.no_grad():
        layer(x[:5], state := {})
        seen.clear()
        with Watch():
            layer(x[5:6], state)
    assert "heads_forward_into" in seen
    assert not {"cat", "clone", "copy_", "constant_pad_nd"} & set(seen)


@each_kind
@pytest.mark.not_emulated
def test_compiled_training_and_decoding(device, kind):
    torch.compiler.reset()
    layer, x = build(kind, device, 4), torch.randn(7, 2, C, device=device)
    compiled, state = torch.compile(layer, fullgraph=True, backend="aot_eager"), {}
    assert_close(compiled(x), layer(x))
    with torch.no_grad():
        assert_close(torch.cat([compiled(part, state) for part in x.split([5, 1, 1])]), layer(x))


@each_kind
def test_bad_input(kind):
    for options, message in [
        ({"num_heads": 3}, "num_heads must divide input_size = 16"),
        ({"padding_l": 5}, "padding_l must be from 0 to kernel_size - 1 = 4"),
        ({"weight_dropout": 2}, "weight_dropout must be from 0 to 1"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            build(kind, "cpu", 5, **options)
    mistyped = {"padding_l": True, "num_heads": 2.0, "weight_dropout": True, "bias": "no"}
    for name, value in (mistyped | {"weight_softmax": 0.1}).items():
        with pytest.raises(TypeError, match=f"{name} must be .* got {value!r}"):
            build(kind, "cpu", 5, **{name: value})
    layer, state, x = build(kind, "cpu", 5), {}, torch.randn(3, 2, C)
    with pytest.raises(RuntimeError, match=r"x must have shape \(T, B, 16\)"):
        layer(x.mT)
    with pytest.raises(RuntimeError, match="to decode incrementally"):
        build(kind, "cpu", 5, padding_l=2)(x, state)
    assert not state
    layer(x, state)
    with pytest.raises(RuntimeError, match="the batch of incremental_state, 2"):
        layer(x[:, :1], state)
