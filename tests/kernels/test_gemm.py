"""Each route of the GEMM family gives torch's fp64 values, and is the one that runs."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import (
    EMULATED,
    TUNED_DTYPES,
    assert_same_bits,
    has_tensor_cores,
    kernels_run,
    with_gradients,
)
from support.conv_calls import Conv, arrange, has_tma, has_wgmma, tf32
from support.guards import guarded_allocations

import causal_conv

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
every_dtype = pytest.mark.parametrize("dtype", TUNED_DTYPES, ids=str)
narrow_dtypes = pytest.mark.parametrize("dtype", TUNED_DTYPES[:2], ids=str)


def units(dtype, allow_tf32=False):
    """What a matrix product must run on. It follows from the device and the build alone."""
    if dtype == torch.float32:
        return "tf32" if allow_tf32 and has_tensor_cores() else "fma"
    return "wgmma" if has_wgmma() else "mma" if has_tensor_cores() else "fma"


def products(kernels):
    return [name for name in kernels if name.startswith("gemm")]


def loaders(kernels):
    return [re.search(r"_\d+_(\w+)", name)[1] for name in products(kernels)]


@pytest.fixture
def with_tma(gpu_kernels):
    if not has_tma():
        pytest.skip("needs Hopper, or the emulator with tensor cores")
    return gpu_kernels


@pytest.mark.parametrize(
    ("dtype", "allow_tf32"), [*((d, False) for d in TUNED_DTYPES), (torch.float32, True)], ids=str
)
@pytest.mark.parametrize(
    ("layout", "loader"), [("contiguous", "gather"), ("channels_last", "copy")]
)
@pytest.mark.parametrize(("filters", "width"), [(16, 16), (40, 64), (120, 128)])
def test_a_blocks_own_loads(gpu_kernels, dtype, allow_tf32, layout, loader, filters, width):
    """Ragged tiles, and more steps than shared memory holds. TMA takes no taps of one chunk."""
    batch = 2 if EMULATED else 200  # enough tiles that the launcher keeps them wide
    taps = (5, 5 if filters == 16 else 1)
    call = Conv((batch, 16 // dtype.itemsize, 6, 12), filters, taps, padding="same", dtype=dtype)
    kernels = replace(call, layout=layout, tf32=allow_tf32).check(gpu_kernels)
    on = units(dtype, allow_tf32)
    assert kernels[:-1] == [
        "pack_filters",
        f"gemm_{on}_{width}_{loader}",
        *(["store_rows"] if layout == "contiguous" else []),
        f"gemm_weight_gradient_{on}_{width}_{loader}",
        "reduce_weight_gradient",
        "pack_filters",
    ]


# The axes differ in every option, so that a tensor map with two of them exchanged is caught.
BY_TMA = {
    "1-D": Conv((3, 80, 70), 48, (3,), 1, 9, 4),
    "1-D at stride 8": Conv((2, 16, 131), 16, (10,), 8, 2),
    "2-D": Conv((3, 32, 9, 13), 48, (2, 3), (1, 2), (2, 1), (3, 1)),
    "3-D": Conv((2, 16, 5, 6, 9), 16, (2, 1, 3), (1, 1, 2), (0, 1, 2), (2, 1, 1)),
    "grouped": Conv((2, 96, 5, 7), 96, (2, 2), padding="same", groups=2),
}


@every_dtype
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced_channels_last"])
@pytest.mark.parametrize("call", BY_TMA.values(), ids=BY_TMA)
def test_tma(with_tma, dtype, layout, call):
    kernels = replace(call, dtype=dtype, layout=layout, weight_layout=layout, tf32=True).check(
        with_tma
    )
    assert kernels.count("store_rows") == (
        0 if layout == "channels_last" else 3 - (dtype.itemsize == 4)
    )
    forward, of_weight, *of_input = loaders(kernels)
    assert {forward, *of_input} == {"tma"}
    assert (of_weight == "tma") == (dtype != torch.float32)


# One sample has three tiles or more for each of the emulator's multiprocessors.
IN_LINES = {
    "1-D": Conv((1, 48, 944), 24, (7,), 1, 27, 9),
    "1-D without padding": Conv((1, 16, 1010), 64, (5,)),
    "one filter": Conv((1, 16, 1008), 1, (3,), padding=1),
    "two slabs": Conv((1, 96, 1008), 96, (3,), padding=1),
    "2-D": Conv((1, 32, 19, 88), 24, (2, 3), (2, 1), (2, 1), (3, 1)),
    "3-D": Conv((1, 16, 5, 1, 74), 3, (2, 1, 4), padding=(0, 1, 2)),
    "grouped": Conv((1, 96, 9, 104), 64, (2, 3), padding=(0, 1), groups=2),
}


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float16, "contiguous"), *((dtype, "channels_last") for dtype in TUNED_DTYPES[::2])],
    ids=str,
)
@pytest.mark.parametrize("call", IN_LINES.values(), ids=IN_LINES)
def test_the_taps_of_a_row_share_a_line(with_tma, dtype, layout, call):
    """Small integers make every sum exact."""
    shape = (1 if EMULATED else 99, *call.input[1:])
    if EMULATED and shape[1] * dtype.itemsize > 128 * call.groups:
        pytest.skip("the emulator has too little shared memory for lines of two slabs")
    tensors, _ = replace(call, input=shape, dtype=dtype, layout=layout).tensors(with_tma)
    for tensor in tensors:
        tensor.round_()
    with tf32(True), guarded_allocations(), kernels_run() as kernels:
        y = call.function()(*tensors)
    assert torch.equal(y.cpu(), call.function(F)(*(t.cpu().double() for t in tensors)).to(dtype))
    # Planes would then leave without TMA, which only a narrow tile can afford.
    if layout == "channels_last" or call.filters <= 32:
        assert loaders(kernels) == ["tma_lines"]


@every_dtype
@both_layouts
@pytest.mark.parametrize(
    "call",
    [
        Conv((2, 3, 3, 2, 9), 32, (3, 3, 3), (2, 1, 1), (1, 2, 1), (1, 2, 1)),
        Conv((1, 12, 3, 7), 64, (5, 4), padding="same", weight_layout="reversed"),
    ],
    ids=["video", "image"],
)
def test_few_channels_under_many_taps_are_stacked(with_tma, dtype, layout, call):
    kernels = replace(call, dtype=dtype, layout=layout, tf32=True).check(with_tma)
    assert kernels[:2] == ["stack_rows"] * 2
    assert "_tma" in kernels[2]


# The bundles do not divide these outputs, of which a sample fills the emulator's multiprocessors.
BUNDLED = {
    "video": Conv((1, 16, 5, 17, 126), 3, (3, 3, 3), padding=(0, 1, 1)),
    "image": Conv((1, 32, 43, 126), 4, (5, 3), (1, 1), (2, 1)),
    "pairs": Conv((1, 64, 15, 126), 16, (7, 3), padding=(3, 1)),
    "one filter": Conv((1, 16, 61, 250), 1, (4, 2), (1, 2), (3, 0)),
}


@every_dtype
@both_layouts
@pytest.mark.parametrize("call", BUNDLED.values(), ids=BUNDLED)
def test_the_rows_of_few_filters_run_in_bundles(with_tma, dtype, layout, call):
    """Small integers make every sum exact. The bundles' zeros must spread no NaN or Inf."""
    copies, shape = (1, call.input) if EMULATED else (35, (2, *call.input[1:]))
    tensors, _ = replace(call, input=shape, dtype=dtype, layout=layout).tensors(with_tma)
    x, weight, bias = (tensor.round_() for tensor in tensors)
    x[0, 3, ..., 7, 20], x[-1, 5, ..., -1, 90] = torch.nan, torch.inf
    with tf32(True), guarded_allocations(), kernels_run() as kernels:
        y = call.function()(torch.cat([x] * copies), weight, bias)
    assert kernels[-1] == "redo_nans"
    exact = call.function(F)(*(t.cpu().double() for t in tensors)).to(dtype)
    torch.testing.assert_close(y.cpu(), torch.cat([exact] * copies), rtol=0, atol=0, equal_nan=True)


