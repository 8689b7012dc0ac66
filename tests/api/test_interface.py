"""Signatures, layouts of results, shared memory, streams, and `explain`."""

import dataclasses
import inspect
import pkgutil
import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, kernels_run, randn, runs_gpu_kernels

import causal_conv
from causal_conv import causal_conv1d_fn, causal_conv1d_update, explain, gated_conv1d_fn, reference
from causal_conv._runtime.extension import Trace

PARAMETERS = {
    "causal_conv1d_fn": "x weight bias seq_idx initial_states return_final_states final_states_out "
    "activation * cu_seqlens dilation residual out",
    "causal_conv1d_update": "x conv_state weight bias activation cache_seqlens conv_state_indices "
    "* cu_seqlens has_initial_state write_indices rollback dilation residual out",
    "gated_conv1d_fn": "bcx weight bias * seq_idx cu_seqlens initial_states return_final_states "
    "final_states_out dilation out",
    "gated_conv1d_update": "bcx conv_state weight bias * cache_seqlens conv_state_indices "
    "cu_seqlens has_initial_state write_indices rollback dilation out",
}


@pytest.mark.parametrize("module", [causal_conv, reference])
@pytest.mark.parametrize("name", PARAMETERS)
def test_signatures(module, name):
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    positional, keywords = (part.split() for part in PARAMETERS[name].split("*"))
    assert [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == positional
    assert [p.name for p in parameters if p.kind == p.KEYWORD_ONLY] == keywords


def test_it_is_torchs_convolution(device):
    x, weight, bias = (
        randn(*shape, dtype=torch.float64, device=device) for shape in [(2, 5, 9), (5, 1, 3), (5,)]
    )
    expected = F.conv1d(x, weight, bias, padding=2, groups=5)[..., :9]
    torch.testing.assert_close(causal_conv1d_fn(x, weight, bias), expected)
    for function in (causal_conv1d_fn, reference.causal_conv1d_fn, causal_conv.causal_conv1d_ref):
        torch.testing.assert_close(function(x, weight, bias, "swish"), F.silu(expected))


def test_the_ref_names_keep_causal_conv1ds_order(device):
    x, weight, state = (randn(*shape, device=device) for shape in [(2, 5, 9), (5, 3), (2, 5, 2)])
    ids = torch.arange(9, device=device).expand(2, 9) // 4
    torch.testing.assert_close(
        causal_conv.causal_conv1d_ref(x, weight, None, state, True, None, "silu", ids),
        causal_conv1d_fn(x, weight, None, ids, state, True, None, "silu"),
    )
    rings, counts = [state.clone(), state.clone()], torch.tensor([3, 4], device=device)
    torch.testing.assert_close(
        (causal_conv.causal_conv1d_update_ref(x, rings[0], weight, None, "silu", counts), rings[0]),
        (causal_conv1d_update(x, rings[1], weight, None, "silu", counts), rings[1]),
    )


@pytest.mark.not_emulated
@settings(max_examples=300)
@given(
    shape=st.tuples(*[st.integers(0, 3)] * 3),
    strides=st.tuples(*[st.sampled_from([0, 1, 1, 2, 3, 4, 6, 9, 30])] * 3),
)
def test_the_result_is_laid_out_like_x(shape, strides):
    x = torch.zeros(200).as_strided(shape, strides)
    assert causal_conv1d_fn(x, torch.ones(shape[1], 2)).stride() == torch.empty_like(x).stride()


def test_final_states_are_channel_last(device):
    x = randn(2, 5, 9, dtype=torch.float16, device=device)
    for weight in (randn(5, 4, device=device), randn(5, 4, device=device).requires_grad_()):
        _, states = causal_conv1d_fn(x, weight, return_final_states=True)
        assert states.stride() == (15, 1, 5)
        assert_same_bits(states, x[..., 6:])
        written = torch.zeros(2, 5, 4, dtype=torch.float16, device=device)
        assert causal_conv1d_fn(x, weight, final_states_out=written).shape == x.shape
        assert_same_bits(written, x[..., 5:])


def test_backward_keeps_only_the_inputs(device):
    x, weight, residual = (
        randn(*shape, device=device).requires_grad_() for shape in [(2, 8, 9), (8, 4), (2, 8, 9)]
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.data_ptr()) or t, lambda t: t
    ):
        y = causal_conv1d_fn(x, weight, activation="silu", residual=residual)
    assert saved == [x.data_ptr(), weight.data_ptr()]
    y.add_(1).sum().backward()
    assert (residual.grad == 1).all()


