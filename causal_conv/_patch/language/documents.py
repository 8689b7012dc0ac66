"""The documents of a packed batch, in the forms that a convolution and a recurrence take."""

import warnings
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.checks import refuse
from ..._runtime.extension import not_a_tensor

KEYWORD = "causal_conv_documents"

_WARNED: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class Documents:
    """The boundaries in one batch. All layers of a forward pass share one, and its work."""

    def __init__(self, owner: Any, ids: Tensor, cu_seqlens: Tensor | None = None) -> None:
        self.owner = owner  # the module that a warning is given once for
        self.ids = ids  # (batch, seqlen), as `seq_idx`
        self._cu_seqlens = cu_seqlens
        self._starts: Tensor | None = None

    def starts(self) -> Tensor:
        """(batch, seqlen): whether a token follows one of another document."""
        if self._starts is not None:
            return self._starts
        starts = F.pad(self.ids[:, 1:] != self.ids[:, :-1], (1, 0))
        if not torch.compiler.is_compiling():  # a traced checkpoint must have no side effects
            self._starts = starts
        return starts

    def has_cu_seqlens(self) -> bool:
        return self._cu_seqlens is not None or is_readable(self.ids)

    def cu_seqlens(self) -> Tensor | None:
        """The boundaries in the flattened batch, or None if each row is one document.

        Unless the caller gave them, their number makes the host wait for the device, once.
        """
        if self._cu_seqlens is None:
            starts = F.pad(self.starts()[:, 1:], (1, 0), value=True)
            self._cu_seqlens = F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        return self._cu_seqlens if len(self._cu_seqlens) > len(self.ids) + 1 else None

    def warn_once_if_packed(self, message: str) -> None:
        if not is_readable(self.ids) or message in _WARNED.get(self.owner, ()):
            return
        if self.cu_seqlens() is not None:
            _WARNED.setdefault(self.owner, set()).add(message)
            warnings.warn(f"causal_conv: {message}", stacklevel=2)


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may look at the values: not in a trace, nor in a captured graph."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return type(tensor) is Tensor and not tensor.is_meta and not is_captured


def _check_boundaries(cu_seqlens: Tensor, tokens: int) -> None:
    """Looks only at those on the CPU, since the host must not wait for a GPU."""
    if cu_seqlens.is_cpu and is_readable(cu_seqlens):
        values = cu_seqlens.tolist()
        if values[:1] != [0] or values != sorted(values) or values[-1] > tokens:
            raise refuse("cu_seq_lens_q", f"rise from 0 to at most {tokens}", values)


def given_documents(keywords: dict[str, Any], tokens: Tensor, owner: Any) -> Documents | None:
    """The documents that the keywords state. `tokens` is any tensor (batch, seqlen, ...)."""
    ids, cu_seqlens = keywords.get("seq_idx"), keywords.get("cu_seq_lens_q")
    cu_seqlens = keywords.get("cu_seqlens") if cu_seqlens is None else cu_seqlens
    for name, given in (("seq_idx", ids), ("cu_seq_lens_q", cu_seqlens)):
        if given is not None and not isinstance(given, Tensor):
            raise not_a_tensor(name, given)
    batch, seqlen = tokens.shape[:2]
    if ids is None and cu_seqlens is not None and seqlen > 1:
        _check_boundaries(cu_seqlens, batch * seqlen)
        places = torch.arange(batch * seqlen, device=cu_seqlens.device).view(batch, seqlen)
        ids = torch.searchsorted(cu_seqlens[1:].long(), places, right=True, out_int32=True)
    return None if ids is None else Documents(owner, ids, cu_seqlens)


def take_documents(keywords: dict[str, Any], hidden: Tensor, layer: Any) -> Documents | None:
    """Removes all that a layer's keywords say about packing, and returns it."""
    documents = keywords.pop(KEYWORD, None) or given_documents(keywords, hidden, layer)
    for name in ("seq_idx", "cu_seq_lens_q", "cu_seqlens"):
        keywords.pop(name, None)
    return documents