@every_dtype
def test_bundles_give_the_bits_of_single_rows(with_tma, dtype):
    shape = (1 if EMULATED else 70, *BUNDLED["video"].input[1:])
    call = replace(BUNDLED["video"], input=shape, dtype=dtype, layout="channels_last")
    (x, weight, bias), _ = call.tensors(with_tma)
    with tf32(True), kernels_run() as kernels:
        whole, corner = (call.function()(part, weight, bias) for part in (x, x[:1, ..., :9]))
    assert kernels.count("redo_nans") == 1
    assert_same_bits(whole[:1, ..., :8].contiguous(), corner[..., :8].contiguous())


@pytest.mark.parametrize("batch", [1, 2])
def test_large_copies_are_made_in_slices(with_tma, batch):
    """Small integers make every sum exact. The strides are large, to keep the emulator quick."""
    shape = (batch, 16, 260, 131) if EMULATED else (batch, 16, 4100, 4099)
    x = torch.randint(-1, 2, shape, device=with_tma).half()
    weight = torch.randint(-1, 2, (16, 16, 3, 3), device=with_tma).half()
    bias = torch.randint(-9, 9, (16,), device=with_tma).half()
    options = {"stride": (8, 7) if EMULATED else 1, "padding": (2, 1)}
    dy = (torch.rand_like(F.conv2d(x.float(), weight.float(), **options)) < 0.01).half()
    dy *= torch.randint_like(dy, -1, 2)
    with kernels_run() as kernels:
        results = with_gradients(causal_conv.conv2d, (x, weight, bias), dy, **options)
    assert kernels.count("reduce_weight_gradient") >= 2 * batch
    first_of_backward = next(i for i, name in enumerate(kernels) if "weight_gradient" in name)
    assert len(products(kernels[:first_of_backward])) == 2 * batch
    exact = with_gradients(
        F.conv2d, [t.double() for t in (x, weight, bias)], dy.double(), **options
    )
    for got, expected in zip(results, exact, strict=True):
        assert torch.equal(got, expected.half())


