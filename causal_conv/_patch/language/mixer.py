"""What the adapters for transformers' short convolutions share: their filter, and their trial."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..adapter import Adapter
from ..children import is_filter
from ..copies import miniature
from ..retype import runs_own_methods
from .call import CACHE_NAMES, Call, first_given, masked
from .documents import KEYWORD
from .packages import in_pytorch

# (tokens, scale): a prefill, a chunk, a step, a chunk shorter than the filter, and another step.
_CHUNKS = ((6, 1), (5, 1), (1, 1), (2, 30), (1, 1))
_IS_UNFUSED = (
    "a layer got an argument that only its own code knows. Leave that layer out with include, or "
    "give each document a row"
)


class Mixer(Adapter):
    library = "transformers"
    filter_name: ClassVar[str] = "conv1d"
    mask_name: ClassVar[str | None] = "attention_mask"
    conv_idx = 0  # which of a cache's conv states is this layer's, unless the layer says

    @classmethod
    def matches(cls, layer: Any) -> bool:
        conv = getattr(layer, cls.filter_name, None)
        return is_filter(conv) and hasattr(layer, "layer_idx") and super().matches(layer)

    def runs_fused(self: Any) -> bool:
        """Whether a call will get our code, and nobody else's in its place or around it."""
        is_ours = getattr(type(self), self.replaces) is type(self)._entry
        is_ours = is_ours and (
            "forward" not in self.__dict__ or runs_own_methods(self, ["forward"])
        )
        return is_ours and bool(self.is_intact())

    def run_unfused(self, *arguments: Any, **keywords: Any) -> Any:
        if (documents := keywords.pop(KEYWORD, None)) is not None:
            documents.expect_unpacked(_IS_UNFUSED)
            keywords.pop("seq_idx", None)
        return super().run_unfused(*arguments, **keywords)

    @classmethod
    def decorate(cls, fused: Callable[..., Any]) -> Any:
        """Brings the filter to its device, where accelerate has offloaded it."""
        from transformers.integrations.accelerate import force_accelerate_hooks

        is_entry = cls.replaces == "forward"
        return force_accelerate_hooks(cls.filter_name)(fused) if is_entry else fused

    @classmethod
    def miniature(cls, layer: Any) -> Any:
        """The sizes stay, as heads tie them together. Only the projections are costly."""
        small = miniature(layer, lambda size: size)
        small.layer_idx = 0
        # The `kernels` package gives a layer these. Here they are as before `kernelize`.
        file = vars(sys.modules[type(small).__module__])
        functions = [f for f in file.values() if isinstance(f, torch.nn.Module)]
        small._kernel_funcs = {f.kernel_layer_name: type(f)() for f in functions}
        return small

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        from transformers.cache_utils import Cache, LinearAttentionLayer

        width = cls.input_size(layer)

        def run(tokens: int, scale: float, cache: Any = None, **keywords: Any) -> Any:
            hidden = scale * torch.randn(2, tokens, width)
            keywords[cache_name] = cache
            with in_pytorch():
                return method(hidden, **keywords, **cls.trial_keywords(layer, tokens))

        method = getattr(layer, cls.replaces)
        cache_name = next(n for n in inspect.signature(method).parameters if n in CACHE_NAMES)
        yield run(6, 1)
        yield run(3, 1e-3)
        mask = torch.arange(6) >= torch.tensor([[0], [2]])
        left_padded: dict[str, Any] = {cls.mask_name: mask} if cls.mask_name else {}
        for records in (False, True):
            states = getattr(layer, "conv_idx", cls.conv_idx) + 1
            cache = Cache([slot := LinearAttentionLayer(number_of_states=states)])
            if records:
                slot.activate_past_recording()
            # Kimi Linear of 5.17 fails to record a step.
            for i, chunk in enumerate(_CHUNKS[:2] if records else _CHUNKS):
                yield run(*chunk, cache, **(left_padded if i == 0 else {}))
                yield vars(slot)

    @classmethod
    def trial_keywords(cls, layer: Any, tokens: int) -> dict[str, Any]:
        return {}

    @classmethod
    def input_size(cls, layer: Any) -> int:
        return int(getattr(layer, cls.filter_name).in_channels)


class TokenMixer(Mixer):
    """A layer that stands where attention would, and is called as attention is."""

    def fused(
        self,
        hidden: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache_params: Any = None,
        seq_idx: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        cache = first_given(cache, past_key_values, cache_params)
        call = Call(self, hidden, cache, {**keywords, "seq_idx": seq_idx}, attention_mask)
        return self.mix(masked(hidden, attention_mask), call)

    def mix(self, hidden: Tensor, call: Call) -> Tensor:
        raise NotImplementedError
