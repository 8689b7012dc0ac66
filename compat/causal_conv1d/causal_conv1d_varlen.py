"""The states that packed sequences leave behind."""

import torch
from torch import Tensor

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` rows of each sequence in `x`, which is (tokens, dim).

    Returns (sequences, dim, state_len), channel-last, with zeros left of a short sequence.
    It reads only those rows, and never waits for the device.
    """
    if x.dim() != 2 or cu_seqlens.dim() != 1 or len(cu_seqlens) == 0 or state_len < 0:
        raise RuntimeError(
            "causal_conv: x must have shape (tokens, dim), cu_seqlens (sequences + 1,), and "
            f"state_len must not be negative, got {tuple(x.shape)}, {tuple(cu_seqlens.shape)} "
            f"and {state_len}"
        )
    rows = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    if len(x) == 0:
        return x.new_zeros(*rows.shape, x.shape[1]).mT
    inside = rows >= cu_seqlens[:-1, None]
    tails = x.index_select(0, rows.clamp(0, len(x) - 1).flatten()).view(*rows.shape, x.shape[1])
    return torch.where(inside[:, :, None], tails, 0).contiguous().mT


causal_conv1d_varlen_states_ref = causal_conv1d_varlen_states
