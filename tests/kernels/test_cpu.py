"""The CPU kernels, on every instruction set that this processor runs."""

import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from support import DTYPES, TUNED_DTYPES, assert_same_bits, both_ways, lay_out, randn
from support.calls import Prefill, Update
from support.head_calls import FILTER_ORDERS, HeadCall
from support.split_calls import Split, SplitUpdate
from support.strategies import prefills, splits, updates

import causal_conv
from causal_conv import causal_conv1d_fn, causal_conv1d_update
from causal_conv._runtime.extension import _C

pytestmark = pytest.mark.not_emulated
each_layout = pytest.mark.parametrize("layout", ["channel_first", "channel_last"])
each_tuned_dtype = pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
each_half_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield value
    finally:
        write(before)


def instructions(name):
    return setting(_C.cpu_instruction_set, _C.use_cpu_instruction_set, name)


@pytest.fixture(scope="module", params=_C.cpu_instruction_sets())
def isa(request):
    with instructions(request.param) as name:
        yield name


def check(call, isa, *expected):
    """Only kernels of this instruction set ran, and the expected ones are among them."""
    kernels = set(call.check("cpu")) - {"copy_gradient"}
    build = "fp64" if call.dtype == torch.float64 else isa
    assert all(kernel.startswith(f"{build}_") for kernel in kernels)
    assert {f"{build}_{kernel}" for kernel in expected} <= kernels


@settings(max_examples=100)
@given(call=prefills() | updates() | splits())
def test_random_calls(isa, call):
    check(call, isa)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "fusion", [{"residual": True}, {"activation": None, "bias": False}, {"gated": True}], ids=str
)
def test_every_option(isa, layout, dtype, fusion):
    states = {"initial_spare": 1, "final_spare": 0}
    call = Prefill(dim=37, seqlen=75, layout=layout, dtype=dtype, **states, **fusion)
    check(call, isa, *both_ways(layout), "channel_last_final_states")


def test_heads_around_vectors(isa):
    for head in (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33):
        parts = {"sizes": (2 * head, 5, head), "l2norm": (head, None, head), "dtype": torch.float32}
        check(Split(**parts, seqlen=5), isa, *both_ways("split"))
        check(SplitUpdate(**parts), isa, "split_forward")


def test_a_long_call_takes_its_heads_in_pieces(isa):
    """The scratch holds 128 channels of these: two heads and then one, or one larger head."""
    parts = {"sizes": (144, 130), "l2norm": (48, 130), "initial_spare": 0, "final_spare": 0}
    check(Split(batch=1, seqlen=2048, width=2, **parts), isa, *both_ways("split"))

    x, weight = randn(1, 274, 2048, layout="channel_last"), randn(274, 4)
    whole, start = (
        causal_conv.split_conv1d_fn(tokens, weight, sizes=(144, 130), l2norm=(48, 130))
        for tokens in (x, x[..., :5])
    )
    assert_same_bits(torch.cat(whole, 1)[..., :5], torch.cat(start, 1))


@pytest.mark.parametrize("edge", [16, 32, 48, 64, 96, 128, 1024, 4096])
def test_lengths_around_vectors_tiles_and_spans(isa, edge):
    for seqlen in range(edge - 3, edge + 5):
        call = Prefill(batch=1, dim=2, seqlen=seqlen, layout="channel_first")
        check(call, isa, *both_ways("channel_first"))


@pytest.mark.parametrize("edge", [12, 16, 32, 128, 256])
def test_channels_around_vectors_and_blocks(isa, edge):
    for dim in range(edge - 2, edge + 3):
        check(Prefill(dim=dim, seqlen=18 + dim % 17), isa, *both_ways("channel_last"))


@each_layout
@pytest.mark.parametrize(("width", "dilation"), [(33, 1), (300, 1), (3, 40), (3, 1100), (2, 5000)])
def test_long_reach(isa, layout, width, dilation):
    shape = {"batch": 1, "dim": 9, "seqlen": 2300, "width": width, "dilation": dilation}
    call = Prefill(**shape, layout=layout, dtype=torch.float32, initial_spare=0, final_spare=0)
    check(call, isa, *both_ways(layout))


