"""A loss through an update gets its gradient, or an error that names the cure."""

import gc
import weakref

import pytest
import torch
import torch._functorch.config
import torch.distributed as dist
import torch.nn.functional as F
from support import kernels_run, randn
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.testing import assert_close

import causal_conv
from causal_conv import causal_conv1d_update, reference
from causal_conv.engines import sglang, vllm

pytestmark = pytest.mark.not_emulated

DIM, WIDTH = 4, 3


def leaves(device, *shapes):
    return [randn(*s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]


def assert_same_gradients(got, expected, inputs):
    assert_close(got, expected)
    found = [
        torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True) for y in (got, expected)
    ]
    assert_close(*found)


def conv(past, u, weight, bias=None):
    return F.conv1d(torch.cat([past, u], -1), weight[:, None], bias, groups=DIM)


def plain_causal(past, x, weight, bias):
    return F.silu(conv(past, x, weight, bias)) + x


def plain_gated(past, x, weight, bias):
    return x.cos() * conv(past, x.sin() * x, weight, bias)


def plain_split(past, x, weight, bias):
    q, v = conv(past, x, weight, bias).chunk(2, 1)
    return torch.cat([q / (q.square().sum(1, keepdim=True) + 1e-6).sqrt(), v], 1)


def causal(f, x, state, weight, bias):
    return f.causal_conv1d_update(x, state, weight, bias, "silu", residual=x)


def gated(f, x, state, weight, bias):
    return f.gated_conv1d_update(torch.cat([x.sin(), x.cos(), x], 1), state, weight, bias)


def split(f, x, state, weight, bias):
    parts = f.split_conv1d_update(x, state, weight, bias, sizes=(2, 2), l2norm=(2, None))
    return torch.cat(parts, 1)


def into(f, x, state, weight, bias):
    out = x.clone()
    assert f.causal_conv1d_update(x, state, weight, bias, "silu", residual=out, out=out) is out
    return out


# name: (a step, the whole sequence in plain PyTorch)
KINDS = {
    "causal": (causal, plain_causal),
    "gated": (gated, plain_gated),
    "split": (split, plain_split),
    "out": (into, plain_causal),
}


class Step(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, *tensors):
        return self.step(causal_conv, *tensors)


@pytest.mark.parametrize("route", ["eager", "reference", "compiled", "exported"])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_have_the_gradients_of_the_whole_sequence(device, kind, route):
    step, plain = KINDS[kind]
    tokens = 40 if route in ("eager", "reference") else 3  # the history is rebuilt every 8 steps
    inputs = leaves(device, (2, DIM, WIDTH - 1), (2, DIM, tokens), (DIM, WIDTH), (DIM,))
    past, x, weight, bias = inputs
    run, state = Step(step), past.clone()
    if route == "reference":
        run = lambda *tensors: step(reference, *tensors)  # noqa: E731
    elif route == "compiled":
        torch.compiler.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    elif route == "exported":
        with torch.no_grad():
            examples = tuple(t.clone() for t in (x[..., 0], past, weight, bias))
            run = torch.export.export(run, examples).module()
    with kernels_run() as kernels:
        y = torch.stack([run(token.clone(), state, weight, bias) for token in x.unbind(2)], 2)
    assert bool(kernels) == (route != "reference")
    last = (x.sin() * x if kind == "gated" else x)[..., 1 - WIDTH :]
    assert_same_gradients(torch.cat([y, state], 2), torch.cat([plain(*inputs), last], 2), inputs)


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_inductors_backward_reads_the_state_as_it_was(device):
    """It drops a plain copy of the state, and would then read the next state."""
    x, weight = inputs = leaves(device, (2, DIM), (DIM, WIDTH))
    pool = randn(2, 2, DIM, WIDTH - 1, dtype=torch.float64, device=device)
    expected = conv(pool[1], x[..., None], weight)[..., 0]
    torch.compiler.reset()
    step = torch.compile(lambda x: causal_conv1d_update(x, pool[1], weight), fullgraph=True)
    assert_same_gradients(step(x), expected, inputs)


