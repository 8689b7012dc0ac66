"""The tuned GPU kernels of dynamic convolution run where they should, and are right at their edges.

The CPU takes the same calls, with no claim about its kernels.
"""

from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st
from support import TUNED_DTYPES, assert_same_bits, has_tensor_cores, runs_gpu_kernels
from support.guards import guarded_allocations
from support.head_calls import FILTER_ORDERS, HeadCall
from support.strategies import check_calls, head_calls

from causal_conv import dynamicconv1d

HALVES = TUNED_DTYPES[:2]
STATES = {"initial_spare": 0, "final_spare": 0}

each_layout = pytest.mark.parametrize("layout", ["megatron", "channel_first"])


def check(call, device, family="banded"):
    kernels = call.check(device)
    if family == "light":
        assert ("banded_dynamic_backward" in kernels) == (
            runs_gpu_kernels(device) and has_tensor_cores()
        )
        return
    is_fragmented = call.cu_seqlens and call.seqlen < 4 * (len(call.cu_seqlens) - 1)
    if family == "banded" and not is_fragmented and runs_gpu_kernels(device) and has_tensor_cores():
        parts = ["short_forward" if call.width <= 8 else "forward", "backward"]
        if call.initial_spare is not None and call.states(call.initial_spare, "cpu").numel():
            parts.append("dinitial")
    else:
        family, parts = family.replace("banded", "strided"), ("forward", "dx", "dweight")
    expected = {f"{family}_dynamic_{part}" for part in parts}
    assert expected <= set(kernels) or (kernels and not runs_gpu_kernels(device))


@each_layout
@pytest.mark.parametrize("width", [1, 7, 8, 9, 17, 32, 33, 65])
def test_every_alignment_of_the_window(device, width, layout):
    for padding_l in {*range(min(width, 9)), width - 1}:
        sizes = {"batch": 1, "dim": 8, "heads": 1, "seqlen": 72, "padding_l": padding_l}
        check(HeadCall(**sizes, width=width, layout=layout, filter_order="fairseq"), device)


