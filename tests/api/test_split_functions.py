"""The split functions: their meaning, results, arguments and promises."""

import inspect
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, LAYOUTS, assert_same_bits, kernels_run, lay_out, randn
from support.split_calls import Split, SplitUpdate
from torch.testing import assert_close

import causal_conv
from causal_conv import causal_conv1d_fn, explain, reference, split_conv1d_fn, split_conv1d_update

# Heads that the tuned GPU kernels take, and heads that they do not.
TUNED = {"sizes": (128, 64, 64), "l2norm": (64, 64, None), "activation": "silu"}
ODD = {"sizes": (6, 5, 19, 2), "l2norm": (3, None, 19, None), "activation": "silu"}
each_split = pytest.mark.parametrize("split", [TUNED, ODD], ids=["tuned", "odd"])
each_module = pytest.mark.parametrize("module", [causal_conv, reference], ids=["ops", "reference"])

PARAMETERS = {
    "split_conv1d_fn": "x weight bias * sizes l2norm eps activation seq_idx cu_seqlens "
    "initial_states return_final_states final_states_out dilation",
    "split_conv1d_update": "x conv_state weight bias * sizes l2norm eps activation cache_seqlens "
    "conv_state_indices cu_seqlens has_initial_state write_indices rollback dilation",
}


def inputs(device, split, batch=2, seqlen=9, dtype=torch.float32, layout="channel_last"):
    dim = sum(split["sizes"])
    x = randn(batch, dim, seqlen, dtype=dtype, device=device, layout=layout)
    return x, randn(dim, 4, dtype=dtype, device=device)


def joined(*arguments, **keywords):
    return torch.cat(split_conv1d_fn(*arguments, **keywords), 1)


@pytest.mark.parametrize("name", PARAMETERS)
def test_signatures(name):
    signature = inspect.signature(getattr(causal_conv, name))
    assert signature == inspect.signature(getattr(reference, name))
    parameters = signature.parameters.values()
    positional, keywords = (part.split() for part in PARAMETERS[name].split("*"))
    assert [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == positional
    assert [p.name for p in parameters if p.kind == p.KEYWORD_ONLY] == keywords


@each_module
def test_it_is_the_front_of_a_delta_net(device, module):
    x, weight = inputs(device, TUNED, dtype=torch.float64)
    y = F.silu(F.conv1d(x, weight[:, None], padding=3, groups=256)[..., :9])
    heads = y[:, :192].unflatten(1, (3, 64))
    heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + 1e-6)
    expected = (heads[:, :2].flatten(1, 2), heads[:, 2], y[:, 192:])
    assert_close(module.split_conv1d_fn(x, weight, **TUNED), expected)


@each_module
@pytest.mark.parametrize("call", [Split, SplitUpdate])
@pytest.mark.parametrize("shape", [{"batch": 0}, {"seqlen": 0}, {"sizes": (8,), "l2norm": None}])
def test_nothing_to_split(device, module, call, shape):
    call(**shape).check(device, module)


@each_module
def test_a_step_without_a_time_axis(device, module):
    x, weight = inputs(device, TUNED, seqlen=1)
    states = randn(2, 2, 256, 3, device=device)
    states[1] = states[0]
    parts = module.split_conv1d_update(x[..., 0], states[0], weight, **TUNED)
    expected = module.split_conv1d_update(x, states[1], weight, **TUNED)
    for part, other in zip(parts, expected, strict=True):
        assert part.is_contiguous()
        assert_same_bits(part, other[..., 0])
    assert_same_bits(states[0], states[1])


@each_split
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_part_without_a_norm_has_the_plain_functions_bits(device, split, dtype):
    x, weight = inputs(device, split, dtype=dtype)
    expected = causal_conv1d_fn(x, weight, activation="silu")
    assert_same_bits(joined(x, weight, sizes=split["sizes"], activation="silu"), expected)
    for layout in LAYOUTS:
        parts = split_conv1d_fn(lay_out(x, layout), weight, **split)
        plain = expected.split(split["sizes"], 1)
        for part, other, head in zip(parts, plain, split["l2norm"], strict=True):
            if head is None:
                assert_same_bits(part, other)


