"""Every input of a call as one table, so that reading a tap or a state is a lookup of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor


def live_tokens(x: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """(batch, seqlen): false at padding."""
    if seq_idx is not None:
        return seq_idx >= 0
    if cu_seqlens is None:
        return torch.ones(x.shape[0], x.shape[2], dtype=torch.bool, device=x.device)
    t = torch.arange(x.shape[2], device=x.device)[None]
    return (t >= cu_seqlens[:1]) & (t < cu_seqlens[-1:])


def _real_span(seq_idx: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row begins and ends, without the padding at either end."""
    live = (seq_idx >= 0).long()
    end = (live * torch.arange(1, live.shape[1] + 1, device=live.device)).amax(1)
    return torch.minimum((live.cumsum(1) == 0).sum(1), end), end


class Timeline:
    """Addresses inputs as (sequence, position); negative positions lie in the initial state.

    What does not count is looked up in a row of zeros, so no NaN leaks into a value or a gradient.
    """

    def __init__(
        self, u: Tensor, past: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None
    ) -> None:
        batch, dim, seqlen = u.shape
        if past is None:
            past = u.new_zeros(batch if cu_seqlens is None else cu_seqlens.shape[0] - 1, dim, 1)
        # To ONNX a size of 0 in a reshape means "as it was", so no state is left empty.
        past = past if past.shape[2] > 0 else F.pad(past, (1, 0))
        sequences, _, self.columns = past.shape
        t = torch.arange(seqlen, device=u.device).expand(batch, seqlen)
        if cu_seqlens is None:
            boundaries = torch.arange(batch + 1, device=u.device) * seqlen
            self.sequence = torch.arange(batch, device=u.device)[:, None].expand(batch, seqlen)
            self.position = t
        else:
            boundaries = cu_seqlens.long()
            self.sequence = (t[..., None] >= boundaries[1:-1]).sum(-1)
            self.position = t - boundaries[self.sequence]
        self.starts, self.lengths = boundaries, boundaries[1:] - boundaries[:-1]
        self.ids = None
        if seq_idx is not None and seqlen > 0:
            self.ids = seq_idx.flatten()
            begin, end = _real_span(seq_idx)
            self.starts, self.lengths = boundaries[:-1] + begin, end - begin
            self.position = t - begin[:, None]
        self.tokens, self.zero_row = batch * seqlen, batch * seqlen + sequences * self.columns
        rows = [inputs.transpose(1, 2).flatten(0, 1) for inputs in (u, past)]
        self.table = torch.cat([*rows, u.new_zeros(1, dim)])

    def read(self, sequence: Tensor, position: Tensor, reader: Tensor, wanted: Tensor) -> Tensor:
        """(..., dim): the inputs at `position`, as the token at position `reader` sees them."""
        start = self.starts[sequence]
        wanted = wanted & (position >= -self.columns)
        if self.ids is not None:
            # A state has the first token's id, so a row of padding alone keeps its state.
            reader_id, own_id = (self.ids[start + at.clamp(min=0)] for at in (reader, position))
            wanted = wanted & (own_id == reader_id)
        in_state = self.tokens + (sequence + 1) * self.columns + position
        row = torch.where(position < 0, in_state, start + position)
        return self.table[torch.where(wanted, row, self.zero_row).clamp(0, self.zero_row)]

    def tap(self, distance: int, live: Tensor) -> Tensor:
        """(batch, dim, seqlen): the input `distance` before each live token, or after it."""
        source = self.position - distance
        if distance < 0:
            live = live & (source < F.pad(self.lengths, (0, 1))[self.sequence])
            source = torch.where(live, source, self.position)
        return self.read(self.sequence, source, self.position, live).transpose(1, 2)

    def last(self, columns: int) -> Tensor:
        """(sequences, dim, columns): the newest inputs of each sequence, channel-last."""
        lengths = self.lengths[:, None]
        sequence = torch.arange(lengths.shape[0], device=lengths.device)[:, None]
        position = lengths - columns + torch.arange(columns, device=lengths.device)
        return self.read(
            sequence, position, lengths - 1, torch.ones_like(position, dtype=torch.bool)
        ).transpose(1, 2)
