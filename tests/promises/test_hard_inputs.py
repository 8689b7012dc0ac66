"""Inputs of the kinds that break other libraries, each with its right result."""

import pytest
import torch
from support import assert_same_bits, randn, runs_gpu_kernels, with_gradients
from support.calls import Prefill, Update

from causal_conv import causal_conv1d_fn, causal_conv1d_update, gated_conv1d_fn

NAN = torch.nan
each_layout = pytest.mark.parametrize("layout", ["channel_last", "channel_first"])


@each_layout
@pytest.mark.parametrize("sizes", [{"width": 7}, {"dim": 7}, {"width": 9}, {"width": 300}], ids=str)
def test_odd_sizes(device, layout, sizes):
    Prefill(layout=layout, **sizes).check(device)


@pytest.mark.not_emulated
def test_widest_filter(device):
    Prefill(batch=1, dim=2, seqlen=50, width=4096).check(device)


def test_row_pitch_514(device):
    x = randn(2, 64, 514, dtype=torch.bfloat16, device=device)[..., 2:386].mT
    weight = randn(384, 4, dtype=torch.bfloat16, device=device)
    assert_same_bits(causal_conv1d_fn(x, weight), causal_conv1d_fn(x.contiguous(), weight))


@pytest.mark.not_emulated
@each_layout
@pytest.mark.parametrize("shape", [(1, 65536, 4), (65537, 4, 3), (1, 4, 16 * 65537)], ids=str)
def test_more_than_65535_of_anything(device, layout, shape):
    x = randn(*shape, device=device, layout=layout)
    weight = randn(shape[1], 4, device=device)

    def shifted_sum(x, weight):
        padded = torch.nn.functional.pad(x, (3, 0))
        return sum(weight[:, k, None] * padded[..., k : k + shape[2]] for k in range(4))

    dy = torch.randn_like(x)
    expected = with_gradients(shifted_sum, [x.double(), weight.double()], dy.double())
    for got, exact in zip(with_gradients(causal_conv1d_fn, [x, weight], dy), expected, strict=True):
        torch.testing.assert_close(
            got.double(), exact, rtol=1e-5, atol=1e-5 * exact.abs().max().item()
        )


@each_layout
@pytest.mark.parametrize("empty", ["batch", "dim", "seqlen"])
def test_empty(device, layout, empty):
    Prefill(layout=layout, initial_spare=0, final_spare=0, **{empty: 0}).check(device)
    Update(layout=layout, **{empty: 0}).check(device)


def test_fp32_state_and_int64_slots(device):
    Update(
        state_dtype=torch.float32, index_dtype=torch.int64, slots=4, conv_state_indices=[3, 1]
    ).check(device)