OPTIONS = [
    {"conv_state_indices": [2, -1, 0]},
    {"conv_state_indices": [-1, -1, -1]},
    {"conv_state_indices": [1, 1, 1], "write_indices": [-1, 0, -1]},
    {"has_initial_state": [1, 0, 1], "rollback": [1, 0, 0]},
    {"cache_seqlens": [0, 4, 2]},
    {"cu_seqlens": [1, 2, 2, 5]},
    {"cu_seqlens": [1, 2, 3, 5], "conv_state_indices": [2, -1, 0]},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("is_gated", [False, True])
def test_every_option_against_differences_of_the_kernel(device, options, is_gated):
    options = {name: torch.tensor(values, device=device) for name, values in options.items()}
    update = causal_conv.gated_conv1d_update if is_gated else causal_conv1d_update
    batch, seqlen = (1, 6) if "cu_seqlens" in options else (3, 2)
    inputs = leaves(device, (batch, 6 if is_gated else 2, seqlen), (3, 2, 3), (2, WIDTH))

    def run(x, pool, weight):
        pool = pool.clone()
        return torch.cat([update(x, pool, weight, **options).flatten(), pool.flatten()])

    directions = [torch.randn_like(tensor) for tensor in inputs]
    y = run(*inputs)
    dy = torch.randn_like(y)
    found = torch.autograd.grad(y, inputs, dy)
    with torch.no_grad():
        assert_close(y, run(*inputs))
        up, down = (
            run(*[t + h * d for t, d in zip(inputs, directions, strict=True)])
            for h in (1e-6, -1e-6)
        )
    slope = sum((g * d).sum() for g, d in zip(found, directions, strict=True))
    assert_close(slope, (up - down) @ dy / 2e-6, rtol=1e-6, atol=1e-6)


def test_padding_may_hold_anything(device):
    bcx, pool, weight = (randn(*s, device=device) for s in ((1, 6, 4), (2, 2, 2), (2, WIDTH)))
    bcx[..., 2:], pool[0] = torch.nan, torch.nan
    options = {"cu_seqlens": [0, 2, 3], "conv_state_indices": [1, -1]}
    options = {name: torch.tensor(values, device=device) for name, values in options.items()}
    y = causal_conv.gated_conv1d_update(
        bcx.requires_grad_(), pool, weight.requires_grad_(), **options
    )
    for gradient in torch.autograd.grad(y.sum() + pool[1].sum(), (bcx, weight)):
        assert gradient.isfinite().all()


@pytest.mark.parametrize("functions", [causal_conv, reference], ids=["ours", "reference"])
def test_a_tree(device, functions):
    past, x, weight = inputs = leaves(device, (1, DIM, WIDTH - 1), (1, DIM, 4), (DIM, WIDTH))
    parents, path = torch.tensor([[-1, 0, 0, 2]], device=device), [0, 2, 3]
    after = x.new_zeros(1, 4, DIM, WIDTH - 1)
    y = functions.tree_conv1d(x, past, weight, parents=parents, states_out=after)
    expected = torch.cat([conv(past, x[..., path], weight), x[..., 2:]], 2)
    assert_same_gradients(torch.cat([y[..., path], after[:, 3]], 2), expected, inputs)


def test_the_stand_ins_reference(device):
    past, x, weight = inputs = leaves(device, (2, DIM, WIDTH - 1), (2, DIM, 3), (DIM, WIDTH))
    state = past.clone()
    y = [causal_conv.causal_conv1d_update_ref(token, state, weight) for token in x.unbind(2)]
    assert_same_gradients(torch.stack(y, 2), conv(past, x, weight), inputs)


@pytest.mark.parametrize("way", ["plain", "layers", "unbound", "slots", "out", "tree", "engine"])
def test_decoding_without_no_grad_lets_go_of_old_tokens(device, way):
    model = causal_conv.nn.CausalConv1d(DIM, WIDTH, device=device)
    pool, slots = model.allocate_state(2), torch.tensor([1], device=device)
    states = {"layers": [pool[:1], pool[1:]], "unbound": pool[:, None].unbind()}.get(way, [pool])
    out, after = torch.empty(1, DIM, device=device), torch.empty(1, 1, DIM, 2, device=device)
    options = {"slots": {"conv_state_indices": slots}, "out": {"out": out}}.get(way, {})
    weight, alive = model.weight[:, 0], weakref.WeakSet()
    for _ in range(80):
        token = torch.randn(1, DIM, device=device, requires_grad=True)
        alive.add(token)
        h = token.sin()
        for state in states:
            if way == "tree":
                causal_conv.tree_conv1d(
                    h[..., None], state, weight, parents=-slots[None], states_out=after
                )
            elif way == "engine":
                vllm.causal_conv1d_update(h, state, weight, conv_state_indices=slots, out=out)
            else:
                h = model.step(h, state, **options).sin()
    gc.collect(0)
    assert len(alive) <= 32


def test_a_gradient_from_beyond_what_is_kept_raises(device):
    (x, weight), pool = (
        leaves(device, (1, DIM), (DIM, WIDTH)),
        torch.zeros(2, DIM, 2, device=device),
    )

    def step(slot):
        slots = torch.tensor([slot], device=device)
        return causal_conv1d_update(x, pool, weight, conv_state_indices=slots)

    for slot in [0] + [1] * 20:
        step(slot)
    with pytest.raises(RuntimeError, match="call causal_conv1d_fn with initial_states"):
        torch.autograd.grad(step(0).sum(), x)


@pytest.mark.parametrize("kind", ["parameter", "compiled parameter", "inference"])
def test_a_state_that_autograd_cannot_follow(device, kind):
    with torch.inference_mode(kind == "inference"):
        state = torch.zeros(2, DIM, 2, device=device, requires_grad=kind != "inference")
    x, weight = leaves(device, (2, DIM), (DIM, WIDTH))
    torch.compiler.reset()
    compiled = torch.compile(causal_conv1d_update, fullgraph=True, backend="aot_eager")
    y = (compiled if "compiled" in kind else causal_conv1d_update)(x, state, weight)
    assert_close((y, state[..., 1]), (x * weight[:, 2], x.float()))
    with pytest.raises(RuntimeError, match="Pass it a clone"):
        (y + x).sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("engine", [vllm, sglang], ids=["vllm", "sglang"])
def test_an_engines_function_raises_in_backward(device, engine, compiled):
    x, weight = (randn(*shape, device=device) for shape in ((1, DIM), (DIM, WIDTH)))
    pool, slots = torch.zeros(2, DIM, 2, device=device), torch.tensor([1], device=device)

    def step(x):
        return engine.causal_conv1d_update(x, pool, weight, conv_state_indices=slots) + x

    torch.compiler.reset()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    y = run(x.requires_grad_())
    assert_close((y, pool[1:, :, 1]), (x * weight[:, 2] + x, x))
    with pytest.raises(RuntimeError, match="To train, call causal_conv1d_fn"):
        y.sum().backward()


def test_an_update_of_dtensors_raises_in_backward():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        tensors = torch.randn(2, DIM), torch.zeros(2, DIM, 2), torch.randn(DIM, WIDTH)
        x, state, weight = (distribute_tensor(tensor, mesh) for tensor in tensors)
        y = causal_conv1d_update(x, state, weight.requires_grad_(), residual=x).to_local()
        assert_close(y, tensors[0] * (tensors[2][:, 2] + 1))
        with pytest.raises(RuntimeError, match="an update of DTensors has no gradient"):
            y.sum().backward()
    finally:
        dist.destroy_process_group()
