"""The wide GPU kernels run above width 8, with every option, and are right across their tiles.

The CPU takes the same calls, with no claim about its kernels.
"""

import pytest
import torch
from support import randn
from support.calls import Prefill
from support.head_calls import HeadCall
from support.wide_calls import FUSIONS, MIXED, check, dim_for, each_core, each_fusion, each_layout

from causal_conv import causal_conv1d_fn


@each_layout
@each_core
@pytest.mark.parametrize("width", [9, 17, 18, 41, 42, 73, 74, 137, 138, 146, 256])
def test_widths_around_each_class(device, width, dtype, layout):
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 280, "width": width}
    check(Prefill(**sizes, layout=layout, dtype=dtype, activation=None), device)


@each_layout
@each_core
@pytest.mark.parametrize(
    ("width", "padding_l"), [(9, 0), (15, 7), (31, 15), (40, 1), (256, 1), (256, 254), (301, 150)]
)
def test_any_padding_with_shared_filters(device, width, padding_l, dtype, layout):
    dtype = torch.float16 if dtype == torch.bfloat16 else dtype
    call = HeadCall(
        batch=1,
        dim=8,
        seqlen=200,
        heads=1 + width % 2,
        width=width,
        padding_l=padding_l,
        layout=layout,
        dtype=dtype,
    )
    check(call, device)


@each_core
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("channel_first", (9, 5, 48)),
        ("channel_first", (3, 3, 197)),
        ("channel_first", (2, 1, 2053)),
        ("mamba", (2, 3, 250)),
        ("time_slice", (2, 3, 251)),
        ("batch_innermost", (3, 3, 70)),
        ("batch_innermost", (3, 9, 30)),
        ("megatron", (7, 40, 48)),
        ("odd_pitch", (2, 13, 130)),
        ("channel_last", (2, 20, 130)),
        ("channel_last", (20, 8, 1)),
    ],
)
def test_layouts_and_short_rows(device, layout, shape, dtype):
    sizes = dict(zip(("batch", "dim", "seqlen"), shape, strict=True))
    check(Prefill(**sizes, width=15, layout=layout, dtype=dtype, activation=None), device)


@pytest.mark.not_emulated
@each_layout
@each_core
@pytest.mark.parametrize("width", [15, 127])
def test_large_inputs(gpu, width, dtype, layout):
    """Only these are large enough for each block to walk over many tiles."""
    x, dy = (randn(5, 2048, 4099, dtype=dtype, device=gpu, layout=layout) for _ in "xy")
    weight, bias = (randn(2048, *rest, dtype=dtype, device=gpu) for rest in ((width,), ()))
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    wide = [tensor.detach().double().requires_grad_() for tensor in leaves]
    y = causal_conv1d_fn(*leaves)
    exact = torch.conv1d(wide[0], wide[1][:, None], wide[2], padding=width - 1, groups=2048)
    exact = exact[..., :4099]
    ours = (y, *torch.autograd.grad(y, leaves, dy))
    theirs = (exact, *torch.autograd.grad(exact, wide, dy.double()))
    for got, expected in zip(ours, theirs, strict=True):
        noise = 1e-4 * expected.std().item()
        torch.testing.assert_close(got.double(), expected, rtol=torch.finfo(dtype).eps, atol=noise)


@each_layout
@each_core
@each_fusion
@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "seqlen": 70, "initial_spare": 0, "final_spare": 0},
        {"batch": 2, "seqlen": 5, "initial_spare": 30, "final_spare": 9, "dilation": 2},
        {"cu_seqlens": [2, 3, 3, 5, 64, 130, 141]},
        {"cu_seqlens": [0, 4, 4, 77, 150], "initial_spare": 1, "final_spare": 0, "dilation": 3},
        {"cu_seqlens": [1, 4, 149], "initial_spare": 1, "final_spare": 0, "dilation": 3},
        {"seq_idx": [0] * 15 + [1, 0, -1, 0] + [2] * 90 + [-1] * 5 + [3] * 34 + [4, 3]},
        {"seq_idx": [4] + [1] * 7 + [-1] * 9 + [1] * 6 + [0, 9, 2] + [3] * 124, "initial_spare": 1},
        {"seq_idx": [0] * 70 + [1] * 75 + [2] * 5, "final_spare": 2, "dilation": 3},
        {"seq_idx": [5] * 3 + [1, 5] * 9 + [7] * 129, "initial_spare": 0, "final_spare": 0},
        {"seq_idx": [-1] * 3 + [0] * 47 + [1] * 100, "initial_spare": 2, "dilation": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_option(device, options, fusion, dtype, layout):
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 150, "width": 12}
    cores = MIXED if fusion == FUSIONS["gated"] and dtype == torch.bfloat16 else None
    check(Prefill(**sizes | options, layout=layout, dtype=dtype, **fusion), device, cores)