def test_an_update_marks_what_it_writes(device):
    x, weight = (
        randn(2, 8, device=device).requires_grad_(),
        randn(8, 4, device=device).requires_grad_(),
    )
    for keywords in ({}, {"conv_state_indices": torch.tensor([1, 0], device=device)}):
        state = randn(2, 8, 3, device=device)
        loss = (state * weight[:, :3]).sum()
        with torch.no_grad():
            causal_conv1d_update(x, state, weight, **keywords)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("layout", ["channel_last", "channel_first", "time_slice"])
@pytest.mark.parametrize("width", [4, 9, 20])
@pytest.mark.parametrize("seqlen", [1, 2, 600])
def test_memory_that_may_be_shared(device, layout, width, seqlen):
    x, residual = (
        randn(2, 8, seqlen, dtype=torch.bfloat16, device=device, layout=layout) for _ in range(2)
    )
    weight = randn(8, width, dtype=torch.bfloat16, device=device)
    state = randn(2, 8, width - 1, dtype=torch.bfloat16, device=device)
    y, final = causal_conv1d_fn(x, weight, None, None, state, True, residual=residual)

    pool, out = state.clone(), residual.clone()
    causal_conv1d_update(x, pool, weight, residual=out, out=out)
    assert_same_bits(out, y)
    if seqlen == 1:
        pool, out = state.clone(), x.clone()
        causal_conv1d_update(out, pool, weight, residual=residual, out=out)
        assert_same_bits(out, y)
    assert_same_bits(pool, final)
    causal_conv1d_fn(x, weight, None, None, state, False, state, residual=residual, out=residual)
    assert_same_bits(residual, y)
    assert_same_bits(state, final)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
def test_disjoint_slices_of_one_buffer(device, layout, axis):
    buffer = randn(4, 16, 42, device=device, layout=layout)
    for x, out in (buffer.chunk(2, axis), buffer.unflatten(axis, (-1, 2)).unbind(axis + 1)):
        weight, before = randn(x.shape[1], 4, device=device), x.clone()
        assert_same_bits(causal_conv1d_fn(x, weight, out=out), causal_conv1d_fn(before, weight))
        assert_same_bits(x, before)


@pytest.mark.not_emulated
@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
def test_a_training_step_in_a_graph_on_a_side_stream(gpu, layout):
    """Capture fails on a host synchronisation, or a launch on another stream."""
    x, weight = randn(1, 64, 300, device=gpu, layout=layout), randn(64, 4, device=gpu)
    state, cu_seqlens = randn(2, 64, 3, device=gpu), torch.tensor([0, 100, 300], device=gpu)

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, state)]
        results = causal_conv1d_fn(
            *leaves[:2], None, None, leaves[2], True, None, "silu", cu_seqlens=cu_seqlens
        )
        return *results, *torch.autograd.grad(results, leaves, [r.detach() for r in results])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        captured = step()
    x.normal_()
    cu_seqlens[1] = 7
    graph.replay()
    for replayed, expected in zip(captured, step(), strict=True):
        assert_same_bits(replayed, expected)


