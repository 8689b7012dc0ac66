"""Each way of differentiating gives what it gives for plain PyTorch, or raises."""

import pytest
import torch
import torch.nn.functional as F
from support import kernels_run, randn
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import causal_conv
from causal_conv import causal_conv1d_fn, causal_conv1d_update, gated_conv1d_fn

pytestmark = pytest.mark.not_emulated


def depthwise(u, weight, bias):
    return F.conv1d(u, weight[:, None], bias, groups=len(weight))


def causal(x, weight, bias, past):
    y, final = causal_conv1d_fn(x, weight, bias, None, past, True, None, "silu", residual=x.sin())
    return torch.cat([y, final], dim=2)


def plain_causal(x, weight, bias, past):
    u = torch.cat([past, x], dim=2)
    return torch.cat([F.silu(depthwise(u, weight, bias)) + x.sin(), u[..., -2:]], dim=2)


def gated(bcx, weight, bias, past):
    return gated_conv1d_fn(bcx, weight, bias, initial_states=past)


def plain_gated(bcx, weight, bias, past):
    in_gate, out_gate, x = bcx.chunk(3, dim=1)
    return out_gate * depthwise(torch.cat([past, in_gate * x], dim=2), weight, bias)


def light(x, weight):
    return causal_conv.lightconv1d(x, weight)


def plain_light(x, weight):
    return depthwise(F.pad(x, (2, 0)), weight.repeat_interleave(2, dim=0), None)


def dynamic(x, weight):
    return causal_conv.dynamicconv1d(x, weight)


def plain_dynamic(x, weight):
    return (F.pad(x, (2, 0)).unfold(2, 3, 1).mT * weight).sum(2)


# name: (ours, its twin in plain PyTorch, the shapes of the inputs)
FUNCTIONS = {
    "causal": (causal, plain_causal, [(2, 2, 4), (2, 3), (2,), (2, 2, 2)]),
    "gated": (gated, plain_gated, [(2, 6, 4), (2, 3), (2,), (2, 2, 2)]),
    "light": (light, plain_light, [(2, 4, 4), (2, 3)]),
    "dynamic": (dynamic, plain_dynamic, [(2, 2, 4), (2, 1, 3, 4)]),
}


def make_inputs(name, device):
    return tuple(randn(*shape, dtype=torch.float64, device=device) for shape in FUNCTIONS[name][2])


def tracked(inputs):
    return [tensor.clone().requires_grad_() for tensor in inputs]


def loss_of(f):
    return lambda *inputs: f(*inputs).sin().sum()


def gradients(f, inputs, **options):
    return torch.autograd.grad(loss_of(f)(*inputs), inputs, **options)


def backward(f, inputs):
    return gradients(f, tracked(inputs))


def third_order(f, inputs):
    inputs = tracked(inputs)
    found = gradients(f, inputs, create_graph=True)
    for _ in range(2):
        found = torch.autograd.grad(sum(g.sin().sum() for g in found), inputs, create_graph=True)
    return found


def checkpointed(f, inputs):
    return backward(lambda *values: checkpoint(f, *values, use_reentrant=False), inputs)


def checkpointed_reentrant(f, inputs):
    inputs = tracked(inputs)
    checkpoint(loss_of(f), *inputs, use_reentrant=True).backward()
    return [tensor.grad for tensor in inputs]


def second_order_offloaded(f, inputs):
    with torch.autograd.graph.save_on_cpu():
        return functional.hvp(loss_of(f), inputs, inputs)


def batched_gradients(f, inputs):
    return functional.jacobian(f, inputs, vectorize=True)


def batched_hessian(f, inputs):
    return functional.hessian(loss_of(f), inputs, vectorize=True)


def dual_numbers(f, inputs):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*(forward_ad.make_dual(t, t.cos()) for t in inputs))))


def dual_numbers_in_backward(f, inputs):
    inputs = tracked(inputs)
    y = f(*inputs)
    with forward_ad.dual_level():
        dy = forward_ad.make_dual(y.detach().cos(), y.detach().sin())
        return [forward_ad.unpack_dual(g).tangent for g in torch.autograd.grad(y, inputs, dy)]