@each_layout
@pytest.mark.parametrize("seqlen", [63, 64, 65, 127, 128, 129, 4099])
def test_seq_idx_is_not_read_past_its_end(device, layout, seqlen):
    """The values are checked here, and the reads by whichever memory checker runs the suite."""
    Prefill(batch=1, seqlen=seqlen, layout=layout, seq_idx=[t // 50 for t in range(seqlen)]).check(
        device
    )


@each_layout
@pytest.mark.parametrize(("middle_id", "middle", "middle_out"), [(1, 20.0, 20.0), (-1, NAN, 0.0)])
def test_an_id_may_come_back(device, layout, middle_id, middle, middle_out):
    x = randn(1, 8, 3, device=device, layout=layout).copy_(torch.tensor([1.0, middle, 300.0]))
    seq_idx = torch.tensor([[0, middle_id, 0]], device=device)
    y = causal_conv1d_fn(x, torch.ones(8, 4, device=device), seq_idx=seq_idx)
    assert y[0].tolist() == [[1.0, middle_out, 301.0]] * 8


@each_layout
@pytest.mark.parametrize("chunk", [1, 2])
def test_training_through_short_chunks(device, layout, chunk):
    tensors = [
        randn(2, 8, 6, device=device, layout=layout),
        randn(8, 4, device=device),
        randn(2, 8, 3, device=device),
    ]

    def run(x, weight, state, size):
        outputs = []
        for piece in x.split(size, dim=2):
            y, state = causal_conv1d_fn(piece, weight, None, None, state, True, activation="silu")
            outputs.append(y)
        return torch.cat([*outputs, state], dim=2)

    dy = randn(2, 8, 9, device=device)
    torch.testing.assert_close(
        with_gradients(run, tensors, dy, size=chunk), with_gradients(run, tensors, dy, size=6)
    )


@each_layout
def test_incoming_gradients_of_any_strides(device, layout):
    tensors = [randn(2, 8, 40, device=device, layout=layout), randn(8, 4, device=device)]
    for dy in (
        torch.ones((), device=device).expand(2, 8, 40),
        randn(2, 8, 47, device=device)[..., 3:43],
        randn(2, 40, 19, device=device).mT[:, 5:13],
    ):
        dense = torch.empty_like(tensors[0]).copy_(dy)
        torch.testing.assert_close(
            *(with_gradients(causal_conv1d_fn, tensors, g, activation="silu") for g in (dy, dense))
        )


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_inputs_of_stride_zero(device, axis):
    x = randn(3, 8, 20, device=device).narrow(axis, 0, 1).expand(3, 8, 20)
    tensors = [x, randn(1, 4, device=device).expand(8, 4), randn(1, device=device).expand(8)]
    expected = with_gradients(causal_conv1d_fn, [tensor.contiguous() for tensor in tensors])
    torch.testing.assert_close(with_gradients(causal_conv1d_fn, tensors), expected)


@each_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_parameters_of_any_strides_and_offset(device, layout, dtype):
    x = randn(2, 8, 20, dtype=dtype, device=device, layout=layout)
    bias = randn(17, dtype=dtype, device=device)[1::2]
    for weight in (
        randn(4, 8, dtype=dtype, device=device).T,
        randn(33, dtype=dtype, device=device)[1:].view(8, 1, 4),
    ):
        expected = causal_conv1d_fn(x, weight.flatten(1).contiguous().clone(), bias.clone())
        assert_same_bits(causal_conv1d_fn(x, weight, bias), expected)
        state = x[..., :3].contiguous()
        assert_same_bits(
            causal_conv1d_update(x[..., 3].contiguous(), state, weight, bias), expected[..., 3]
        )


def test_an_empty_sequence_keeps_its_state(device):
    shape = {"batch": 1, "seqlen": 1024, "cu_seqlens": [0, 512, 1024, 1024]}
    Prefill(**shape, initial_spare=0, final_spare=0).check(device)
    Update(**shape).check(device)


def test_products_are_not_rounded(device):
    def bf16(values):
        return torch.tensor(values, dtype=torch.bfloat16, device=device)

    x, weight = bf16([[[1.0078125, 1.015625]]]), bf16([[1.0078125, -1]])
    assert causal_conv1d_fn(x, weight)[0, 0, 1].item() == 2**-14
    assert causal_conv1d_update(x[..., 1], x[..., :1].clone(), weight).item() == 2**-14


def test_the_negative_tail_of_silu(device):
    x = -torch.arange(1.0, 81.0, device=device).view(1, 1, 80)
    y = causal_conv1d_fn(x, torch.ones(1, 1, device=device), activation="silu")
    torch.testing.assert_close(y.double(), torch.nn.functional.silu(x.double()), rtol=2e-5, atol=0)


@pytest.mark.parametrize("seqlen", [1, 3, 40])
def test_padding_rows_are_zeros_whatever_the_memory_held(device, seqlen):
    x = randn(8, 8, seqlen, device=device, layout="channel_last")
    slots = torch.tensor([0, -1, 4, -1, -1, 2, -7, -1], device=device)
    x[slots < 0] = NAN
    out = torch.full_like(x, NAN)
    parameters = randn(8, 4, device=device), randn(8, device=device)
    causal_conv1d_update(
        x, randn(5, 8, 4, device=device), *parameters, "silu", None, slots, out=out
    )
    assert (out[slots < 0] == 0).all()
    assert (out[slots >= 0].abs() > 0).all()


@pytest.mark.parametrize("seqlen", [1, 2, 40])
@pytest.mark.parametrize("ring", [False, True])
def test_a_fresh_sequence_never_reads_its_slot(device, seqlen, ring):
    x, weight = randn(1, 8, seqlen, device=device), randn(8, 4, device=device)
    dirty, clean = torch.full((1, 8, 5), NAN, device=device), torch.zeros(1, 8, 5, device=device)
    counts = torch.tensor([7], device=device) if ring else None
    fresh = torch.tensor([False], device=device)
    y = causal_conv1d_update(x, dirty, weight, cache_seqlens=counts, has_initial_state=fresh)
    assert_same_bits(y, causal_conv1d_update(x, clean, weight, cache_seqlens=counts))
    assert_same_bits(dirty, clean)


def test_a_short_chunk_into_another_slot(device):
    Update(
        batch=1, seqlen=2, state_spare=0, slots=3, conv_state_indices=[2], write_indices=[0]
    ).check(device)


def test_rejected_drafts(device):
    x, drafts, weight = (
        randn(1, 8, 7, device=device),
        randn(1, 8, 3, device=device),
        randn(8, 3, device=device),
    )
    drafts[..., 0] = x[..., 5]
    state = torch.zeros(1, 8, 2 + 2, device=device)
    causal_conv1d_update(x[..., :5], state, weight)
    causal_conv1d_update(drafts, state, weight)
    y = causal_conv1d_update(x[..., 6], state, weight, rollback=torch.tensor([2], device=device))
    assert_same_bits(y, causal_conv1d_fn(x, weight)[..., 6])


@pytest.mark.parametrize("layout", ["channel_last", "channel_first", "time_slice"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("width", "dilation"), [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (8, 1), (3, 3)]
)
@pytest.mark.parametrize("poison", [NAN, torch.inf])
def test_a_bad_value_stays_in_its_window(device, layout, gated, width, dilation, poison):
    function, keywords = (
        (gated_conv1d_fn, {}) if gated else (causal_conv1d_fn, {"activation": "silu"})
    )
    keywords["dilation"] = dilation
    weight = randn(8, width, device=device)
    for t in (0, 31, 32, 76):
        x = randn(3, 24 if gated else 8, 77, dtype=torch.bfloat16, device=device, layout=layout)
        clean = with_gradients(function, [x, weight], **keywords)
        x[1, 3, t] = poison
        y, dx, dweight = with_gradients(function, [x, weight], **keywords)
        reach = torch.zeros_like(y, dtype=torch.bool)
        reach[1, 3, t : t + width * dilation : dilation] = True
        assert not y[reach].isfinite().any()
        assert_same_bits(y[~reach], clean[0][~reach])
        history = (width - 1) * dilation
        for gradient in (dx, clean[1]):
            gradient[1, 3::8, max(t - history, 0) : t + history + 1] = 0
        assert_same_bits(dx, clean[1])
        assert_same_bits(dweight[torch.arange(8) != 3], clean[2][torch.arange(8) != 3])


@pytest.mark.parametrize("layout", ["channel_first", "mamba", "time_slice", "channel_last"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "dilation"), [(4, 1), (8, 1), (3, 2), (12, 1)])
def test_a_bad_channel_reaches_no_gradient_of_its_neighbours(
    device, layout, dtype, width, dilation
):
    """Rows that end within a pack share it with the next channel."""
    weight = randn(8, width, dtype=dtype, device=device)
    for seqlen in [*range(17, 25), 255]:
        x = randn(2, 8, seqlen, dtype=dtype, device=device, layout=layout)
        bad = seqlen // 2 % 2
        x[:, bad::2] = NAN
        y, dx, dweight = with_gradients(
            causal_conv1d_fn, [x, weight], x, activation="silu", dilation=dilation
        )
        for result in (y.transpose(0, 1), dx.transpose(0, 1), dweight):
            assert result[1 - bad :: 2].isfinite().all()


@pytest.mark.parametrize("seqlen", [1, 3, 40])
@pytest.mark.parametrize("width", [4, 9])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("conv_state_indices", 0, 2),
        ("conv_state_indices", 0, 2**32 + 1),
        ("write_indices", 0, 2),
        ("rollback", 1, 2),
        ("rollback", 1, -1),
        ("cache_seqlens", 9, -1),
    ],
)
def test_an_index_out_of_range(device, name, good, bad, width, seqlen):
    x, weight = (
        randn(2, 8, seqlen, device=device, layout="channel_last"),
        randn(8, width, device=device),
    )
    before = randn(2, 8, width, device=device)
    pool, indices = before.clone(), torch.tensor([good, bad], device=device)
    if not runs_gpu_kernels(device):
        with pytest.raises(RuntimeError, match=rf"{name}\[1\].* got {bad}"):
            causal_conv1d_update(x, pool, weight, **{name: indices})
        assert_same_bits(pool, before)
        return
    y = causal_conv1d_update(x, pool, weight, **{name: indices})
    assert y[1].isnan().all()
    assert_same_bits(y[:1], causal_conv1d_update(x[:1], before[:1], weight, **{name: indices[:1]}))
    assert_same_bits(pool, before)


@each_layout
@pytest.mark.parametrize("width", [4, 9])
@pytest.mark.parametrize(
    "boundaries", [[0, 30, 10, 40], [-9, 5, 2**40, 2**40], [50, 40, -(2**35), 7]], ids=str
)
def test_wild_boundaries_stay_in_bounds(gpu_kernels, layout, width, boundaries):
    memory = randn(3, 8, 40, device=gpu_kernels, layout=layout)
    pools = randn(5, 8, width, device=gpu_kernels)
    before = memory.clone(), pools.clone()
    x, weight = (
        randn(1, 8, 40, device=gpu_kernels, layout=layout),
        randn(8, width, device=gpu_kernels),
    )
    cu_seqlens = torch.tensor(boundaries, device=gpu_kernels)
    causal_conv1d_update(x, pools[1:4], weight, cu_seqlens=cu_seqlens, out=memory[1:2])
    with_gradients(causal_conv1d_fn, [x, weight], cu_seqlens=cu_seqlens, initial_states=pools[1:4])
    assert_same_bits(memory[::2], before[0][::2])
    assert_same_bits(pools[::4], before[1][::4])
