"""Offsets and sizes that do not fit in 32 bits."""

import mmap
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import assert_same_bits, kernels_run, randn, with_gradients
from support.dense_calls import Dense
from support.layer_strategies import dense_calls, dense_updates, transposed_convs
from support.strategies import (
    CONVS,
    check_calls,
    head_calls,
    prefills,
    splits,
    stateful_calls,
)
from support.wrappers import WRITTEN, check_through, tensors_of
from torch.utils._pytree import tree_leaves, tree_map

import causal_conv
from causal_conv.engines import sglang, vllm

each_layout = pytest.mark.parametrize("layout", ["channel_last", "channel_first"])


def stretched(tensor, axis, reach):
    """A copy whose first and last entries along an axis are `reach` elements apart, or more."""
    strides, own = list(tensor.stride()), tensor.untyped_storage().nbytes() // tensor.itemsize
    # A round stride keeps the alignment that the tuned kernels ask for.
    strides[axis] = (max(reach // (tensor.shape[axis] - 1), own) // 64 + 1) * 64
    size = (strides[axis] * (tensor.shape[axis] - 1) + own) * tensor.itemsize
    if tensor.is_cuda:
        memory = torch.empty(size, dtype=torch.uint8, device=tensor.device)
    else:  # Pages that are never touched cost nothing, unless AddressSanitizer allocates them.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
    far = tensor.new_empty(0).set_(memory.untyped_storage(), 0, tensor.shape, strides)
    return far.copy_(tensor)


def pick(values):
    return values[torch.randint(len(values), ())]


def stretch_one_tensor(function, arguments):
    tensors = tensors_of(arguments)
    axes = [(name, a) for name, t in tensors.items() for a in range(t.dim()) if t.shape[a] > 1]
    axes = [(name, axis) for name, axis in axes if tensors[name].numel()]
    if not axes:
        return function(**arguments)
    name, axis = pick(axes)
    near = tensors[name]
    far = stretched(near, axis, pick([2**31, 2**32, 2**33]) // near.itemsize)
    results = function(**arguments | {name: far})
    if name in WRITTEN:
        near.copy_(far)
    return tree_map(lambda result: near if result is far else result, results)


def check_stretched(calls, count, round_number, device):
    def check(call):
        check_through(stretch_one_tensor, call, device)

    check_calls(calls, count, round_number, check)
    torch.cuda.empty_cache()


def test_far_offsets_in_training(device, round_number):
    check_stretched(prefills() | splits(prefills()) | head_calls(), 100, round_number, device)


def test_far_offsets_in_serving(device, round_number):
    check_stretched(stateful_calls(), 100, round_number, device)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", CONVS)
def test_far_offsets_in_general_convolution(gpu_kernels, kind, round_number):
    check_stretched(CONVS[kind], 15, round_number, gpu_kernels)


@pytest.mark.parametrize(
    "calls",
    [
        dense_calls().map(lambda call: replace(call, repeats_prologue=False)),
        dense_updates(),
        transposed_convs(),
    ],
    ids=["dense", "updates", "transposed"],
)
def test_far_offsets_in_layers(gpu_kernels, calls, round_number):
    check_stretched(calls, 15, round_number, gpu_kernels)


@pytest.fixture(params=[2**14, 2**32], ids=["few", "2_to_the_32"])
def elements(request, device):
    """The small size checks the test itself, on any machine."""
    if request.param > 2**31 and (device == "cpu" or torch.cuda.mem_get_info()[0] < 45 << 30):
        pytest.skip("needs 45 GB on a GPU")
    yield request.param
    torch.cuda.empty_cache()


def repeated(row, batch):
    """Unlike `repeat`, this keeps the row's layout."""
    strides = (row.numel(), *row.stride()[1:])
    return row.new_empty_strided((batch, *row.shape[1:]), strides).copy_(row)


def normalised(x, weight, **keywords):
    return causal_conv.split_conv1d_fn(x, weight, sizes=[256], l2norm=[128], **keywords)[0]


@each_layout
@pytest.mark.parametrize("function", [causal_conv.causal_conv1d_fn, normalised])
def test_training_on_a_batch_of_equal_rows(device, elements, layout, function):
    seqlen = min(4099, elements // 512)
    row = randn(1, 256, seqlen, dtype=torch.bfloat16, device=device, layout=layout)
    weight, batch = randn(256, 4, device=device), elements // row.numel() + 2
    x = repeated(row, batch)
    y, dx, dweight = with_gradients(function, [x, weight], x, activation="silu")
    expected = with_gradients(function, [row, weight], row, activation="silu")
    for index in (0, batch // 2, batch - 1):
        assert_same_bits(y[index], expected[0][0])
        torch.testing.assert_close(dx[index], expected[1][0])
    torch.testing.assert_close(dweight / batch, expected[2], rtol=1e-4, atol=1e-2)


def count(x, extra=0):
    return torch.arange(len(x) + extra, dtype=torch.int32, device=x.device)


def split_update(x, pool, weight):
    return causal_conv.split_conv1d_update(x, pool, weight, sizes=(128, 128), l2norm=(64, None))


def tree(x, pool, weight):
    parents = torch.tensor([-1, 0, 0, 2], device=x.device).expand(len(x), 4)
    states = x.new_empty(len(x), 4, pool.shape[2], 256).mT
    return causal_conv.tree_conv1d(x, pool, weight, parents=parents, states_out=states), states


def vllm_prefill(x, pool, weight):
    tokens, boundaries = x.mT.flatten(0, 1).T, count(x, 1) * x.shape[2]
    y = vllm.causal_conv1d_fn(tokens, weight, None, pool, boundaries, count(x), null_block_id=None)
    return y.T.unflatten(0, (len(x), -1))


def sglang_update(x, pool, weight):
    return sglang.causal_conv1d_update(x, pool, weight, conv_state_indices=count(x))


@pytest.mark.parametrize(
    ("step", "seqlen", "width"),
    [
        (causal_conv.causal_conv1d_update, 1, 2),
        (causal_conv.causal_conv1d_update, 3, 4),
        (causal_conv.causal_conv1d_update, 8, 9),
        (split_update, 1, 2),
        (split_update, 3, 4),
        (tree, 4, 2),
        (vllm_prefill, 3, 4),
        (sglang_update, 3, 4),
    ],
)
def test_serving_a_batch_of_equal_rows(device, elements, step, seqlen, width):
    row, state = (
        randn(1, 256, columns, dtype=torch.bfloat16, device=device, layout="channel_last")
        for columns in (seqlen, width - 1)
    )
    weight, batch = randn(256, width, device=device), elements // row.numel() + 2
    pool = repeated(state, batch)
    results = tree_leaves([step(repeated(row, batch), pool, weight), pool])
    expected = tree_leaves([step(row, state, weight), state])
    for result, alone in zip(results, expected, strict=True):
        for index in (0, batch // 2, batch - 1):
            assert_same_bits(result[index], alone[0])


_BLOCK = Dense((1, 32, 0, 0, 0), 32, (3, 3, 3), padding=(1, 1), prologue="l2 silu affine")
VIDEO_LAYERS = {
    "lines and epilogue": replace(_BLOCK, residual=True),
    "borders": replace(_BLOCK, padding_mode="replicate", start="replicate", layout="contiguous"),
    "stacked rows": replace(_BLOCK, input=(1, 3, 0, 0, 0), prologue="", layout="contiguous"),
    "last layer": replace(_BLOCK, filters=3),
}


def periodic(period, count):
    """`count` copies along time, in the layout of `period`."""
    layout = torch.contiguous_format if period.is_contiguous() else torch.channels_last_3d
    shape = *period.shape[:2], count * period.shape[2], *period.shape[3:]
    clip = torch.empty(shape, dtype=period.dtype, device=period.device, memory_format=layout)
    clip.unflatten(2, (count, -1)).copy_(period.unsqueeze(2))
    return clip


@pytest.mark.parametrize("call", VIDEO_LAYERS.values(), ids=VIDEO_LAYERS)
@torch.no_grad()
def test_a_long_clip_whose_frames_repeat(device, elements, call):
    """A period is three frames, so an offset that wraps at a power of two meets other values."""
    space = (250, 254) if elements > 2**31 else (3, 10)
    call = replace(call, input=(*call.input[:2], 3, *space))
    (x, weight, bias), keywords = call.tensors(device)

    def run(count):
        residual = {"residual": periodic(keywords["residual"], count)} if call.residual else {}
        given = keywords | residual | {"return_final_states": True}
        return call.function()(periodic(x, count), weight, bias, **given)

    count = elements // (32 * x[0, 0].numel()) + 2
    with kernels_run() as kernels:
        y, final = run(count)
    assert not any(name.startswith("generic") for name in kernels)
    expected, expected_final = run(2)
    # On the CPU, torch's sums depend on the sizes.
    same = assert_same_bits if kernels else partial(torch.testing.assert_close, rtol=0.02, atol=0.1)
    same(final, expected_final)
    same(y[:, :, :3], expected[:, :, :3])
    for period in y[:, :, 3:].split(3, 2):
        same(period, expected[:, :, 3:])
