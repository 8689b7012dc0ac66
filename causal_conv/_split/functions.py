"""The split functions: each picks a route, and leaves the checks to it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.node import has_side_effect

from .._causal.arguments import check_forward, check_sizes, is_tracked
from .._causal.routes import apart_from
from .._runtime.autograd import forget_history, needs_reference
from .._runtime.checks import activation_code
from .._runtime.tools import is_sharded, is_symbolic, record_call
from .._runtime.torch_private import mark_written
from ..reference import _split as reference
from . import ops
from .arguments import SplitArguments, read_parts
from .ops import decode as _decode
from .ops import update as _update


def split_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    sizes: Sequence[int],
    l2norm: Sequence[int | None] | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    dilation: int = 1,
) -> Any:
    """`causal_conv1d_fn`, with the result's channels cut into parts: a delta net's q, k and v.

    Args:
        sizes: one to four positive channel counts, which add up to dim.
        l2norm: for each part None, or a head size that divides it. After the activation, each head
            of each token is divided by `sqrt(sum of squares + eps)`.

    Returns:
        A tuple of parts (batch, size, seqlen), each stored as a dense (batch, seqlen, size); or
        (parts, final_states).
    """
    a = SplitArguments(
        x, weight, bias, initial_states, seq_idx, cu_seqlens, dilation,
        activation_code(activation), *read_parts(sizes, l2norm, eps),
    )  # fmt: skip
    return _convolve(a, return_final_states, final_states_out)


def split_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    sizes: Sequence[int],
    l2norm: Sequence[int | None] | None = None,
    eps: float = 1e-6,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    write_indices: Tensor | None = None,
    rollback: Tensor | None = None,
    dilation: int = 1,
) -> tuple[Tensor, ...]:
    """`causal_conv1d_update` with the parts of `split_conv1d_fn`: (batch, size) for a 2-D `x`."""
    code = activation_code(activation)
    sizes, heads, eps = read_parts(sizes, l2norm, eps)
    if (
        cache_seqlens is conv_state_indices is cu_seqlens is has_initial_state is None
        and write_indices is rollback is None
        and dilation == 1
    ):
        parts: tuple[Tensor, ...] = _decode((x, conv_state, weight, bias, code, sizes, heads, eps))
    else:
        fields = (
            x, conv_state, weight, bias, code, sizes, heads, eps, cache_seqlens,
            conv_state_indices, cu_seqlens, has_initial_state, write_indices, rollback, dilation,
        )  # fmt: skip
        parts = _update(fields)
    return parts[: len(sizes)]


@has_side_effect
def _convolve(a: SplitArguments, wants_states: bool, final_states_out: Tensor | None) -> Any:
    if is_symbolic(a.x, a.weight):
        return record_call(_convolve, a, wants_states, final_states_out)
    if is_sharded(a.x):
        from .sharded import convolve

        return convolve(_convolve, a, wants_states, final_states_out)
    if needs_reference(a.x, a.weight, a.bias):
        return reference.convolve(a, wants_states, final_states_out)
    if final_states_out is None and not wants_states:
        return ops.forward(a, 0, None)[: len(a.sizes)]

    conv = a.unsplit()
    if final_states_out is None:
        return reference.copy_states(ops.forward, a, check_sizes(conv), True, None)
    if not is_tracked(conv, None, final_states_out) and not is_compiling():
        parts = ops.forward_into(a, final_states_out)[: len(a.sizes)]
        mark_written((final_states_out,))
        forget_history(final_states_out)
        return (parts, final_states_out) if wants_states else parts

    # Autograd and the compiler follow a functional op, and a copy of its states.
    shape = check_forward(conv, None, final_states_out)
    if not is_compiling():
        a = apart_from(final_states_out, a)
    return reference.copy_states(ops.forward, a, shape, wants_states, final_states_out)