def func_jvp(f, inputs):
    return torch.func.jvp(f, inputs, inputs)


def func_hessian(f, inputs):
    return torch.func.hessian(loss_of(f), argnums=(0, 1))(*inputs)


def func_per_sample_gradients(f, inputs):
    x, *others = inputs
    gradient = torch.func.grad(lambda x, weight: loss_of(f)(x, weight, *others[1:]), argnums=1)
    return torch.func.vmap(gradient, (0, None))(torch.stack([x, x.cos()]), others[0])


def func_vmap_of_backward(f, inputs):
    inputs = tracked(inputs)
    y = f(*inputs)
    return torch.func.vmap(lambda dy: torch.autograd.grad(y, inputs, dy))(
        torch.stack([y.detach(), y.detach().cos()])
    )


def result_changed_in_place(f, inputs):
    return backward(lambda *values: f(*values).add_(1), inputs)


WAYS = [
    backward,
    third_order,
    checkpointed,
    checkpointed_reentrant,
    second_order_offloaded,
    batched_gradients,
    batched_hessian,
    dual_numbers,
    func_jvp,
    func_hessian,
    func_per_sample_gradients,
    func_vmap_of_backward,
    result_changed_in_place,
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_eager(device, name, way):
    (ours, plain, _), inputs = FUNCTIONS[name], make_inputs(name, device)
    assert_close(way(ours, inputs), way(plain, inputs))


def test_a_tangent_that_arrives_only_in_backward(device):
    inputs = make_inputs("gated", device)  # without SiLU, for which torch raises
    assert_close(
        dual_numbers_in_backward(gated, inputs), dual_numbers_in_backward(plain_gated, inputs)
    )


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize(("name", "strict"), [("causal", True), *((n, False) for n in FUNCTIONS)])
def test_exported(device, name, strict):
    (ours, plain, _), inputs = FUNCTIONS[name], make_inputs(name, device)
    with torch.no_grad():
        exported = torch.export.export(Wrapper(ours), inputs, strict=strict).module()
    with kernels_run() as kernels:
        backward(exported, inputs)
    assert len(kernels) >= 2
    for way in (backward, third_order, dual_numbers, func_jvp, func_hessian):
        assert_close(way(exported, inputs), way(plain, inputs), msg=way.__name__)


@pytest.mark.parametrize("way", [func_jvp, func_per_sample_gradients])
def test_transforms_inside_compile(way):
    inputs = make_inputs("causal", "cpu")
    compiled = torch.compile(way, fullgraph=True, backend="aot_eager")
    assert_close(compiled(causal, inputs), way(plain_causal, inputs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_traced_backward_refuses_to_be_differentiated(name):
    inputs = make_inputs(name, "cpu")
    traced = make_fx(lambda *values: gradients(FUNCTIONS[name][0], values))(*tracked(inputs))
    assert_close(traced(*inputs), backward(FUNCTIONS[name][1], inputs))
    for way in (backward, func_jvp):
        with pytest.raises(RuntimeError, match=r"backward\.default has no derivative"):
            way(lambda *values: traced(*values)[1], inputs)


def test_second_derivatives_where_one_tensor_is_two_arguments():
    x = torch.randn(3, 3, 3, dtype=torch.float64)
    ours = third_order(lambda x: causal_conv1d_fn(x, x[0], None, None, x, residual=x), [x])
    plain = third_order(lambda x: depthwise(torch.cat([x[..., 1:], x], 2), x[0], None) + x, [x])
    assert_close(ours, plain)


@pytest.mark.parametrize("packing", [{"seq_idx": [[0, 0, -1, 1, 1]]}, {"cu_seqlens": [0, 2, 4]}])
def test_second_derivatives_of_packed_sequences(packing):
    packing = {name: torch.tensor(value) for name, value in packing.items()}
    inputs = tracked(randn(*shape, dtype=torch.float64) for shape in [(1, 2, 5), (2, 3), (1, 2, 5)])

    def f(x, weight, residual):
        return causal_conv1d_fn(
            x, weight, activation="silu", return_final_states=True, residual=residual, **packing
        )

    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_states_in_slices_of_one_buffer(device):
    x, weight, bias, past = make_inputs("causal", device)

    def ours(x, weight):
        pool = torch.stack([past, torch.zeros_like(past)])
        y = causal_conv1d_fn(x, weight, bias, None, pool[0], False, pool[1], "silu")
        return torch.cat([y + x.sin(), pool[1]], dim=2)

    expected = backward(lambda x, weight: plain_causal(x, weight, bias, past), (x, weight))
    assert_close(backward(ours, (x, weight)), expected)


@pytest.mark.parametrize("keywords", [{}, {"conv_state_indices": [1, 0]}], ids=["plain", "indexed"])
def test_an_update_is_seen_by_what_saved_the_state(device, keywords):
    x, weight, bias, state = make_inputs("causal", device)
    keywords = {name: torch.tensor(value, device=device) for name, value in keywords.items()}
    y = causal_conv1d_fn(x, weight.requires_grad_(), initial_states=state)
    causal_conv1d_update(x, state, weight, bias, **keywords)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("way", [dual_numbers, func_jvp])
def test_an_update_refuses_tangents(way):
    x, weight, _, state = make_inputs("causal", "cpu")
    before = state.clone()
    with pytest.raises(NotImplementedError, match="an update has no derivative"):
        way(lambda x: causal_conv1d_update(x, state, weight), (x,))
    assert torch.equal(state, before)


def test_vmap_of_an_update():
    x, weight, states = torch.randn(3, 2, 4), torch.randn(4, 3), torch.randn(3, 2, 4, 2)
    flat = states.flatten(0, 1).clone()
    y = torch.func.vmap(causal_conv1d_update, (0, 0, None))(x, states, weight)
    assert_close(y.flatten(0, 1), causal_conv1d_update(x.flatten(0, 1), flat, weight))
    assert_close(states.flatten(0, 1), flat)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_autocast_changes_nothing(device, dtype):
    x, *parameters = make_inputs("causal", device)
    inputs = (x.to(dtype), *(tensor.float() for tensor in parameters))
    with torch.autocast(device, torch.float16 if dtype == torch.float16 else torch.bfloat16):
        y, found = causal(*inputs), backward(causal, inputs)
    assert [tensor.dtype for tensor in (y, *found)] == [dtype, dtype, *[torch.float32] * 3]
    assert_close((y, found), (causal(*inputs), backward(causal, inputs)), rtol=0, atol=0)


@pytest.mark.parametrize("route", ["eager", "reference", "compiled"])
@pytest.mark.parametrize("kind", ["fn", "update"])
def test_an_fp32_residual_under_autocast(device, kind, route):
    functions = causal_conv.reference if route == "reference" else causal_conv
    x, residual, weight = (randn(*s, device=device) for s in [(2, 4, 5), (2, 4, 5), (4, 3)])
    inputs = tracked([x.bfloat16(), weight, residual])
    rows = torch.tensor([0, -1], device=device)  # the second is padding

    def run(x, weight, residual=None):
        if kind == "fn":
            ids = rows[:, None].expand(2, 5)
            return functions.causal_conv1d_fn(x, weight, seq_idx=ids, residual=residual)
        pool = x.new_zeros(1, 4, 2)
        return functions.causal_conv1d_update(
            x, pool, weight, None, None, None, rows, residual=residual
        )

    def apart(x, weight, residual):
        return run(x, weight) + residual * (rows >= 0)[:, None, None]

    torch.compiler.reset()
    fused = torch.compile(run, fullgraph=True, backend="aot_eager") if route == "compiled" else run
    with torch.autocast(device, torch.bfloat16):
        assert_close(*((f(*inputs), backward(f, inputs)) for f in (fused, apart)), rtol=0, atol=0)