def test_a_history_far_longer_than_the_sequence(isa):
    x, weight = randn(1, 8, 1100, layout="channel_last"), randn(8, 4096)
    assert_same_bits(causal_conv1d_fn(x, weight, dilation=500_000), x * weight[:, -1:])


@each_layout
@pytest.mark.parametrize(
    "packing",
    [
        {"cu_seqlens": [2, 3, 3, 1022, 1025, 2078, 2081, 4100]},
        {"seq_idx": [0] * 1023 + [1, 0, -1, 0] + [2] * 1052 + [3, 2] + [-1] * 5 + [3] * 2024},
    ],
    ids=["cu_seqlens", "seq_idx"],
)
def test_packing_across_tiles_and_spans(isa, layout, packing):
    call = Prefill(batch=1, seqlen=4110, layout=layout, initial_spare=0, final_spare=0, **packing)
    check(call, isa, *both_ways(layout))


@each_tuned_dtype
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last", "time_slice"])
def test_decode_is_one_pass(isa, state_layout, dtype):
    for width, spare in [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (4, 0), (4, 1), (5, 0), (8, 2)]:
        shape = {"dim": 160 + width % 2, "width": width, "state_spare": spare}
        call = Update(**shape, state_layout=state_layout, dtype=dtype, gated=width == 3)
        assert call.check("cpu") == [f"{isa}_channel_last_step"]


@each_layout
@pytest.mark.parametrize("filter_order", [None, *FILTER_ORDERS])
@pytest.mark.parametrize(
    ("dim", "heads", "seqlen", "width", "padding_l"),
    [(40, 4, 70, 3, 0), (300, 2, 45, 7, 3), (16, 2, 600, 31, 30), (18, 2, 13, 70, 9)],
)
def test_heads(isa, layout, filter_order, dim, heads, seqlen, width, padding_l):
    shape = {"dim": dim, "heads": heads, "seqlen": seqlen, "width": width, "padding_l": padding_l}
    call = HeadCall(**shape, layout=layout, filter_order=filter_order, dtype=torch.float32)
    check(call, isa, *both_ways(f"{layout}_dynamic" if filter_order else layout))


def through_filter(x, weight=1.0, activation=None):
    """One tap over a flat tensor."""
    return causal_conv1d_fn(x[None, None], torch.tensor([[weight]]), activation=activation)[0, 0]


@each_half_dtype
@pytest.mark.parametrize("weight", [1.0, 0.5, 1.5, 1.0004883, 1.00390625, 2.0**-13, 700.1])
def test_every_16_bit_value_rounds_as_in_torch(isa, dtype, weight):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    expected = (x.float() * weight).to(dtype)
    torch.testing.assert_close(through_filter(x, weight), expected, rtol=0, atol=0, equal_nan=True)


def test_silu_keeps_its_precision_in_both_tails(isa):
    z = torch.linspace(-87, 100, 200_001)
    exact = z.double() * z.double().sigmoid()
    error = (through_filter(z, activation="silu") - exact).abs()
    assert (error <= exact.abs() * (4 + z.abs()) * 2.0**-23).all()

    extremes = torch.tensor([-3e38, -1e4, -89, 1e4, 3e38, torch.inf, -torch.inf, torch.nan])
    expected = torch.tensor([0, 0, 0, 1e4, 3e38, torch.inf, torch.nan, torch.nan])
    got = through_filter(extremes, activation="silu")
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@each_layout
@pytest.mark.parametrize("at", [0, 15, 31, 32, 65, 68])
def test_a_nan_reaches_only_what_reads_it(isa, layout, at):
    x = randn(2, 19, 69, layout=layout)
    x[0, 7, at] = torch.nan
    weight = randn(19, 4).requires_grad_()
    y = causal_conv1d_fn(x, weight)
    (dweight,) = torch.autograd.grad(y, weight, torch.ones_like(y))
    assert y.isnan().nonzero().tolist() == [[0, 7, t] for t in range(at, min(at + 4, 69))]
    assert dweight.isnan().nonzero().tolist() == [[7, k] for k in range(4) if at + 3 - k < 69]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [4, 19])