def test_the_phases_of_a_large_gradient_run_in_slices(with_tma):
    shape = (1, 1040, 520) if EMULATED else (1, 1040, 260_000)
    x = torch.randint(-1, 2, shape, device=with_tma).half()
    weight = torch.randint(-1, 2, (1040, 2, 4), device=with_tma).half()
    with kernels_run() as kernels:
        y = causal_conv.conv_transpose1d(x, weight, stride=2, padding=1)
    assert len(products(kernels)) == 2
    assert torch.equal(y, F.conv_transpose1d(x.double(), weight.double(), None, 2, 1).half())


@every_dtype
def test_lines_give_the_bits_of_boxes(with_tma, dtype):
    call = Conv(
        (1 if EMULATED else 99, 32, 5, 250), 64, (2, 3), dtype=dtype, layout="channels_last"
    )
    (x, weight, bias), _ = call.tensors(with_tma)
    with tf32(True), kernels_run() as kernels:
        whole, corner = (call.function()(part, weight, bias) for part in (x, x[:1, :, :, :5]))
    assert loaders(kernels) == ["tma_lines", "tma"]
    assert_same_bits(whole[:1, :, :, :3].contiguous(), corner.contiguous())


@narrow_dtypes
@pytest.mark.parametrize(
    "call",
    [
        Conv((2, 16, 1, 200), 16, (1, 2), padding=(0, 129)),
        Conv((2, 16, 3, 2, 40), 16, (2, 1, 2), dilation=(1, 1, 32)),
        Conv((2, 16, 100), 16, (20,), 9),
    ],
    ids=["padding", "dilation", "stride"],
)
def test_what_no_tensor_map_holds(with_tma, dtype, call):
    call = replace(call, input=(*call.input[:2], *(max(n, 2) for n in call.input[2:])))
    assert loaders(replace(call, dtype=dtype, layout="channels_last").check(with_tma))[0] == "copy"