@each_split
def test_the_norm_takes_unrounded_values(device, split):
    """The convolution of these is beyond fp16, but its direction is not."""
    x, weight = inputs(device, split, dtype=torch.float16)
    x, weight = x.clamp(-3, 3) * 1024, weight.clamp(-3, 3) * 1024
    assert causal_conv1d_fn(x, weight).isinf().any()
    expected = reference.split_conv1d_fn(x.double(), weight, **split)[0]
    assert_close(split_conv1d_fn(x, weight, **split)[0], expected.half())


@each_split
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["channel_last", "channel_first"])
def test_the_same_bits_on_every_path(device, split, dtype, layout):
    x, weight = inputs(device, split, 3, 30, dtype, layout)
    expected = joined(x, weight, **split)
    assert_same_bits(joined(x[1:2], weight, **split), expected[1:2])

    packed = lay_out(torch.cat(list(x), dim=1)[None], layout)
    ids, boundaries = torch.arange(90, device=device)[None] // 30, torch.arange(4).to(device) * 30
    for packing in ({"seq_idx": ids}, {"cu_seqlens": boundaries}):
        y = joined(packed, weight, **packing, **split)
        assert_same_bits(torch.stack(y[0].split(30, 1)), expected)

    state, pool = None, x.new_zeros(3, x.shape[1], 3)
    for begin, end in pairwise([0, 1, 2, 4, 13, 14, 30]):
        chunk = lay_out(x[..., begin:end], layout)
        parts, state = split_conv1d_fn(
            chunk, weight, initial_states=state, return_final_states=True, **split
        )
        for found in (parts, split_conv1d_update(chunk, pool, weight, **split)):
            assert_same_bits(torch.cat(found, 1), expected[..., begin:end])


@each_split
def test_the_same_gradients_every_time(device, split, monkeypatch):
    leaves = [tensor.requires_grad_() for tensor in inputs(device, split, seqlen=300)]
    parts = split_conv1d_fn(*leaves, **split)
    incoming = [torch.randn_like(part) for part in parts]
    first = torch.autograd.grad(parts, leaves, incoming, retain_graph=True)
    for order in ["backward", "shuffled"]:
        monkeypatch.setenv("CAUSAL_CONV_EMULATOR_ORDER", order)
        again = torch.autograd.grad(parts, leaves, incoming, retain_graph=True)
        for gradient, expected in zip(again, first, strict=True):
            assert_same_bits(gradient, expected)


@each_module
@pytest.mark.parametrize(
    ("split", "channel", "head"),
    [(TUNED, 70, np.s_[64:128]), (TUNED, 200, 200), (ODD, 3, np.s_[3:6]), (ODD, 29, np.s_[11:30])],
)
def test_a_nan_spreads_over_its_head_and_no_further(device, module, split, channel, head):
    x, weight = inputs(device, split, seqlen=20)
    x[1, channel, 6] = torch.nan
    y = torch.cat(module.split_conv1d_fn(x.requires_grad_(), weight, **split), 1)
    (dx,) = torch.autograd.grad(y, x, torch.randn_like(y))
    expected = torch.zeros_like(y, dtype=torch.bool)
    expected[1, head, 6:10] = True
    assert torch.equal(y.isnan(), expected)
    expected[1, head, 3:6] = True  # the other inputs of those outputs
    assert torch.equal(dx.isnan(), expected)


@each_split
def test_a_head_of_zeros_with_the_least_eps(device, split):
    x, weight = inputs(device, split)
    eps = torch.finfo(torch.float32).tiny
    y = joined(x.zero_().requires_grad_(), weight, **split, eps=eps)
    assert not y.any()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_backward_keeps_only_the_inputs(device):
    x, weight = (tensor.requires_grad_() for tensor in inputs(device, TUNED))
    expected = torch.autograd.grad(split_conv1d_fn(x, weight, **TUNED)[1].sum(), x)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.data_ptr()) or t, lambda t: t
    ):
        _, k, _ = split_conv1d_fn(x, weight, **TUNED)
    assert saved == [x.data_ptr(), weight.data_ptr()]
    assert_same_bits(torch.autograd.grad(k.add_(1).sum(), x)[0], expected[0])


def test_a_gradient_through_the_final_states_alone(device):
    x, weight = (tensor.requires_grad_() for tensor in inputs(device, TUNED))
    split_conv1d_fn(x, weight, **TUNED, return_final_states=True)[1].sum().backward()
    assert torch.equal(x.grad, (torch.arange(9, device=device) >= 6).expand_as(x).float())
    assert not weight.grad.any()