@pytest.mark.parametrize("width", [7, 12])
@pytest.mark.parametrize("order", FILTER_ORDERS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_filters_of_any_strides_and_in_fp32(device, dtype, order, width):
    for weight_dtype in (dtype, torch.float32):
        dtypes = {"dtype": dtype, "weight_dtype": weight_dtype}
        check(HeadCall(seqlen=19, width=width, filter_order=order, **dtypes), device)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_fp32_taps_keep_their_last_bits(device, dtype):
    """Two taps cancel but for bits that neither 16 bits nor TF32 can hold."""
    call = HeadCall(width=12, dtype=dtype, weight_dtype=torch.float32, filter_order="fairseq")
    x, weight, _, _ = call.inputs(device)
    weight.zero_()
    weight[:, :, -1], weight[:, :, -2] = 1 + 2**-12 + 2**-19, -1 - 2**-12
    assert (dynamicconv1d(x.fill_(1024), weight)[..., 1:] == 2**-9).all()
    if dtype == torch.bfloat16:
        weight.zero_()[:, :, -1] = torch.finfo(torch.float32).max
        assert (dynamicconv1d(x.fill_(2**-100), weight) == 2**28).all()


@pytest.mark.parametrize("width", [4, 12])
def test_a_bad_tap_beyond_its_document_spoils_only_its_output(device, width):
    x, weight, _, _ = HeadCall(batch=1, width=width, filter_order="fairseq").inputs(device)
    weight[0, 0, 0, 10] = torch.nan
    y = dynamicconv1d(x, weight, seq_idx=(torch.arange(37, device=device) >= 10).int()[None])
    assert y.isnan().nonzero().tolist() == [[0, c, 10] for c in range(8)]


@each_layout
@pytest.mark.parametrize(("dim", "heads"), [(8, 1), (27, 3), (64, 2), (64, 1), (144, 2), (131, 1)])
def test_heads_around_a_tile(device, dim, heads, layout):
    for width in (4, 35):
        call = HeadCall(batch=1, dim=dim, heads=heads, seqlen=24, width=width, **STATES)
        check(replace(call, layout=layout, filter_order="fairseq"), device)


@each_layout
@pytest.mark.parametrize("seqlen", [1, 7, 17, 64, 65, 131])
def test_any_length(device, seqlen, layout):
    call = HeadCall(seqlen=seqlen, width=15, layout=layout, filter_order="fairseq")
    check(call, device)
    check(replace(call, **STATES), device)


@each_layout
@pytest.mark.parametrize("width", [5, 12])
def test_a_block_takes_several_heads(device, width, layout):
    """That needs far more tiles than the GPU has room for. The last block has fewer heads."""
    rows = 1 if device == "cpu" else 140
    call = HeadCall(
        batch=rows, dim=8 * 31, heads=31, seqlen=8, width=width, layout=layout, **STATES
    )
    call = replace(call, filter_order="fairseq")
    check(call, device)
    check(replace(call, seq_idx=[0, 0, 0, 1, 1, 1, 1, -1] * rows), device)
    check(replace(call, batch=1, seqlen=64 * rows, cu_seqlens=[2, 30, 30, 64 * rows - 3]), device)


@each_layout
@pytest.mark.parametrize(("width", "spare"), [(2, 0), (31, 27), (31, 100), (70, 0)])
def test_the_gradient_of_a_long_state(device, width, spare, layout):
    states = {"initial_spare": spare, "final_spare": spare + 1, "state_layout": layout}
    call = HeadCall(seqlen=24, width=width, layout=layout, filter_order="fairseq", **states)
    check(call, device)
    check(replace(call, seq_idx=[-1] * 27 + [0] * 9 + [1] * 10 + [-1] * 2), device)
    check(replace(call, batch=1, cu_seqlens=[1, 1, 4, 23]), device)


@pytest.mark.parametrize(
    "options",
    [
        {"width": 9, "seqlen": 120, "padding_l": 0, "bias": False},
        {"width": 32, "padding_l": 15, "dim": 120, "heads": 1},
        {"dtype": torch.float16, "weight_dtype": torch.float32, "layout": "channel_last"},
        {"seqlen": 16, **STATES},
        {"batch": 1, "seq_idx": [t // 29 - (t < 2) for t in range(70)], **STATES},
        {"batch": 1, "dim": 48, "heads": 1, "seqlen": 520, "cu_seqlens": [3, 70, 515], **STATES},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_light_filter_is_a_band_that_repeats(device, options):
    check(HeadCall(**{"dim": 128, "seqlen": 70, "width": 31, **options}), device, "light")


def test_any_mix_of_packing_states_and_layouts(device, round_number):
    calls = head_calls(
        batch=st.integers(1, 2),
        dim=st.sampled_from([8, 9, 16, 72]),
        seqlen=st.sampled_from([8, 64, 136]) | st.integers(1, 140),
        filter_order=st.sampled_from(list(FILTER_ORDERS)),
        dtype=st.sampled_from(HALVES),
        weight_dtype=st.sampled_from([None, torch.float32]),
        state_dtype=st.none(),
    )
    check_calls(calls, 60, round_number, lambda call: check(call, device))


@pytest.mark.parametrize("order", FILTER_ORDERS)
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"dim": 6, "width": 9, "padding_l": 3},
        {"dim": 7, "heads": 7, "width": 4, "weight_dtype": torch.float32, **STATES},
        {"layout": "channel_first", "seqlen": 133, "dim": 6, "width": 7},
        {"layout": "odd_pitch", "seqlen": 3, "dim": 14, "width": 5, "padding_l": 0},
        {"dim": 6, "batch": 1, "padding_l": 2, "cu_seqlens": [1, 3, 3, 20, 35]},
        {"dim": 6, "batch": 1, "seq_idx": [t // 13 - (t < 2) for t in range(37)], **STATES},
    ],
    ids=str,
)
def test_narrow_heads(device, options, dtype, order):
    check(HeadCall(**options, dtype=dtype, filter_order=order), device, "strided")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32},
        {"dtype": torch.float32, "dim": 136, "seqlen": 9, "padding_l": 2},
        {"dtype": torch.float32, "dim": 48, "heads": 3, "batch": 1, "width": 19, **STATES},
        {"dtype": torch.float32, "dim": 27, "heads": 3, "batch": 1, "cu_seqlens": [1, 5, 35]},
        {"state_dtype": torch.float32, "dim": 32, **STATES},
    ],
    ids=str,
)
def test_fp32_inputs(device, options):
    check(HeadCall(**options, filter_order="fairseq"), device, "strided")


@pytest.mark.parametrize(
    "options", [{"weight_dtype": torch.float16}, {"dtype": torch.float64}], ids=str
)
def test_the_rest_takes_the_generic_kernels(device, options):
    check(HeadCall(**options, **STATES, filter_order="contiguous"), device, "generic")


@each_layout
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("seqlen", "width"), [(72, 5), (41, 11), (72, 35)])
def test_a_bad_value_changes_only_its_windows(device, layout, seqlen, width, bad):
    call = HeadCall(seqlen=seqlen, width=width, layout=layout, filter_order="fairseq")
    x, weight, bias, dy = call.inputs(device)
    ids = (torch.arange(seqlen, device=device) >= 40).int().expand(2, -1)

    def run():
        y = dynamicconv1d(x.requires_grad_(), weight.requires_grad_(), bias, seq_idx=ids)
        return y.detach(), *torch.autograd.grad(y, (x, weight), dy)

    clean = run()
    x.data[1, 3, 37], dy[0, 9, 20] = bad, bad
    y, dx, dweight = run()
    readers = torch.arange(37, 40)
    spoiled = [
        (y, [(1, 3, readers)]),
        (dx, [(0, 9, slice(max(21 - width, 0), 21))]),
        (dweight, [(1, 0, width - 1 + 37 - readers, readers), (0, 1, slice(-21, None), 20)]),
    ]
    dweight[0, 1, :-21, 20] = clean[2][0, 1, :-21, 20]  # An Inf times the zeros before a row.
    for (result, places), expected in zip(spoiled, clean, strict=True):
        for place in places:
            assert not result[place].isfinite().any()
            result[place] = expected[place]
        assert_same_bits(result, expected)


