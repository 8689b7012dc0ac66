"""The dense causal functions as users call them: gradients, torch's tools, and bad input."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, kernels_run, randn, runs_gpu_kernels
from support.conv_calls import tf32
from support.dense_calls import Dense, assert_gradients_close, gradients, leaves_of, run_and_define
from torch.utils.checkpoint import checkpoint

import causal_conv
from causal_conv import (
    Prologue,
    causal_conv3d_fn,
    dense_conv1d_fn,
    dense_conv1d_update,
    transposed_conv1d_fn,
)

VIDEO = Dense((2, 8, 2, 3, 4), 8, (3, 3, 3), padding=(1, 1), dtype=torch.float32, tf32=False)
AUDIO = Dense((2, 8, 6), 8, (4,), dtype=torch.float32, tf32=False)
CALLS = {
    "video": replace(VIDEO, prologue="l2 silu affine", states=True, residual=True),
    "image": replace(VIDEO, input=(1, 16, 1, 3, 4), prologue="rms modulated"),
    "replicated": replace(VIDEO, start="replicate", padding_mode="reflect", stride=(2, 1, 2)),
    "audio": replace(AUDIO, dilation=(3,), prologue="snake log", states=True, residual=True),
    "strided": replace(AUDIO, stride=(2,), prologue="elu", start="replicate"),
    "transposed": replace(AUDIO, stride=(3,), prologue="elu", transposed=True, states=True),
    "short": replace(VIDEO, input=(1, 8, 1, 2, 3), start="replicate", padding_mode="replicate"),
    "scaled": replace(AUDIO, input=(2, 8, 2), prologue="elu affine", states=True),
    "normed": replace(AUDIO, prologue="rms", layout="contiguous"),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
def test_gradients_of_every_argument(device, call, without_tf32):
    tensors, keywords = call.tensors(device)
    leaves = leaves_of(tensors, keywords)
    assert_gradients_close(*(gradients(r, leaves) for r in run_and_define(call, tensors, keywords)))


@pytest.mark.parametrize("name", ["video", "replicated", "short"])
def test_gradients_of_the_pass_on_its_own(gpu_kernels, name, monkeypatch, without_tf32):
    monkeypatch.setattr("causal_conv._dense.routes._fuses", lambda *_: False)
    test_gradients_of_every_argument(gpu_kernels, CALLS[name], without_tf32)


@pytest.mark.parametrize("wanted", range(7))
def test_a_gradient_alone(gpu_kernels, wanted, without_tf32):
    tensors, keywords = CALLS["video"].tensors(gpu_kernels)
    leaves = leaves_of(tensors, keywords)
    leaf = leaves.pop(wanted)
    for other in leaves:
        other.requires_grad_(False)
    got, exact = run_and_define(CALLS["video"], tensors, keywords)
    assert got[1].requires_grad == exact[1].requires_grad
    got = [result.mul_(1) for result in got]  # callers may write to their results
    assert_gradients_close(gradients(got, [leaf]), gradients(exact, [leaf]))


def test_gradients_of_the_states_alone_and_of_gradients(gpu_kernels, without_tf32):
    call = replace(CALLS["video"], input=(1, 8, 1, 2, 2))
    (x, weight, bias), keywords = call.tensors(gpu_kernels)
    leaves_of((x, weight, bias), keywords)
    found = []
    for y, final in run_and_define(call, (x, weight, bias), keywords):
        of_states = torch.autograd.grad(final.square().sum(), x, retain_graph=True)
        first = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        found.append([*of_states, *torch.autograd.grad(first[0].square().sum(), [x, weight])])
    assert_gradients_close(*found)


def test_batched_gradients(gpu_kernels, without_tf32):
    call = replace(CALLS["video"], input=(1, 8, 1, 2, 2), padding_mode="replicate")
    tensors, keywords = call.tensors(gpu_kernels)
    leaves = leaves_of(tensors, keywords)
    results = call.function()(*tensors, **keywords, return_final_states=True)
    rows = [randn(2, *result.shape, device=gpu_kernels) for result in results]
    batched = torch.autograd.grad(results, leaves, rows, True, is_grads_batched=True)
    last = torch.autograd.grad(results, leaves, [row[1] for row in rows])
    assert_gradients_close([gradient[1] for gradient in batched], last)


def test_tokens_under_the_norms_eps(gpu_kernels, without_tf32):
    (x, weight, bias), _ = AUDIO.tensors(gpu_kernels)
    x[:, :, 0], x[:, :, 1] = 0, 0.1
    x.requires_grad_()
    results = run_and_define(AUDIO, (x, weight, bias), {"prologue": Prologue("l2", eps=0.5)})
    assert_gradients_close(*(gradients(r, [x]) for r in results))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_in_16_bits_are_no_worse_than_a_models_own(gpu_kernels, dtype):
    def by_torch(x, gamma, weight):
        normed = F.normalize(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)
        u = F.pad(F.silu(normed * 512**0.5 * gamma[:, None]), (1, 0))
        return F.conv1d(u.double(), weight.double()).to(x.dtype)

    def by_us(x, gamma, weight):
        prologue = Prologue("l2", gamma, gain=512**0.5, activation="silu")
        return dense_conv1d_fn(x, weight, prologue=prologue)

    shapes = (1, 512, 16), (512,), (8, 512, 2), (1, 8, 16)
    *leaves, dy = (randn(*shape, dtype=dtype, device=gpu_kernels) for shape in shapes)
    doubles = [leaf.requires_grad_().double() for leaf in leaves]
    exact = torch.autograd.grad(by_torch(*doubles), doubles, dy.double())
    ours, theirs = (torch.autograd.grad(f(*leaves), leaves, dy) for f in (by_us, by_torch))
    for mine, other, truth in zip(ours, theirs, exact, strict=True):
        assert (mine - truth).norm() <= 1.1 * (other - truth).norm()  # the errors are random


def test_a_checkpoint_under_a_default_device(gpu_kernels):
    (x, weight, bias), keywords = CALLS["strided"].tensors(gpu_kernels)
    layer = partial(CALLS["strided"].function(), weight=weight, bias=bias, **keywords)
    with torch.device(gpu_kernels):
        y = checkpoint(layer, x.requires_grad_(), use_reentrant=False)
    assert_gradients_close(gradients([y], [x]), gradients([layer(x)], [x]))


@pytest.mark.parametrize("name", ["video", "image", "replicated", "audio", "strided"])
def test_training_has_the_bits_of_inference(gpu_kernels, name):
    call = replace(CALLS[name], dtype=torch.bfloat16)
    tensors, keywords = call.tensors(gpu_kernels)
    inferred = call.function()(*tensors, **keywords)
    leaves_of(tensors, keywords)
    trained = call.function()(*tensors, **keywords)
    assert trained.stride() == inferred.stride()
    assert inferred.movedim(1, -1).is_contiguous()
    assert_same_bits(trained.contiguous(), inferred.contiguous())


@pytest.mark.parametrize("name", ["audio", "strided", "transposed"])
def test_updates_have_the_gradient_of_one_call(device, name):
    call = replace(CALLS[name], states=False, residual=False)
    (x, weight, bias), keywords = call.tensors(device)
    leaves = leaves_of((x, weight, bias), keywords)
    pool, slots = x.new_zeros(3, 8, call.history), torch.tensor([2, 0], device=device)
    with tf32(False):
        chunks = [
            call.function(kind="update")(
                *(chunk, pool, weight, bias),
                conv_state_indices=slots,
                has_initial_state=torch.full((2,), i > 0, device=device),
                **keywords,
            )
            for i, chunk in enumerate(x.split(2, 2))
        ]
        whole = call.function()(x, weight, bias, **keywords)
        torch.testing.assert_close(torch.cat(chunks, 2), whole, rtol=1e-4, atol=1e-4)
        expected = gradients([whole], leaves)
        torch.testing.assert_close(gradients(chunks, leaves), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.not_emulated
@pytest.mark.parametrize("name", ["video", "transposed"])
def test_compiled_and_exported(device, name, without_tf32):
    call = CALLS[name]
    (x, weight, bias), keywords = call.tensors(device)

    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return call.function()(x, weight, bias, **keywords, return_final_states=True)

    exported = torch.export.export(Layer(), (x, weight)).module()
    torch.testing.assert_close(exported(x, weight), Layer()(x, weight))
    compiled = torch.compile(Layer(), fullgraph=True, backend="aot_eager", dynamic=True)
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    with kernels_run() as kernels:
        got = gradients(compiled(x, weight), leaves)
    assert ("prologue" in kernels) == runs_gpu_kernels(device)
    torch.testing.assert_close(got, gradients(Layer()(x, weight), leaves), rtol=1e-3, atol=1e-3)


@pytest.mark.not_emulated
def test_a_compiled_update_advances_its_pool(device, without_tf32):
    (x, weight, bias), _ = AUDIO.tensors(device)
    pools = [randn(3, 8, 3, device=device) for _ in "ab"]
    pools[1].copy_(pools[0])
    slots = torch.tensor([2, -1], device=device)
    compiled = torch.compile(dense_conv1d_update, fullgraph=True, backend="aot_eager")
    results = [
        update(x, pool, weight, bias, conv_state_indices=slots, prologue=Prologue(activation="elu"))
        for update, pool in zip((compiled, dense_conv1d_update), pools, strict=True)
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*pools)


def test_without_indices_an_update_takes_the_first_slots(device):
    (x, weight, bias), _ = replace(AUDIO, dtype=torch.bfloat16).tensors(device)
    pool = randn(3, 8, 3, dtype=x.dtype, device=device)
    before = pool.clone()
    y = dense_conv1d_update(x, pool, weight, bias)
    assert torch.equal(y, dense_conv1d_fn(x, weight, bias, initial_states=before[:2]))
    assert torch.equal(pool, torch.cat([x[:, :, -3:], before[2:]]))


def test_an_update_replays_from_a_graph(gpu):
    (x, weight, bias), _ = replace(AUDIO, dtype=torch.bfloat16).tensors(gpu)
    pool, slots = x.new_zeros(3, 8, 3), torch.tensor([-1, -1], device=gpu)
    chunk, graph = x[:, :, :2].clone(), torch.cuda.CUDAGraph()
    dense_conv1d_update(chunk, pool, weight, bias, conv_state_indices=slots)
    with torch.cuda.graph(graph):
        y = dense_conv1d_update(chunk, pool, weight, bias, conv_state_indices=slots)
    slots.copy_(torch.tensor([2, 0]))
    chunks = []
    for part in x.split(2, 2):
        chunk.copy_(part)
        graph.replay()
        chunks.append(y.clone())
    assert torch.equal(torch.cat(chunks, 2), dense_conv1d_fn(x, weight, bias))


@pytest.mark.not_emulated
def test_autocast(device):
    call = CALLS["audio"]
    tensors, keywords = call.tensors(device)
    with torch.autocast(device, torch.bfloat16):
        y, final = call.function()(*tensors, **keywords, return_final_states=True)
    assert (y.dtype, final.dtype) == (torch.float32, torch.bfloat16)  # as conv(x) + residual is
    exact = call.function()(*tensors, **keywords)
    assert (y - exact).abs().max() < 0.05 * exact.abs().max()


@pytest.mark.parametrize(("batch", "tokens"), [(0, 4), (2, 0), (2, 1), (2, 5)])
def test_any_number_of_tokens(device, batch, tokens):
    x, weight = randn(batch, 8, tokens, device=device), randn(8, 8, 4, device=device)
    elu = Prologue(activation="elu")
    assert dense_conv1d_fn(x, weight, stride=2, prologue=elu).shape == (batch, 8, tokens // 2)
    assert transposed_conv1d_fn(x, weight, stride=2, prologue=elu).shape == (batch, 8, tokens * 2)
    past = randn(batch, 8, 3, device=device)
    y, final = dense_conv1d_fn(x, weight, initial_states=past, return_final_states=True)
    assert y.shape == x.shape
    assert torch.equal(final, torch.cat([past, x], 2)[:, :, tokens:])


@every_call
def test_explain(device, call):
    tensors, keywords = call.tensors(device)
    function = call.function()
    found = causal_conv.explain(function.func, *tensors, **function.keywords, **keywords)
    with kernels_run() as kernels:
        y = function(*tensors, **keywords)
    assert found.kernel == (" + ".join(kernels) or "torch")
    assert ("gemm_weight_gradient" in found.backward_kernel) == runs_gpu_kernels(device)
    assert found.flops == 2 * (tensors[0] if call.transposed else y).numel() * tensors[1][0].numel()


def bad_calls(device):
    def zeros(*shape, **options):
        return torch.zeros(shape, **{"device": device, **options})

    x, weight = zeros(2, 8, 6), zeros(4, 8, 4)
    video, filters = zeros(1, 8, 2, 3, 3), zeros(4, 8, 3, 3, 3)
    for cause, keywords in {
        r"initial_states must have shape \(2, 8, 3\)": {"initial_states": zeros(2, 8, 2)},
        "multiple of the stride, 4.*got 6 tokens": {"stride": 4, "return_final_states": True},
        r"residual must have shape \(2, 4, 6\)": {"residual": x},
        "residual must be torch.float32": {"residual": zeros(2, 4, 6, dtype=torch.float64)},
        "start must be 'zeros' or 'replicate'": {"start": "reflect"},
        "stride must be at least 1": {"stride": 0},
        "groups must": {"groups": 0},
        "prologue must be a Prologue": {"prologue": "silu"},
        "activation must be": {"prologue": Prologue(activation="gelu")},
        "gain must be a number": {"prologue": Prologue(gain=zeros(requires_grad=True))},
        "eps must be a number": {"prologue": Prologue("rms", eps=None)},
        "alpha must be given": {"prologue": Prologue(activation="snake")},
        r"scale must have shape \(8,\)": {"prologue": Prologue("rms", zeros(8, 1, 1))},
        "shift must be on the device": {"prologue": Prologue(shift=zeros(8, device="meta"))},
    }.items():
        yield cause, lambda keywords=keywords: dense_conv1d_fn(x, weight, **keywords)
    yield "x must have 8 channels on axis 1", lambda: dense_conv1d_fn(x.mT, weight)
    yield "x must have shape .*height, width", lambda: causal_conv3d_fn(x, filters)
    yield "weight must have the dtype", lambda: dense_conv1d_fn(x, weight.half())
    yield "x must have the weight's 4", lambda: transposed_conv1d_fn(x, weight, stride=2)
    yield "conv_state must have shape", lambda: dense_conv1d_update(x, zeros(2, 8, 4), weight)
    yield "to reflect", lambda: causal_conv3d_fn(video, filters, padding=3, padding_mode="reflect")
    yield (
        r"initial_states must have shape \(1, 8, 2, 3, 3\)",
        lambda: causal_conv3d_fn(video, filters, initial_states=video[..., :2]),
    )


def test_bad_input_is_named(device):
    for cause, call in bad_calls(device):
        with pytest.raises((RuntimeError, TypeError), match=cause):
            call()