def test_a_token_has_the_same_bits_on_every_path(isa, dtype, width):
    x = randn(1, 35, 90, dtype=dtype)
    filters = {"weight": randn(35, width), "bias": randn(35), "activation": "silu"}
    expected = causal_conv1d_fn(x, **filters)
    for layout in ("channel_last", "odd_pitch", "batch_innermost"):
        assert_same_bits(causal_conv1d_fn(lay_out(x, layout), **filters), expected)

    packed = torch.cat([x[..., :5], x], dim=2)
    ids = (torch.arange(95) >= 5).int()[None]
    for packing in ({"cu_seqlens": torch.tensor([0, 5, 95])}, {"seq_idx": ids}):
        assert_same_bits(causal_conv1d_fn(packed, **filters, **packing)[..., 5:], expected)

    state = torch.zeros(1, 35, width, dtype=dtype)
    cuts = pairwise([0, 1, 2, 5, 6, 40, 41, 90])
    chunks = [causal_conv1d_update(x[..., a:b], state, **filters) for a, b in cuts]
    assert_same_bits(torch.cat(chunks, dim=2), expected)


def test_sets_with_fma_give_the_same_outputs():
    fused = [name for name in _C.cpu_instruction_sets() if name not in ("sse2", "portable")]
    if len(fused) < 2:
        pytest.skip("needs AVX-512")
    x, weight, outputs = randn(2, 37, 300), randn(37, 4), []
    for name in fused:
        with instructions(name):
            outputs.append(causal_conv1d_fn(x, weight, activation="silu"))
    assert_same_bits(*outputs)


@each_layout
@pytest.mark.parametrize(
    ("function", "weight_shape"),
    [
        (causal_conv1d_fn, (144, 4)),
        (causal_conv.lightconv1d, (4, 9)),
        (causal_conv.dynamicconv1d, (3, 4, 5, 1500)),
    ],
    ids=["causal", "light", "dynamic"],
)
def test_results_do_not_depend_on_the_threads(isa, layout, function, weight_shape):
    x, dy = (randn(3, 144, 1500, layout=layout) for _ in "xy")
    leaves = [tensor.requires_grad_() for tensor in (x, randn(*weight_shape), randn(144))]

    def results(threads):
        with setting(torch.get_num_threads, torch.set_num_threads, threads):
            y = function(*leaves)
            return y, *torch.autograd.grad(y, leaves, dy)

    expected = results(1)
    for threads in (2, 3, 7):
        for pair in zip(results(threads), expected, strict=True):
            assert_same_bits(*pair)


def test_the_widest_set_of_the_processor_is_there():
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    if "sse2" not in flags:
        pytest.skip("needs Linux on x86-64")
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    expected = "avx512" if avx512 <= flags else "avx2" if avx2 <= flags else "sse2"
    assert _C.cpu_instruction_sets()[-1] == expected


def test_an_unknown_set_is_refused():
    before = _C.cpu_instruction_set()
    with pytest.raises(ValueError, match=rf"CAUSAL_CONV_CPU.*{before}.*got 'mmx'"):
        _C.use_cpu_instruction_set("mmx")
    assert _C.cpu_instruction_set() == before


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True).split()


@pytest.mark.parametrize("override", ["", _C.cpu_instruction_sets()[0]])
def test_the_environment_chooses_the_set(override):
    script = "import causal_conv; print(causal_conv._runtime.extension._C.cpu_instruction_set())"
    expected = override or _C.cpu_instruction_sets()[-1]
    assert run_python(script, CAUSAL_CONV_CPU=override) == [expected]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_prefill_starts_torchs_threads_and_a_small_decode_step_does_not():
    script = """
import os, torch, causal_conv
torch.set_num_threads(1)
x, state, weight = torch.ones(1, 4096, 64), torch.ones(1, 4096, 4), torch.ones(4096, 4)
torch.set_num_threads(3)
before = len(os.listdir("/proc/self/task"))
causal_conv.causal_conv1d_update(x[..., 0], state, weight)
print(len(os.listdir("/proc/self/task")) - before)
causal_conv.causal_conv1d_fn(x, weight)
print(len(os.listdir("/proc/self/task")) - before)
"""
    after_decode, after_prefill = map(int, run_python(script))
    assert after_decode == 0 < after_prefill
