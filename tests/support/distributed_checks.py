"""What each process of test_distributed.py runs. Every rank also computes the unsharded result."""

import datetime
import functools
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import causal_conv
from causal_conv import reference
from causal_conv.distributed import context_parallel_conv1d

CHECKS = []


def check(function):
    CHECKS.append(function.__name__)
    return function


def serve(rank, world, store, connection):
    """Runs the checks that are named over `connection`, and answers with a traceback or None."""
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world, rank)
    while True:
        name = connection.recv()
        torch.manual_seed(0)
        try:
            globals()[name]()
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def compare_context_parallel(lengths, width, *, ids=None, group=None, order=1, run=None, **options):
    """`lengths` has four entries; two ranks take the sums of its halves."""
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    lengths = torch.tensor(lengths).view(world, -1).sum(1).tolist()
    x, weight, bias, dy = leaves((2, 5, sum(lengths)), (5, width), (5,), (2, 5, sum(lengths)))
    if ids is not None:
        x.detach().masked_fill_(ids[:, None] < 0, torch.nan)

    def mine(tensor):
        return None if tensor is None else tensor.split(lengths, dim=-1)[rank]

    def derivatives(y, inputs, dy):
        found = torch.autograd.grad(y, inputs, dy, create_graph=order == 2)
        return torch.autograd.grad(found[0].square().sum(), inputs) if order == 2 else found

    y = reference.causal_conv1d_fn(x, weight, bias, ids, activation="silu", **options)
    dx, *expected = derivatives(y, (x, weight, bias), dy)
    shard = mine(x).detach().mT.contiguous().mT.requires_grad_()
    got = (run or context_parallel_conv1d)(
        shard, weight, bias, group=group, seq_idx=mine(ids), activation="silu", **options
    )
    dshard, *terms = derivatives(got, (shard, weight, bias), mine(dy))
    for term in terms:
        dist.all_reduce(term, group=group)
    assert_close((got, dshard, *terms), (mine(y), mine(dx), *expected))


LENGTHS = [(8, 8, 8, 8), (5, 1, 1, 4), (1, 0, 2, 9), (0, 0, 3, 1), (4, 1, 0, 0)]


@check
def context_parallel():
    for lengths in LENGTHS:
        for width, dilation in [(1, 1), (4, 1), (3, 3)]:
            compare_context_parallel(lengths, width, dilation=dilation)


@check
def context_parallel_documents():
    for lengths in LENGTHS:
        runs = (torch.rand(2, sum(lengths)) < 0.25).cumsum(1)
        scattered = torch.randint(-1, 2, (2, sum(lengths)), dtype=torch.int32)
        for ids in (runs, scattered):
            compare_context_parallel(lengths, 4, ids=ids)
            compare_context_parallel(lengths, 3, ids=ids, dilation=2)


@check
def context_parallel_second_derivatives():
    compare_context_parallel((5, 1, 1, 4), 4, order=2)
    compare_context_parallel((5, 1, 1, 4), 4, order=2, ids=torch.randint(0, 2, (2, 11)))


@check
def context_parallel_subgroups():
    halves = [dist.new_group(list(range(first, dist.get_world_size(), 2))) for first in (0, 1)]
    compare_context_parallel((5, 1, 1, 4), 4, group=halves[dist.get_rank() % 2])
    with pytest.raises(RuntimeError, match="group must include this rank"):
        context_parallel_conv1d(*leaves((1, 2, 3), (2, 4)), group=halves[1 - dist.get_rank() % 2])


@check
def context_parallel_compiled():
    run = torch.compile(context_parallel_conv1d, fullgraph=True, backend="aot_eager")
    compare_context_parallel((5, 1, 1, 4), 4, run=run, ids=torch.randint(0, 2, (2, 11)))


def context_parallel_on_a_gpu():
    with torch.device("cuda"):
        context_parallel()
        context_parallel_documents()


@functools.cache
def meshes():
    """(mesh, the axis of x that each of its dimensions splits)."""
    line = init_device_mesh("cpu", (dist.get_world_size(),))
    grid = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    return [(line, (0,)), (line, (1,)), (grid, (0, 1)), (grid, (1, None))]


# For each argument, its batch and its channel axis.
AXES = {"weight": (None, 0), "bias": (None, 0), "seq_idx": (0, None), "rollback": (0, None)}
AXES |= {"conv_state_indices": (None, None), "cu_seqlens": (None, None)}


def distribute(mesh, split, arguments):
    def one(name, tensor):
        axes = [None if axis is None else AXES.get(name, (0, 1))[axis] for axis in split]
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        shards = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
        return shards.requires_grad_(tensor.requires_grad)

    return {name: one(name, tensor) for name, tensor in arguments.items()}


