"""Tensors that carry more than their memory: a pending negation, or an autograd history."""

import pytest
import torch
from support import randn, with_gradients
from torch.testing import assert_close

import causal_conv
from causal_conv import reference
from causal_conv._backward import causal_conv1d_backward

pytestmark = pytest.mark.not_emulated

FORWARD = {"weight": (4, 3), "bias": (4,), "initial_states": (2, 4, 2)}
FORWARD |= {"out": (2, 4, 5), "final_states_out": (2, 4, 2)}
STEP = {"conv_state": (2, 4, 2), "weight": (4, 3), "bias": (4,)}
BACKWARD = {"dout": (2, 4, 5), "dfinal_states": (2, 4, 2), "x": (2, 4, 5), "weight": (4, 3)}
BACKWARD |= {"bias": (4,), "initial_states": (2, 4, 2), "dx": (2, 4, 5)}


def backward(**tensors):
    return causal_conv1d_backward(**tensors, seq_idx=None, activation="silu")


# name: (function, the shape of each argument)
CALLS = {
    "fn": (causal_conv.causal_conv1d_fn, {"x": (2, 4, 5), "residual": (2, 4, 5), **FORWARD}),
    "gated_fn": (causal_conv.gated_conv1d_fn, {"bcx": (2, 12, 5), **FORWARD}),
    "decode": (causal_conv.causal_conv1d_update, {"x": (2, 4), **STEP}),
    "update": (causal_conv.causal_conv1d_update, {"x": (2, 4), "residual": (2, 4), **STEP}),
    "update_into": (causal_conv.causal_conv1d_update, {"x": (2, 4), "out": (2, 4), **STEP}),
    "gated_decode": (causal_conv.gated_conv1d_update, {"bcx": (2, 12), **STEP}),
    "gated_into": (causal_conv.gated_conv1d_update, {"bcx": (2, 12), "out": (2, 4), **STEP}),
    "reference_fn": (reference.causal_conv1d_fn, {"x": (2, 4, 5), **FORWARD}),
    "reference_update": (reference.causal_conv1d_update, {"x": (2, 4), "out": (2, 4), **STEP}),
    "backward": (backward, BACKWARD),
}
WRITTEN = {"out", "final_states_out", "conv_state", "dx"}
EACH_ARGUMENT = [(call, name) for call, (_, shapes) in CALLS.items() for name in shapes]


def negative_view(values):
    view = torch.complex(values, -values).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("call", "name"), EACH_ARGUMENT)
def test_a_negative_view_is_right_or_refused_by_name(device, call, name, mode):
    function, shapes = CALLS[call]
    plain = {key: randn(*shape, device=device) for key, shape in shapes.items()}
    given = {key: (negative_view if key == name else torch.clone)(t) for key, t in plain.items()}
    with mode():
        if name in WRITTEN and not call.startswith("reference"):
            with pytest.raises(RuntimeError, match=f"{name} must not be a negative view"):
                function(**given)
        else:
            assert_close(function(**given), function(**plain))
    assert_close(given, plain)


@pytest.mark.parametrize(("call", "name"), [pair for pair in EACH_ARGUMENT if pair[1] in WRITTEN])
def test_a_conjugate_view_is_refused_by_name(device, call, name):
    function, shapes = CALLS[call]
    given = {key: randn(*shape, device=device) for key, shape in shapes.items()}
    given[name] = given[name].cfloat().conj()
    with pytest.raises(RuntimeError, match=f"{name} must .* got .*complex64"):
        function(**given)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (causal_conv.causal_conv1d_fn, [(2, 4, 5), (4, 3), (4,)]),
        (causal_conv.gated_conv1d_fn, [(2, 12, 5), (4, 3), (4,)]),
        (causal_conv.lightconv1d, [(2, 4, 5), (2, 3), (4,)]),
        (causal_conv.dynamicconv1d, [(2, 4, 5), (2, 2, 3, 5), (4,)]),
        (lambda *t: causal_conv.conv1d(*t, padding=1, groups=4), [(2, 4, 5), (4, 1, 3), (4,)]),
    ],
)
def test_training_on_negative_views(device, function, shapes):
    plain, dy = [randn(*shape, device=device) for shape in shapes], randn(2, 4, 5, device=device)
    got = with_gradients(function, [negative_view(t) for t in plain], negative_view(dy))
    assert_close(got, with_gradients(function, plain, dy))