@narrow_dtypes
@pytest.mark.parametrize("filters", [24, 72])
@pytest.mark.parametrize("height", [5, 15])
def test_pointwise_reads_planes_as_they_are(gpu_kernels, dtype, filters, height):
    """TMA takes them unless its boxes of 64 pixels would be over a quarter empty."""
    batch = 3 if EMULATED else 300
    kernels = Conv((batch, 72, height, 8), filters, (1, 1), dtype=dtype).check(gpu_kernels)
    if has_tma() and height == 15:
        assert loaders(kernels) == ["tma_planes"] * 3
        assert not {"store_rows", "pack_filters"} & set(kernels)
    else:
        assert kernels[0] == f"gemm_{units(dtype)}_128_planes"


@pytest.mark.not_emulated
@every_dtype
@both_layouts
@pytest.mark.parametrize("taps", [(1, 1), (2, 2)])
@pytest.mark.parametrize("width", [32, 64, 128, 192, 256])
def test_every_width_of_tma(with_tma, dtype, layout, taps, width):
    """Each block takes several tiles, and so goes round its ring."""
    call = Conv((210, 144, 16, 15), width - 8, taps, padding="same", dtype=dtype, tf32=True)
    forward = products(replace(call, layout=layout).check(with_tma))[0]
    assert forward.startswith(f"gemm_{units(dtype, True)}_{width}_tma")


@every_dtype
@pytest.mark.parametrize("filters", [90, 96, 154, 160])
def test_tiles_that_end_within_a_slab(with_tma, dtype, filters):
    if EMULATED and filters > 128:
        pytest.skip("the emulator's widest tile has 128 filters")
    call = Conv(
        (1 if EMULATED else 99, 16, 1010), filters, (5,), dtype=dtype, layout="channels_last"
    )
    (x, weight, bias), _ = call.tensors(with_tma)
    with tf32(True), guarded_allocations(), kernels_run() as kernels:
        y, start = (call.function()(part, weight, bias) for part in (x, x[-1:, :, :20]))
    assert f"_{96 if filters <= 96 else 160}_tma" in products(kernels)[0]
    assert_same_bits(y[-1:, :, :16].contiguous(), start.contiguous())
    assert y.isfinite().all()


# The counts of samples are for a GPU, where each block then takes several tiles.
OUTPUTS = {
    "ragged slabs": (Conv((700, 16, 7, 9), 200, (1, 1), layout="channels_last"), True),
    "half a box": (Conv((900, 16, 7, 9), 24, (3, 3), padding=1, layout="channels_last"), True),
    "padded planes": (Conv((300, 24, 15, 8), 77, (1, 1)), True),
    "planes of few filters": (Conv((400, 16, 15, 8), 19, (1, 1)), True),
    "whole planes": (Conv((300, 16, 9, 25), 70, (2, 2)), True),
    "one ragged plane": (Conv((1, 16, 6, 9), 70, (2, 2)), True),
    "ragged planes": (Conv((2, 16, 6, 9), 70, (2, 2)), False),
    "ragged chunks": (Conv((2, 16, 7, 9), 20, (1, 1), layout="channels_last"), False),
}


@narrow_dtypes
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("call", "in_boxes"), OUTPUTS.values(), ids=OUTPUTS)
def test_tma_stores_a_plain_output(with_tma, dtype, bias, call, in_boxes):
    batch = min(call.input[0], 9) if EMULATED else call.input[0]
    call = replace(call, input=(batch, *call.input[1:]), dtype=dtype, bias=bias)
    forward = products(call.check(with_tma))[0]
    assert "_tma" in forward
    assert forward.endswith("[boxes]") == in_boxes


GRADIENTS = {
    "pointwise": (Conv((1, 200, 5, 8), 77, (1, 1)), True),
    "whole boxes": (Conv((1, 64, 6, 8), 264, (2, 2), weight_layout="channels_last"), True),
    "ragged taps": (Conv((1, 80, 6, 8), 24, (2, 2), weight_layout="channels_last"), False),
    "taps innermost": (Conv((1, 64, 6, 8), 24, (2, 2)), False),
}


@narrow_dtypes
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("call", "in_boxes"), GRADIENTS.values(), ids=GRADIENTS)
def test_tma_stores_a_weights_gradient_of_one_part(with_tma, dtype, bias, call, in_boxes):
    call = replace(call, dtype=dtype, bias=bias, layout="channels_last")
    of_weight = products(call.check(with_tma))[1]
    assert of_weight.endswith("_tma[boxes]" if in_boxes else "_tma")