@each_layout
@each_core
@pytest.mark.parametrize(
    "lengths_and_ids",
    [
        pytest.param([(150, 0), (68, 1), (232, 0), (150, 2)], id="an id returns within reach"),
        pytest.param([(150, 0), (69, 1), (231, 0), (150, 2)], id="an id returns out of reach"),
        pytest.param([(99, 0), (68, -1), (99, 1), (69, -1), (265, 2)], id="padding as a gap"),
        pytest.param([(5, i) for i in range(120)], id="gaps that fill the tables"),
        pytest.param([(1, i) for i in range(600)], id="gaps that have no room"),
    ],
)
def test_documents_across_tiles(device, lengths_and_ids, dtype, layout):
    seq_idx = [document for length, document in lengths_and_ids for _ in range(length)]
    sizes = {"batch": 1, "dim": dim_for(layout), "seqlen": 600, "width": 70}
    check(Prefill(**sizes, seq_idx=seq_idx, layout=layout, dtype=dtype, activation=None), device)


def test_documents_in_more_octets_than_the_warps_take_at_once(gpu_kernels):
    batch, seqlen = 3, 88001
    seq_idx = (torch.rand(batch * seqlen) < 0.01).cumsum(0).tolist()
    sizes = {"batch": batch, "dim": 1, "seqlen": seqlen, "width": 9}
    call = Prefill(**sizes, seq_idx=seq_idx, index_dtype=torch.int64, layout="channel_first")
    check(call, gpu_kernels)


@each_core
@each_fusion
@pytest.mark.parametrize("state_layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize("dim", [8, 12, 13])
def test_states_in_packs_halves_and_elements(device, dim, state_layout, fusion, dtype):
    sizes = {"batch": 2, "dim": dim, "seqlen": 131, "width": 20, "initial_spare": 1}
    cores = MIXED if fusion == FUSIONS["gated"] and dtype == torch.bfloat16 else None
    layouts = {"layout": "channel_last", "state_layout": state_layout}
    check(Prefill(**sizes, **layouts, dtype=dtype, **fusion), device, cores)


@each_core
@pytest.mark.parametrize("width", [257, 258, 263, 264, 265, 513, 520, 800])
def test_long_filters_around_their_sections(device, width, dtype):
    layout = ("channel_first", "channel_last")[width % 2]
    sizes = {"batch": 1, "dim": 2, "seqlen": 1100, "width": width}
    check(Prefill(**sizes, layout=layout, dtype=dtype, activation=None), device)


@each_core
@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "initial_spare": 0, "final_spare": 1},
        {"cu_seqlens": [2, 3, 500, 640], "dilation": 2, "residual": True},
        {"seq_idx": [0] * 340 + [-1] * 10 + [1] * 300},
        {"weight_dtype": torch.float32, "activation": None},
    ],
    ids=lambda options: "-".join(options),
)
def test_long_filters_with_options(device, options, dtype):
    sizes = {"batch": 1, "dim": 2, "seqlen": 650, "width": 300}
    check(Prefill(**sizes | options, layout="channel_first", dtype=dtype), device)


@each_core
@pytest.mark.parametrize(
    "options",
    [
        {"batch": 3, "seqlen": 523},
        {"batch": 2, "seqlen": 90, "initial_spare": 300, "final_spare": 0},
        {"cu_seqlens": [0, 1, 1, 9, 690]},
        {"cu_seqlens": [3, 40, 700], "initial_spare": 0},
        {"seq_idx": [0] * 2 + [1] * 600 + [-1] * 8 + [2] * 90},
        {"seq_idx": [0] * 300 + [1] * 10 + [0] * 390},
    ],
    ids=lambda options: "-".join(options),
)
def test_long_filters_that_meet_mostly_padding(device, options, dtype):
    sizes = {"batch": 1, "dim": 1, "seqlen": 700, "width": 1300}
    check(Prefill(**sizes | options, layout="channel_first", dtype=dtype, activation=None), device)


@each_core
@pytest.mark.parametrize("padding_l", [0, 700, 1299])
def test_long_filters_with_any_padding(device, padding_l, dtype):
    sizes = {"batch": 2, "dim": 2, "heads": 1, "seqlen": 300, "width": 1300}
    check(HeadCall(**sizes, padding_l=padding_l, layout="channel_first", dtype=dtype), device)


@each_core
@each_fusion
def test_long_filters_run_on_channel_first_copies(gpu_kernels, fusion, dtype):
    call = Prefill(dim=9, seqlen=67, width=257, layout="channel_last", dtype=dtype, **fusion)
    cores = MIXED if fusion == FUSIONS["gated"] and dtype == torch.bfloat16 else None
    assert "transpose" in check(call, gpu_kernels, cores)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "initial_spare": 1, "final_spare": 0},
        {"cu_seqlens": [2, 3, 120], "dilation": 2},
        {"seq_idx": [-1] * 3 + [0] * 70 + [-1] * 10 + [1] * 47},
        {"layout": "odd_pitch", "dim": 66, "seqlen": 5},
    ],
    ids=lambda options: "-".join(options),
)
def test_copies_keep_padding_and_states(gpu_kernels, options):
    sizes = {"batch": 1, "dim": 8, "seqlen": 130, "width": 257, "layout": "channel_last"}
    call = Prefill(**sizes | options, dtype=torch.float16, activation=None)
    assert "transpose" in check(call, gpu_kernels)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(torch.float16, None), (torch.bfloat16, torch.float32), (torch.float32, None)],
)
def test_the_widest_filter(gpu_kernels, dtype, weight_dtype):
    sizes = {"batch": 1, "dim": 1, "seqlen": 4200, "width": 4096}
    call = Prefill(**sizes, dtype=dtype, weight_dtype=weight_dtype, activation=None)
    check(call, gpu_kernels)