def compare_sharded(function, mesh, split, arguments, *, silent=True, run=None, **options):
    def results_and_gradients(results, arguments):
        results = tree_leaves(results)
        loss = sum(result.square().sum() for result in results)
        return *results, *torch.autograd.grad(loss, [t for t in arguments if t.requires_grad])

    sharded, options = distribute(mesh, split, arguments), {**options, "return_final_states": True}
    with CommDebugMode() as communication:
        results = getattr(causal_conv, function)(**sharded, **options)
    if silent:
        assert communication.get_total_counts() == 0
        assert tree_leaves(results)[0].placements == next(iter(sharded.values())).placements
    got = results_and_gradients(run(**sharded, **options) if run else results, sharded.values())
    plain = getattr(reference, function)(**arguments, **options)
    assert_close([t.full_tensor() for t in got], results_and_gradients(plain, arguments.values()))


def sequence_arguments():
    """5 sequences and 7 channels make uneven shards, and some empty ones."""
    names = ("x", "weight", "bias", "initial_states", "residual")
    values = leaves((5, 7, 6), (7, 4), (7,), (5, 7, 3), (5, 7, 6))
    return dict(zip(names, values, strict=True), seq_idx=torch.randint(-1, 2, (5, 6)))


@check
def dtensor():
    for mesh, split in meshes():
        compare_sharded("causal_conv1d_fn", mesh, split, sequence_arguments(), activation="silu")


@check
def dtensor_packed():
    x, weight = leaves((1, 8, 9), (8, 3))
    arguments = {"x": x, "weight": weight, "cu_seqlens": torch.tensor([0, 4, 9])}
    compare_sharded("causal_conv1d_fn", *meshes()[1], arguments)


@check
def dtensor_gated():
    arguments = dict(zip(("bcx", "weight"), leaves((4, 12, 6), (4, 3)), strict=True))
    compare_sharded("gated_conv1d_fn", *meshes()[0], arguments)
    compare_sharded("gated_conv1d_fn", *meshes()[1], arguments, silent=False)


@check
def dtensor_split_in_time_is_gathered():
    (mesh, _), (x, weight) = meshes()[0], leaves((2, 4, 8), (4, 3))
    shards = distribute_tensor(x, mesh, [Shard(2)]), distribute_tensor(weight, mesh)
    got = causal_conv.causal_conv1d_fn(*shards).full_tensor()
    assert_close(got, reference.causal_conv1d_fn(x, weight))


@check
def dtensor_compiled():
    run = torch.compile(causal_conv.causal_conv1d_fn, fullgraph=True, backend="aot_eager")
    arguments = dict(zip(("x", "weight"), leaves((4, 8, 6), (8, 3)), strict=True))
    compare_sharded("causal_conv1d_fn", *meshes()[2], arguments, run=run)


@check
def dtensor_destinations():
    arguments = {name: tensor.detach() for name, tensor in sequence_arguments().items()}
    arguments |= {"out": torch.zeros_like(arguments["x"]), "final_states_out": torch.zeros(5, 7, 4)}
    sharded = distribute(*meshes()[2], arguments)
    assert causal_conv.causal_conv1d_fn(**sharded) is sharded["out"]
    reference.causal_conv1d_fn(**arguments)
    assert_close({name: tensor.full_tensor() for name, tensor in sharded.items()}, arguments)


@check
def dtensor_update():
    x, state, weight = (t.detach() for t in leaves((5, 7), (5, 7, 4), (7, 4)))
    plain = {"x": x, "conv_state": state, "weight": weight, "rollback": torch.arange(5) % 2}
    indexed = {**plain, "conv_state_indices": torch.tensor([3, -1, 0, 4, 1])}
    for layout, arguments in [*((layout, plain) for layout in meshes()), (meshes()[1], indexed)]:
        sharded = distribute(*layout, arguments)
        with CommDebugMode() as communication:
            y = causal_conv.causal_conv1d_update(**sharded)
        assert communication.get_total_counts() == 0
        assert_close(y.full_tensor(), reference.causal_conv1d_update(**arguments))
        assert_close(sharded["conv_state"].full_tensor(), state)

    with pytest.raises(RuntimeError, match="conv_state must have placements"):
        causal_conv.causal_conv1d_update(**distribute(*meshes()[0], indexed))
    with pytest.raises(RuntimeError, match="weight must be a DTensor"):
        causal_conv.causal_conv1d_update(**{**sharded, "weight": weight})


PARTS = {"sizes": (4, 3), "l2norm": (2, None), "activation": "silu"}


@check
def dtensor_in_parts():
    arguments = sequence_arguments()
    del arguments["residual"]
    compare_sharded("split_conv1d_fn", *meshes()[0], arguments, **PARTS)
    for mesh, split in meshes()[1:]:
        compare_sharded("split_conv1d_fn", mesh, split, arguments, silent=False, **PARTS)


@check
def dtensor_update_in_parts():
    x, state, weight = (t.detach() for t in leaves((5, 7), (5, 7, 4), (7, 4)))
    arguments = {"x": x, "conv_state": state, "weight": weight}
    sharded = distribute(*meshes()[0], arguments)
    got = (*causal_conv.split_conv1d_update(**sharded, **PARTS), sharded["conv_state"])
    expected = (*reference.split_conv1d_update(**arguments, **PARTS), state)
    assert_close([tensor.full_tensor() for tensor in got], expected)
    with pytest.raises(RuntimeError, match="conv_state must have placements"):
        causal_conv.split_conv1d_update(**distribute(*meshes()[1], arguments), **PARTS)