@pytest.mark.not_emulated
def test_each_launch_waits_for_the_one_before(gpu):
    """Kernels are set up early on Hopper, so a chain of them would show a missing wait."""
    x, weight = randn(4, 512, 500, device=gpu, layout="channel_last"), randn(512, 4, device=gpu) / 2

    def chain(between):
        y, state = x, torch.zeros(4, 512, 4, device=gpu)
        for _ in range(30):
            y = causal_conv1d_update(y, state, weight, None, "silu")
            between()
            causal_conv1d_update(y[..., 0], state, weight, out=y[..., 0])
            between()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        back_to_back = chain(lambda: None)
    graph.replay()
    assert_same_bits(back_to_back, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_explain_names_the_kernels_that_run(device, mode):
    with mode():
        bcx, weight = (
            randn(2, 24, 50, device=device, layout="channel_last"),
            randn(8, 3, device=device),
        )
        plan = explain(gated_conv1d_fn, bcx, weight)
    with kernels_run() as forward:
        y = gated_conv1d_fn(bcx.clone(), weight.clone().requires_grad_())
    with kernels_run() as backward:
        y.backward(torch.ones_like(y))
    assert dataclasses.astuple(plan) == (
        " + ".join(forward),
        " + ".join(backward),
        2 * 800 * 3,
        4 * (4 * 800 + 24),
        None,
    )
    assert plan.kernel == "channel_last_forward" or not runs_gpu_kernels(device)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.flops = 0


def test_explain_writes_nothing(device):
    x, pool, weight, out = (
        randn(*shape, device=device) for shape in [(2, 8), (50, 8, 4), (8, 4), (2, 8)]
    )
    before = pool.clone(), out.clone()
    plan = explain(causal_conv1d_update, x, pool, weight, out=out)
    assert_same_bits(pool, before[0])
    assert_same_bits(out, before[1])
    assert (plan.backward_kernel, plan.bytes) == (None, 4 * (2 * 16 + 2 * 64 + 32))
    with pytest.raises(RuntimeError, match="weight"):
        explain(causal_conv1d_update, x, pool, weight[:3])
    with pytest.raises(TypeError, match="causal_conv1d_fn"):
        explain(F.conv1d, x, weight)


def test_explain_says_why_a_generic_kernel_runs(gpu_kernels):
    def reason(dtype, width=4, function=causal_conv1d_fn, **options):
        x = randn(2, 8, 50, dtype=dtype, device=gpu_kernels, layout="channel_last")
        return explain(
            function, x, randn(8, width, dtype=dtype, device=gpu_kernels), **options
        ).reason

    assert reason(torch.float32) is None
    (clause,) = (part for part in reason(torch.float64).split("; ") if "fp64" in part)
    assert re.fullmatch(r"(\w+, )+\w+ and \w+ do not take fp64", clause)
    assert clause.count("channel_last") == 1  # though it passes in both directions
    assert "not take fp64" in reason(torch.float64, function=causal_conv.lightconv1d)
    assert re.search(
        r"(^|; )wide does not take a history", reason(torch.float32, 9, dilation=2**18)
    )


def test_explain_says_where_an_fft_is_faster(gpu_kernels):
    def reason(width, **options):
        x, weight = (randn(*s, device=gpu_kernels) for s in ((1, 8, 4096), (8, width)))
        return explain(causal_conv1d_fn, x, weight, **options).reason

    assert "torch.fft" in reason(1024)
    assert reason(512) is None
    assert reason(2048, cu_seqlens=torch.tensor([0, 9, 4096], device=gpu_kernels)) is None


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("kernel", "dtype", "width", "is_named"),
    [
        ("wide_register_forward", torch.float32, 1023, False),
        ("wide_register_forward", torch.bfloat16, 1024, True),
        ("wide_tensor_forward", torch.float32, 3071, False),
        ("wide_tensor_forward", torch.float32, 3072, True),
        ("wide_tensor_forward", torch.bfloat16, 4096, False),
        ("cpu", torch.float32, 4096, False),
    ],
)
@pytest.mark.parametrize("has_states", [False, True])
def test_an_fft_is_named_only_for_long_plain_calls_on_a_gpu(
    kernel, dtype, width, is_named, has_states, monkeypatch
):
    trace = Trace([kernel])
    monkeypatch.setattr("causal_conv._explain.trace_kernels", lambda dry_run: nullcontext(trace))
    states = randn(1, 2, width - 1) if has_states else None
    reason = explain(
        causal_conv1d_fn, randn(1, 2, 9), randn(2, width, dtype=dtype), initial_states=states
    ).reason
    assert ("torch.fft" in (reason or "")) == (is_named and not has_states)


@pytest.mark.not_emulated
def test_explain_says_why_no_kernel_of_ours_runs(monkeypatch):
    x, weight = randn(2, 8, 9), randn(8, 1, 4)
    plan = explain(causal_conv.conv1d, x, weight, groups=8)
    assert (plan.kernel, plan.reason) == ("torch", "this build has no kernel for conv1d on cpu")
    monkeypatch.setattr("causal_conv._explain.has_kernels", lambda x: False)
    plan = explain(causal_conv1d_fn, x, weight)
    assert (plan.kernel, plan.backward_kernel) == ("reference", "reference")
    assert "no kernel for causal_conv1d_fn" in plan.reason


def test_a_star_import_replaces_no_module_of_torch():
    names = {}
    exec("from causal_conv import *", names)
    modules = {m.name for p in (torch, torch.nn) for m in pkgutil.iter_modules(p.__path__)}
    assert {"nn", "distributed", "functional"} <= modules
    assert "causal_conv1d_fn" in names
    assert not names.keys() & modules