@narrow_dtypes
@both_layouts
def test_the_weights_gradient_of_merged_groups_loads_by_tma(with_tma, dtype, layout):
    call = Conv((3, 128, 9, 10), 128, (3, 3), groups=8, dtype=dtype, layout=layout)
    assert loaders(call.check(with_tma))[1] == "tma"


@every_dtype
@both_layouts
@pytest.mark.parametrize(
    ("call", "launches"),
    [
        (Conv((2, 3, 17, 35), 16, (8, 16), (8, 16)), 1),
        (Conv((2, 8, 7, 9), 16, (2, 2), 2, 1), 1),
        (Conv((2, 1, 333), 18, (64,), 16, 32), 1),
        (Conv((2, 12, 45), 16, (16,), 8, 4), 1),
        (Conv((2, 2, 4, 5, 9), 16, (2, 3, 4), (2, 3, 4), (1, 0, 2)), 1),
        (Conv((2, 3, 14, 15), 16, (7, 7), 4, 3), 4),
        (Conv((2, 4, 30), 16, (3,), 5, 1), 1),
    ],
    ids=["patches", "padded patches", "STFT", "codec", "3-D", "ragged", "gaps"],
)
def test_phases_with_as_many_taps_share_a_launch(gpu_kernels, dtype, layout, call, launches):
    kernels = replace(call, dtype=dtype, layout=layout, tf32=True).check(gpu_kernels)
    assert len(products(kernels)) == 2 + launches


@both_layouts
def test_a_nan_in_dy_reaches_only_the_inputs_under_it(gpu_kernels, layout):
    call = Conv((2, 3, 14, 15), 16, (7, 7), 4, 3, layout=layout)
    (x, weight, bias), dy = call.tensors(gpu_kernels)
    dy[1, 5, 1, 2] = torch.nan
    dx = with_gradients(call.function(), (x, weight, bias), dy)[1]
    under = torch.zeros(x.shape, dtype=torch.bool)
    under[1, :, 1:8, 5:12] = True
    assert torch.equal(dx.isnan().cpu(), under)


@every_dtype
@both_layouts
@pytest.mark.parametrize(
    "call",
    [
        Conv((2, 40, 6, 8), 72, (1, 1)),
        Conv((2, 144, 3, 4), 16, (1, 2), groups=2, weight_layout="channels_last"),
        Conv((2, 48, 7, 5), 32, (3, 3), (2, 1), weight_layout="channels_last"),
    ],
    ids=["pointwise", "grouped", "strided"],
)
def test_a_weight_is_read_in_place_with_the_bits_of_its_repacking(gpu_kernels, dtype, layout, call):
    call = replace(call, dtype=dtype, layout=layout)
    kernels = call.check(gpu_kernels)
    assert "pack_filters" not in kernels[: kernels.index(products(kernels)[0])]
    (x, weight, bias), dy = call.tensors(gpu_kernels)
    with kernels_run() as kernels:
        sliced = arrange(weight, "sliced", gpu_kernels)
        repacked = with_gradients(call.function(), (x, sliced, bias), dy)
    assert "pack_filters" in kernels[: kernels.index(products(kernels)[0])]
    for got, expected in zip(
        with_gradients(call.function(), (x, weight, bias), dy), repacked, strict=True
    ):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("channels", [4, 8])
def test_tf32_follows_torchs_switch_and_rounds(gpu_kernels, channels):
    x = torch.full((1, channels, 4, 4), 1 + 2**-10 - 2**-15, device=gpu_kernels)
    weight = torch.ones(8, channels, 2, 2, device=gpu_kernels)
    exact, rounded = (4 * channels * (1 + 2**-10 - error) for error in (2**-15, 0))
    with tf32(False):
        assert causal_conv.conv2d(x, weight).unique().item() == exact
    with tf32(True), kernels_run() as kernels:
        y = causal_conv.conv2d(x, weight)
    route = "32_tma" if channels == 8 and has_tma() else "16_gather"
    assert kernels[-1] == f"gemm_{units(torch.float32, allow_tf32=True)}_{route}"
    assert y.unique().item() == (rounded if has_tensor_cores() else exact)
