"""Where the documents of a packed batch start, however the caller has marked them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.checks import refuse
from ..._runtime.extension import not_a_tensor

KEYWORD = "causal_conv_documents"
BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "cu_seqlens")
PACKED = "causal_conv: this batch is packed, and its documents would mix, since "


class Documents:
    """The boundaries in one batch. All layers of a forward pass share one, and its work."""

    def __init__(self, ids: Tensor, cu_seqlens: Tensor | None = None) -> None:
        self.ids = ids  # (batch, seqlen), as `seq_idx`
        self.starts = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0))  # false for a row's first token
        self._cu_seqlens = cu_seqlens

    def expect_unpacked(self, reason: str) -> None:
        """Asserts on the device, so the host need not wait. CUDA takes 254 characters of text."""
        if not torch.jit.is_tracing():  # type: ignore[attr-defined]
            torch._assert_async(~self.starts.any(), PACKED + reason)

    def has_cu_seqlens(self) -> bool:
        return self._cu_seqlens is not None or is_readable(self.ids)

    def cu_seqlens(self) -> Tensor | None:
        """The boundaries in the flattened batch, or None if each row is one document.

        Unless the caller gave them, their number makes the host wait for the device, once.
        """
        if self._cu_seqlens is None:
            starts = F.pad(self.starts[:, 1:], (1, 0), value=True)
            self._cu_seqlens = F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        return self._cu_seqlens if len(self._cu_seqlens) > len(self.ids) + 1 else None


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may look at the values: not in a trace, nor in a captured graph."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return type(tensor) is Tensor and not tensor.is_meta and not is_captured


def starting_at(starts: Tensor, real: Tensor | None) -> Documents:
    """`real` is false at padding. Neither that nor a row's first real token is a boundary."""
    if real is not None:
        starts = starts & real & (real.cumsum(1) > 1)
    return Documents(starts.cumsum(1, dtype=torch.int32))


def given_documents(
    keywords: dict[str, Any], tokens: Tensor, real: Tensor | None
) -> Documents | None:
    """The documents that the keywords state. `tokens` is any tensor (batch, seqlen, ...)."""
    for name in BOUNDARIES:
        if keywords.get(name) is not None and not isinstance(keywords[name], Tensor):
            raise not_a_tensor(name, keywords[name])
    ids, cu_seqlens = keywords.get("seq_idx"), keywords.get("cu_seq_lens_q")
    cu_seqlens = keywords.get("cu_seqlens") if cu_seqlens is None else cu_seqlens
    batch, seqlen = tokens.shape[:2]
    if ids is not None and ids.shape != (batch, seqlen):
        raise refuse("seq_idx", f"have shape {(batch, seqlen)}", tuple(ids.shape))
    if ids is None and cu_seqlens is not None and seqlen > 1:
        _check_boundaries(cu_seqlens, batch * seqlen)
        ends = cu_seqlens[1:].to(tokens.device, torch.long)
        places = torch.arange(batch * seqlen, device=ends.device)
        if real is not None:  # flash attention's boundaries count only the real tokens
            places = torch.where(ends[-1] == real.sum(), real.flatten().cumsum(0) - 1, places)
        ids = torch.searchsorted(ends, places.view(batch, seqlen), right=True, out_int32=True)
    if ids is None:
        return None
    documents = Documents(ids.to(tokens.device), cu_seqlens)
    return documents if real is None else starting_at(documents.starts, real)


def _check_boundaries(cu_seqlens: Tensor, tokens: int) -> None:
    """Looks only at those on the CPU, since the host must not wait for a GPU."""
    if cu_seqlens.is_cpu and is_readable(cu_seqlens):
        values = cu_seqlens.tolist()
        if values[:1] != [0] or values != sorted(values) or values[-1] > tokens:
            raise refuse("cu_seq_lens_q", f"rise from 0 to at most {tokens}", values)


def restarts(positions: Tensor, real: Tensor | None, is_tree: bool) -> Tensor:
    """Where positions return to the row's lowest, or go back at all.

    Only the first counts if `is_tree`, since positions go back within a tree of drafts too.
    """
    goes_back, counted = F.pad(positions[:, 1:] < positions[:, :-1], (1, 0)), positions
    if real is not None:  # the positions of padding mean nothing
        goes_back = goes_back & F.pad(real[:, :-1], (1, 0))
        counted = torch.where(real, positions, positions.max())
    is_lowest = positions == counted.amin(1, keepdim=True)
    return is_lowest if is_tree else is_lowest | goes_back


def visible(mask: Tensor) -> Tensor:
    return mask > -1e3 if mask.is_floating_point() else mask.bool()


def read_square_mask(mask: Tensor, batch: int, seqlen: int) -> tuple[Tensor, Tensor]:
    """Which tokens start a document, and which are real, by a 4-D mask of attention."""
    sees = visible(mask[:, 0, :, :seqlen].expand(batch, seqlen, seqlen))
    # No token sees padding. But transformers lets a token see everything if it would otherwise see
    # nothing, so those do not count. The last token may rightly see everything.
    sees_all = F.pad(sees.all(2)[:, :-1], (0, 1))
    real = (sees & ~sees_all[:, :, None]).any(1)
    return ~sees.tril(-1).any(2), real