@each_split
@pytest.mark.parametrize("seqlen", [1, 2, 40])
def test_states_that_are_advanced_in_place(device, split, seqlen):
    x, weight = inputs(device, split, seqlen=seqlen)
    state = randn(*x.shape[:2], 3, device=device)
    expected = split_conv1d_fn(x, weight, **split, initial_states=state, return_final_states=True)
    version = state._version
    parts = split_conv1d_fn(x, weight, **split, initial_states=state, final_states_out=state)
    assert_close((parts, state), expected, rtol=0, atol=0)
    assert state._version > version
    with pytest.raises(RuntimeError, match="must not share memory with initial_states"):
        split_conv1d_fn(
            x, weight.requires_grad_(), **split, initial_states=state, final_states_out=state
        )


@each_split
def test_inputs_and_gradients_that_repeat_an_element(device, split):
    x, weight = inputs(device, split, 1, 1)

    def run(x):
        y = joined(x.requires_grad_(), weight, **split)
        return y, torch.autograd.grad(y.sum(), x)

    repeated = x.expand(3, -1, 20)
    assert_close(run(repeated), run(lay_out(repeated.detach(), "channel_last")), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["conv_state", "final_states_out"])
def test_no_gradient_reaches_a_state_that_was_overwritten(device, name):
    function = split_conv1d_update if name == "conv_state" else split_conv1d_fn
    (x, weight), source = inputs(device, ODD), randn(2, 32, 3, device=device).requires_grad_()
    state = source.clone()
    with torch.no_grad():
        function(x, weight=weight, **ODD, **{name: state})
    assert_same_bits(state, x[..., -3:])
    assert not torch.autograd.grad(state.sum(), source)[0].any()


def test_an_update_marks_what_it_writes(device):
    x, weight = (tensor.requires_grad_() for tensor in inputs(device, ODD))
    for keywords in ({}, {"conv_state_indices": torch.tensor([1, 0], device=device)}):
        state = randn(2, 32, 3, device=device)
        loss = (state * weight[:, :3]).sum()
        with torch.no_grad():
            split_conv1d_update(x, state, weight, **ODD, **keywords)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@each_module
@pytest.mark.parametrize(
    "given",
    [
        {"sizes": [8, 24], "l2norm": [4, None]},
        {"sizes": torch.Size([8, 24]), "eps": 1},
        {"sizes": tuple(np.array([8, 24])), "l2norm": (np.int32(4), None), "eps": np.float32(1)},
    ],
)
def test_numbers_as_users_bring_them(device, module, given):
    x, weight = inputs(device, ODD)
    plain = {"sizes": (8, 24), "l2norm": (4, None), "eps": 1.0}
    expected = module.split_conv1d_fn(x, weight, **plain)
    assert_close(module.split_conv1d_fn(x, weight, **plain | given), expected, rtol=0, atol=0)


BAD = [
    ({"sizes": (8, 23)}, r"sizes must .* add up to dim = 32, got \(8, 23\)"),
    ({"sizes": (32, 0)}, r"sizes must be 1 to 4 positive .* got \(32, 0\)"),
    ({"sizes": (40, -8)}, r"sizes must be 1 to 4 positive .* got \(40, -8\)"),
    ({"sizes": (2**63 - 1, 2**63 - 1, 34), "l2norm": None}, "sizes must be 1 to 4 positive"),
    ({"sizes": (), "l2norm": None}, r"sizes must be 1 to 4 .* got \(\)"),
    ({"sizes": (4, 4, 8, 8, 8), "l2norm": None}, "sizes must be 1 to 4"),
    ({"sizes": 16}, "sizes must be a tuple or list of channel counts, got 16"),
    ({"sizes": torch.tensor([8, 24])}, "sizes must be a tuple or list .* got tensor"),
    ({"sizes": (8.0, 24.0)}, "entry of sizes must be a positive integer, got 8.0"),
    ({"l2norm": (4,)}, "l2norm must have an entry for each of the 2 parts, got 1"),
    ({"l2norm": (4, 5)}, r"l2norm\[1\] must .* divides sizes\[1\] = 24, got 5"),
    ({"l2norm": (16, None)}, r"l2norm\[0\] must .* divides sizes\[0\] = 8, got 16"),
    ({"l2norm": (0, None)}, "entry of l2norm must be None or a positive integer, got 0"),
    ({"l2norm": (-4, None)}, "entry of l2norm must .* got -4"),
    ({"l2norm": (True, False)}, "entry of l2norm must .* got True"),
    ({"l2norm": 4}, "l2norm must be None, or .* for each part, got 4"),
    ({"l2norm": True}, "l2norm must be None, or .* for each part, got True"),
    *[({"eps": eps}, "eps must be a positive number") for eps in (0, -1.0, 1e-40, np.inf, np.nan)],
    ({"eps": None}, "eps must be a number, got None"),
    ({"eps": "1e-6"}, "eps must be a number, got '1e-6'"),
    ({"dilation": 0}, "dilation must be at least 1"),
]


