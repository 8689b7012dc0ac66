"""States skip the padding at either end of a row."""

import pytest
import torch
from support import assert_same_bits, lay_out, randn, runs_gpu_kernels
from support.calls import Prefill
from support.split_calls import Split

import causal_conv
from causal_conv import reference

each_layout = pytest.mark.parametrize("layout", ["channel_first", "channel_last"])


def padded_rows(seqlen, spans):
    return [[0 if begin <= t < end else -1 for t in range(seqlen)] for begin, end in spans]


@pytest.mark.parametrize("functions", [causal_conv, reference])
@pytest.mark.parametrize(
    ("ids", "y", "final"),
    [
        ([0, 0, 0, -1, -1], [51, 33, 6, 0, 0], [2, 3]),
        ([-1, -1, -1, -1, -1], [0, 0, 0, 0, 0], [20, 30]),
        ([-1, -1, 0, 0, 0], [0, 0, 53, 37, 12], [4, 5]),
        ([-1, -1, 7, -1, -1], [0, 0, 53, 0, 0], [30, 3]),
        ([-1, 0, -1, 1, -1], [0, 52, 0, 4, 0], [0, 4]),
    ],
)
def test_values(device, functions, ids, y, final):
    x = torch.arange(1.0, 6.0, device=device).view(1, 1, 5)
    results = functions.causal_conv1d_fn(
        x,
        torch.ones(1, 3, device=device),
        seq_idx=torch.tensor([ids], device=device),
        initial_states=torch.tensor([[[20.0, 30.0]]], device=device),
        return_final_states=True,
    )
    assert [result.flatten().tolist() for result in results] == [y, final]


@each_layout
def test_padded_chunks_give_the_bits_of_one_call(device, layout):
    x, weight = randn(1, 8, 30, device=device, layout=layout), randn(8, 4, device=device)
    state, outputs, done = torch.zeros(1, 8, 3, device=device), [], 0
    for begin, end in [(3, 16), (0, 0), (0, 1), (14, 16), (1, 15)]:
        chunk = lay_out(torch.full((1, 8, 16), torch.nan), layout, device)
        chunk[..., begin:end] = x[..., done : done + end - begin]
        ids = torch.tensor(padded_rows(16, [(begin, end)]), device=device)
        y = causal_conv.causal_conv1d_fn(chunk, weight, None, ids, state, final_states_out=state)
        outputs.append(y[..., begin:end])
        done += end - begin
    assert_same_bits(torch.cat(outputs, 2), causal_conv.causal_conv1d_fn(x, weight))
    assert_same_bits(state, x[..., -3:])


SPANS = [(0, 40), (0, 0), (1, 2), (7, 33), (8, 16), (14, 39), (38, 40), (0, 17)]
PADDED = {"batch": len(SPANS), "seqlen": 40, "seq_idx": padded_rows(40, SPANS)}


@each_layout
@pytest.mark.parametrize(
    "states",
    [{"initial_spare": 0}, {"final_spare": 1}, {"initial_spare": 2, "final_spare": 0}],
    ids="-".join,
)
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("edges_backward", {}),
        ("edges_backward", {"width": 7, "dilation": 3, "gated": True}),
        ("wide_documents", {"width": 12, "residual": True}),
        ("wide_documents", {"width": 9, "dilation": 2, "gated": True, "dtype": torch.float32}),
        ("generic_backward", {"dtype": torch.float64}),
    ],
)
def test_results_and_gradients(device, layout, states, kernel, options):
    kernels = Prefill(**PADDED, dim=4, layout=layout, **states, **options).check(device)
    assert kernel in kernels or not runs_gpu_kernels(device)


@pytest.mark.parametrize("final_spare", [None, 0])
@pytest.mark.parametrize("head", [4, 256])
def test_in_parts(device, head, final_spare):
    parts = {"sizes": (head, 4), "l2norm": (head, None)}
    kernels = Split(**PADDED, **parts, initial_spare=0, final_spare=final_spare).check(device)
    assert {"split_forward", "split_backward"} <= set(kernels) or not runs_gpu_kernels(device)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("width", [4, 12])
def test_more_padding_than_a_warp_reads_at_once(device, width, index_dtype):
    ids = padded_rows(1100, [(511, 588), (512, 589), (1030, 1031), (0, 0)])
    sizes = {"batch": 4, "dim": 1, "seqlen": 1100, "width": width, "layout": "channel_first"}
    call = Prefill(**sizes, seq_idx=ids, index_dtype=index_dtype, initial_spare=0, final_spare=0)
    call.check(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("end", [200, 213, 231])
def test_a_wide_filter_is_added_to_its_residual_once(device, end, dtype):
    x, residual = (
        lay_out(torch.ones(1, 64, 400, dtype=dtype), "channel_last", device) for _ in "xr"
    )
    ids = torch.tensor(padded_rows(400, [(0, end)]), device=device)
    weight = torch.ones(64, 9, dtype=dtype, device=device)
    causal_conv.causal_conv1d_fn(x, weight, seq_idx=ids, residual=residual, out=residual)
    assert residual[0].tolist() == [[*range(2, 10), *[10] * (end - 8), *[0] * (400 - end)]] * 64