@pytest.mark.parametrize("dim", [32, 6])
@pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
def test_a_short_filter_has_the_same_bits_in_any_chunk_and_layout(device, dtype, dim):
    call = HeadCall(dim=dim, seqlen=72, width=8, dtype=dtype, filter_order="fairseq")
    x, weight, bias, _ = call.inputs(device)
    whole = dynamicconv1d(x, weight, bias)
    assert_same_bits(dynamicconv1d(x.contiguous(), weight, bias), whole)
    states, chunks = x.new_zeros(2, dim, 7), []
    for tokens in (slice(0, 3), slice(3, 4), slice(4, 72)):
        in_place = {"initial_states": states, "final_states_out": states}
        chunks.append(dynamicconv1d(x[..., tokens], weight[..., tokens], bias, **in_place))
    assert_same_bits(torch.cat(chunks, 2), whole)

    bounds = torch.tensor([0, 5, 72], device=device)
    packed = dynamicconv1d(x[:1], weight[:1], bias, cu_seqlens=bounds)
    assert_same_bits(packed[..., 5:], dynamicconv1d(x[:1, :, 5:], weight[:1, ..., 5:], bias))


@each_layout
@pytest.mark.parametrize("dim", [16, 6])
@pytest.mark.parametrize("bounds", [[70, 3, 136, 9], [-5, 2**40, 50, -(2**40)], [0, 500, 500, 20]])
def test_wild_boundaries_reach_no_other_memory(gpu_kernels, bounds, dim, layout):
    call = HeadCall(batch=1, dim=dim, seqlen=136, width=35, layout=layout, cu_seqlens=bounds)
    *inputs, dy = replace(call, filter_order="fairseq").inputs(gpu_kernels)
    inputs = [tensor.requires_grad_() for tensor in (*inputs, call.states(0, gpu_kernels))]
    keywords = {"cu_seqlens": torch.tensor(bounds, device=gpu_kernels), "return_final_states": True}
    with guarded_allocations():
        y, states = dynamicconv1d(*inputs[:3], initial_states=inputs[3], **keywords)
        gradients = torch.autograd.grad((y, states), inputs, (dy, states.detach()))
    assert all(result.isfinite().all() for result in (y, states, *gradients))