def test_training_writes_final_states_to_a_negative_view(device):
    x, final = randn(2, 4, 5, device=device), negative_view(randn(2, 4, 2, device=device))
    weight = randn(4, 3, device=device).requires_grad_()
    causal_conv.causal_conv1d_fn(x, weight, final_states_out=final)
    assert_close(final, x[..., 3:])


def gradient_of(tensor, source):
    return torch.autograd.grad(tensor.sum(), source, materialize_grads=True)[0]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("call", "name"), [pair for pair in EACH_ARGUMENT if pair[1] in WRITTEN])
def test_no_gradient_reaches_what_was_overwritten(device, call, name, mode):
    function, shapes = CALLS[call]
    plain = {key: randn(*shape, device=device) for key, shape in shapes.items()}
    given = {key: tensor.clone() for key, tensor in plain.items()}
    source = torch.stack([plain[name]] * 2).requires_grad_()
    layers = source.clone()
    given[name] = layers.unbind()[1] if mode is torch.no_grad else layers[1]
    is_refused = call.endswith("fn") and (call, name) != ("reference_fn", "final_states_out")
    if mode is torch.enable_grad and is_refused:
        with pytest.raises(RuntimeError, match="out must"):
            function(**given)
        return
    with mode():
        function(**given), function(**plain)
    assert_close(layers[1], plain[name])
    expected = torch.stack([torch.ones_like(plain[name]), torch.zeros_like(plain[name])])
    if mode is torch.enable_grad and name == "conv_state":
        expected[1, ..., 1:] = 1  # that column has only moved
    assert torch.equal(gradient_of(layers, source), expected)


def test_the_history_of_a_constant_does_not_grow(device):
    pool = randn(2, 2, 4, 2, device=device).requires_grad_().clone()
    x, weight, nodes = randn(2, 4, device=device), randn(4, 3, device=device), []
    for _ in range(2):
        with torch.no_grad():
            for state in pool:
                causal_conv.causal_conv1d_update(x, state, weight)
        nodes.append(pool.grad_fn)
    assert nodes[0] is nodes[1]


@pytest.mark.parametrize("route", ["eager", "reference", "compiled", "step compiled", "module"])
def test_prefill_then_update_then_prefill(device, route):
    functions = reference if route == "reference" else causal_conv
    conv = causal_conv.nn.CausalConv1d(4, 3, bias=False, device=device)
    first, token, last = (randn(2, 4, n, device=device).requires_grad_() for n in (5, 2, 5))

    def step(token, state):
        return functions.causal_conv1d_update(token, state, conv.weight)

    def run(first, token, last):
        _, state = functions.causal_conv1d_fn(first, conv.weight, return_final_states=True)
        step(token, state)
        return functions.causal_conv1d_fn(last, conv.weight, initial_states=state)

    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    step = {"module": conv.step, "step compiled": torch.compile(step, **options)}.get(route, step)
    y = (torch.compile(run, **options) if route == "compiled" else run)(first, token, last)
    expected = reference.causal_conv1d_fn(last, conv.weight, initial_states=token)
    assert_close(y, expected)
    got = torch.autograd.grad(y.sum(), (first, token, last), materialize_grads=True)
    wanted = torch.autograd.grad(expected.sum(), (token, last))
    assert_close(got, (torch.zeros_like(first), *wanted))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_state_that_is_a_parameter_stays_one(device, compiled):
    pool = torch.nn.Parameter(randn(2, 2, 4, 2, device=device))
    x, weight = randn(2, 4, 2, device=device), randn(4, 3, device=device)

    def step():
        return causal_conv.causal_conv1d_update(x, pool[1], weight)

    with torch.set_grad_enabled(not compiled):
        (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)()
    assert pool.is_leaf
    assert torch.equal(pool[1], x)
