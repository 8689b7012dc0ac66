"""Seeded random calls with bad values in their index tensors.

Each bad call runs on copies, just before the good call that the oracle then checks. A stray access
shows in the gaps of those copies, or in whichever memory checker runs the suite.
"""

import pytest
import torch
from support import EMULATED, assert_gaps_untouched, assert_same_bits, runs_gpu_kernels
from support.guards import guarded_allocations
from support.layer_strategies import dense_updates
from support.strategies import check_calls, prefills, splits, stateful_calls
from support.wrappers import WRITTEN, check_through, indices_of, tensors_of
from torch.utils._pytree import tree_leaves


@pytest.fixture(autouse=True)
def _indices_are_unread_as_on_a_gpu(monkeypatch):
    """A dense update that cannot be fused finds its states by torch's ops."""
    if EMULATED:
        monkeypatch.setattr("causal_conv.reference._slots.can_read_values", lambda _: False)


def copies(arguments):
    """Each tensor is laid out as before, in a copy of its whole storage."""

    def copy(t):
        result = t.new_empty(0).set_(
            t.untyped_storage().clone(), t.storage_offset(), t.shape, t.stride()
        )
        return result.requires_grad_(t.requires_grad and t.is_leaf)

    return arguments | {name: copy(tensor) for name, tensor in tensors_of(arguments).items()}


def run(function, arguments):
    """Returns all results in one flat tensor, after a backward pass where there is one."""
    with guarded_allocations():
        results = torch.cat([result.flatten() for result in tree_leaves(function(**arguments))])
        if results.requires_grad:
            results.sum().backward()
    return results.detach()


def assert_equal_tensors(arguments, expected, apart_from=()):
    for name, tensor in tensors_of(arguments).items():
        if name not in apart_from:
            torch.testing.assert_close(
                tensor, expected[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} differs"
            )


def make_wild(indices):
    """Replaces a third of the values: by small ones, and by those that overflow a sum or a cast."""
    limits = torch.iinfo(indices.dtype)
    far = [limits.min, limits.max, -(2**31), 2**31 - 1, 2**31 - 3, 2**30, 2**16, 2**32 + 1]
    choices = torch.tensor([*far, *range(-2, 9), 40, 300]).to(indices)
    wild = choices[torch.randint(len(choices), indices.shape)]
    indices.copy_(wild.where(torch.rand(indices.shape, device=indices.device) < 1 / 3, indices))


def indexed_dense_updates():
    return dense_updates().filter(lambda call: max(call.conv_state_indices or [0]) > 0)


def indexed_calls():
    packed = (prefills() | splits(prefills())).filter(lambda call: call.cu_seqlens or call.seq_idx)
    return stateful_calls() | packed


@pytest.mark.parametrize(("calls", "count"), [(indexed_calls, 120), (indexed_dense_updates, 20)])
def test_wild_indices_stay_in_bounds(gpu_kernels, calls, count, round_number):
    def try_wild_indices(function, arguments):
        wild = copies(arguments)
        for indices in indices_of(wild).values():
            if indices.dtype != torch.bool:
                make_wild(indices)
        before = copies(wild)
        run(function, wild)
        assert_equal_tensors(wild, before, apart_from=WRITTEN)
        for tensor in tensors_of(wild).values():
            if tensor.is_floating_point():
                assert_gaps_untouched(tensor.detach())
        return function(**arguments)

    def check(call):
        check_through(try_wild_indices, call, gpu_kernels)

    check_calls(calls(), count, round_number, check)


def first_given(arguments, *names):
    return next((name for name in names if arguments.get(name) is not None), None)


def lengths_of(arguments, count):
    if name := first_given(arguments, "cu_seqlens", "query_start_loc"):
        return arguments[name].diff().tolist()
    x = arguments[first_given(arguments, "x", "bcx")]
    return [x.shape[2]] * count


@pytest.mark.parametrize(("calls", "count"), [(stateful_calls, 120), (indexed_dense_updates, 25)])
def test_a_bad_slot_is_padding_with_nan_for_its_output(device, calls, count, round_number):
    spoilt_calls = []

    def spoil_a_slot(function, arguments):
        name = first_given(arguments, "conv_state_indices", "cache_indices")
        slots = arguments[name].tolist() if name else []
        count, dim, _ = arguments[first_given(arguments, "conv_state", "conv_states")].shape
        lengths = lengths_of(arguments, len(slots))
        live = [i for i, slot in enumerate(slots) if slot > 0 and lengths[i] * dim > 0]
        if not live:
            return function(**arguments)
        spoilt_calls.append(function)
        victim = live[torch.randint(len(live), ())]
        spoilt, padded = copies(arguments), copies(arguments)
        spoilt[name][victim] = count if victim % 2 else torch.iinfo(spoilt[name].dtype).max
        padded[name][victim] = -1
        if runs_gpu_kernels(device):
            got, expected = run(function, spoilt), run(function, padded)
            lost = dim * lengths[victim] if calls is stateful_calls else len(got) // len(slots)
            assert got.isnan().sum() == lost
            assert_same_bits(got.nan_to_num(0.0, torch.inf, -torch.inf), expected)
            assert_equal_tensors(spoilt, padded, apart_from=(name, "out"))
        else:
            with pytest.raises(RuntimeError, match=rf"{name}.*\[{victim}\]"):
                function(**spoilt)
            assert_equal_tensors(spoilt, arguments, apart_from=(name,))
        return function(**arguments)

    def check(call):
        check_through(spoil_a_slot, call, device)

    check_calls(calls(), count, round_number, check)
    assert len(spoilt_calls) >= 10
