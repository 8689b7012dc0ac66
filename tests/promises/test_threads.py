"""Threads, each on a stream of its own, get the bits that they would get alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from threading import Barrier

import pytest
import torch
from support import (
    assert_same_bits,
    has_tensor_cores,
    kernels_run,
    randn,
    runs_gpu_kernels,
    with_gradients,
)
from torch.utils._pytree import tree_leaves

import causal_conv
from causal_conv.engines import sglang

PARTS = {"sizes": (32, 32), "l2norm": (16, None)}


def serving_step(function, x, pool, weight):
    pool = pool.clone()
    return tree_leaves([function(x, pool, weight), pool])


def joined_parts(x, weight):
    return torch.cat(causal_conv.split_conv1d_fn(x, weight, **PARTS), 1)


def jobs_on(device):
    values = partial(randn, dtype=torch.bfloat16, device=device)
    boundaries = torch.tensor([0, 1, 200, 700], device=device)
    packed = partial(causal_conv.causal_conv1d_fn, cu_seqlens=boundaries, activation="silu")
    first, last = values(1, 64, 700), values(1, 64, 700, layout="channel_last")
    trained = [
        (causal_conv.causal_conv1d_fn, first, values(64, 4)),
        (packed, last, values(64, 4)),
        (packed, first, values(64, 31)),
        (packed, first.double(), values(64, 4)),
        (causal_conv.gated_conv1d_fn, last[:, :48], values(16, 3)),
        (joined_parts, last, values(64, 4)),
        (causal_conv.dynamicconv1d, last, values(1, 4, 7, 700)),
    ]
    if runs_gpu_kernels(device):
        image = values(4, 32, 20, 24)
        trained.append((causal_conv.conv2d, image, values(48, 32, 3, 3)))
        for width in (3, 4):
            trained.append((partial(causal_conv.conv2d, groups=32), image, values(32, 1, 3, width)))
    drafts = values(3, 64, 4, layout="channel_last")
    parents = torch.tensor([[-1, 0, 0, 2]] * 3, device=device)
    served = [
        (partial(causal_conv.causal_conv1d_update, cu_seqlens=boundaries), last, 4),
        (causal_conv.causal_conv1d_update, drafts[..., 0], 4),
        (causal_conv.causal_conv1d_update, drafts, 31),
        (partial(causal_conv.split_conv1d_update, **PARTS), drafts, 4),
        (partial(causal_conv.tree_conv1d, parents=parents), drafts, 4),
        (sglang.causal_conv1d_update, drafts, 4),
    ]
    return [
        *(partial(with_gradients, function, tensors) for function, *tensors in trained),
        *(
            partial(serving_step, step, x, values(3, 64, width - 1), values(64, width))
            for step, x, width in served
        ),
    ]


def test_the_jobs_reach_every_family(gpu_kernels):
    with kernels_run() as kernels:
        for job in jobs_on(gpu_kernels):
            job()
    families = "channel_first channel_last update decode tree split_backward split_update"
    families += " wide_step wide_timeline strips direct gemm generic"
    families += " banded_dynamic" if has_tensor_cores() else " strided_dynamic"
    assert [f for f in families.split() if not any(k.startswith(f) for k in kernels)] == []


@pytest.mark.not_emulated
def test_several_threads_and_streams_at_once(device):
    jobs, threads, repeats = jobs_on(device), 4, 5
    alone = [job() for job in jobs]
    on_gpu, start = device != "cpu", Barrier(threads)
    if on_gpu:
        torch.cuda.synchronize()

    def work(first):
        order = [(first + i) % len(jobs) for i in range(repeats * len(jobs))]
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            start.wait()
            results = [(index, jobs[index]()) for index in order]
            for index, together in results:
                for got, expected in zip(together, alone[index], strict=True):
                    assert_same_bits(got, expected)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


def calls_of_one_kernel(gpu):
    """These widths run one kernel, each with its own size of shared memory, all over 48 KB."""
    x = randn(2, 64, 600, dtype=torch.bfloat16, device=gpu, layout="channel_last")
    weights = [randn(64, width, dtype=x.dtype, device=gpu) for width in (127, 63)]
    return [partial(causal_conv.causal_conv1d_fn, x, weight) for weight in weights]


def test_threads_share_a_kernel_at_different_sizes(gpu):
    calls = calls_of_one_kernel(gpu)
    alone, start = [call() for call in calls], Barrier(4)

    def work(thread):
        start.wait()
        for _ in range(5000):
            y = calls[thread % 2]()
        assert_same_bits(y, alone[thread % 2])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_graph_holds_a_kernel_at_different_sizes(gpu):
    calls, graph = calls_of_one_kernel(gpu), torch.cuda.CUDAGraph()
    alone = [call() for call in calls]
    with torch.cuda.graph(graph):
        replayed = [call() for call in calls]
    graph.replay()
    for got, expected in zip(replayed, alone, strict=True):
        assert_same_bits(got, expected)