@pytest.mark.parametrize("route", ["ops", "reference", "meta"])
@pytest.mark.parametrize(("bad", "message"), BAD, ids=[str(bad) for bad, _ in BAD])
def test_bad_input_is_named_and_nothing_is_written(device, route, bad, message):
    module = reference if route == "reference" else causal_conv
    device = "meta" if route == "meta" else device
    (x, weight), state = inputs(device, ODD), torch.zeros(2, 32, 3, device=device)
    keywords = {"sizes": (8, 24), "l2norm": (4, None)} | bad
    for call in (
        lambda: module.split_conv1d_fn(x, weight, **keywords),
        lambda: module.split_conv1d_fn(x, weight, **keywords, final_states_out=state),
        lambda: module.split_conv1d_update(x, state, weight, **keywords),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    assert route == "meta" or not state.any()


@each_module
def test_the_causal_checks_apply(device, module):
    (x, weight), state = inputs(device, ODD), randn(2, 32, 3, device=device)
    with pytest.raises(RuntimeError, match=r"x must be .*float32.*, got .*int32"):
        module.split_conv1d_update(x.int(), state, weight, **ODD)
    with pytest.raises(RuntimeError, match="x must have shape"):
        module.split_conv1d_fn(x[..., 0], weight, **ODD)
    with pytest.raises(RuntimeError, match="final_states_out must have shape"):
        module.split_conv1d_fn(x, weight, **ODD, final_states_out=state[..., :2])


def test_explain(device):
    x, weight = inputs(device, TUNED)
    plan = explain(split_conv1d_fn, x, weight, **TUNED, return_final_states=True)
    with kernels_run() as forward:
        parts, states = split_conv1d_fn(
            x, weight.requires_grad_(), **TUNED, return_final_states=True
        )
    with kernels_run() as backward:
        torch.autograd.grad((*parts, states), weight, [r.detach() for r in (*parts, states)])
    assert (plan.kernel, plan.backward_kernel) == (" + ".join(forward), " + ".join(backward))
    assert plan.flops == 2 * x.numel() * 4
    assert plan.bytes == 2 * x.nbytes + weight.nbytes + states.nbytes

    pool = torch.zeros(50, 256, 3, device=device)
    plan = explain(split_conv1d_update, x, pool, weight, **TUNED)
    assert plan.backward_kernel is None
    assert plan.bytes == 2 * x.nbytes + weight.nbytes + 2 * states.nbytes
    assert not pool.any()


@pytest.mark.not_emulated
@each_split
def test_training_and_decoding_in_a_graph_on_a_side_stream(gpu, split):
    """Capture fails on a host synchronisation, or a launch on another stream."""
    x, weight = inputs(gpu, split, 1, 300)
    state, cu_seqlens = randn(2, x.shape[1], 3, device=gpu), torch.tensor([0, 100, 300], device=gpu)

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
        parts = split_conv1d_fn(*leaves, **split, cu_seqlens=cu_seqlens, initial_states=state)
        gradients = torch.autograd.grad(parts, leaves, [part.detach() for part in parts])
        served = split_conv1d_update(x, state.clone(), weight, **split, cu_seqlens=cu_seqlens)
        return *parts, *gradients, *served

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        captured = step()
    x.normal_()
    cu_seqlens[1] = 7
    graph.replay()
    for replayed, expected in zip(captured, step(), strict=True):
        assert_same_bits(replayed, expected)
