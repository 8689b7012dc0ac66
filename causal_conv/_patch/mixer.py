"""How a layer of transformers is recognised, and given a fused method in place of its own."""

import functools
import sys
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..nn._conv import ShownAsOurs
from .call import Call, masked
from .retype import own_class, retype, runs_own_methods
from .source import fingerprint

_KINDS: list[type["Mixer"]] = []


class Mixer(ShownAsOurs):
    """Mixed into a layer's class, ahead of it. There is a subclass for each kind of layer.

    A layer is of a kind if the methods that the kind `replaces` have one of its `fingerprints`,
    whatever the layer is called. When a release of transformers changes them, read the change,
    follow it here, and add `source.fingerprint(layer, replaces)` under that release.
    """

    fingerprints: ClassVar[dict[str, str]]  # each by the first release that has it
    replaces: ClassVar[tuple[str, ...]] = ("forward",)
    filter_name: ClassVar[str] = "conv1d"
    # These two are set in the class that joins a kind and a layer.
    unfused: ClassVar[Any]
    modeling: ClassVar[Any]  # the layer's Python module

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "fingerprints" in vars(cls):
            _KINDS.append(cls)

    @classmethod
    def accepts(cls, layer: Any) -> bool:
        """Whether the parts and settings of a layer of this kind are ones that we can run."""
        return bool(getattr(layer, cls.filter_name).dilation == (1,))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class made at run time by its name.
        return new_fused, (self.unfused,), self.__getstate__()  # type: ignore[attr-defined]


class TokenMixer(Mixer):
    """A layer that stands where attention would, and is called as attention is."""

    def forward(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        call = Call(self, hidden_states, cache, {**keywords, "seq_idx": seq_idx})
        return self.mix(masked(hidden_states, attention_mask), call)

    def mix(self, hidden: Tensor, call: Call) -> Tensor:
        raise NotImplementedError


def switch(module: Any) -> bool:
    """Fuses `module` if it is a layer that we know, and says whether it did."""
    layer = own_class(module)
    filters = [name for name, child in module.named_children() if _is_depthwise(child)]
    kind = _kind_of(layer) if filters else None
    if kind is None or kind.filter_name not in filters:
        return False
    if not (runs_own_methods(module, kind.replaces) and kind.accepts(module)):
        return False
    retype(module, layer, _fused_class(kind, layer))
    return True


def restore(module: Any) -> bool:
    if not isinstance(module, Mixer):
        return False
    fused = next(kind for kind in type(module).__mro__ if "unfused" in vars(kind))
    retype(module, fused, module.unfused)
    return True


def new_fused(layer: Any) -> Any:
    """An empty layer for pickle to fill. It stays unfused under a release that we do not know."""
    kind = _kind_of(layer)
    if kind is None:
        message = f"causal_conv: this {layer.__name__} is not recognised, and loads unpatched"
        warnings.warn(message, stacklevel=2)
    return object.__new__(layer if kind is None else _fused_class(kind, layer))


def _is_depthwise(conv: Any) -> bool:
    return (
        isinstance(conv, torch.nn.Conv1d)
        and conv.in_channels == conv.out_channels == conv.groups
        and conv.stride == (1,)
    )


def _kind_of(layer: type) -> Any:
    if not hasattr(sys.modules.get(layer.__module__), "force_accelerate_hooks"):
        return None
    matches = (k for k in _KINDS if fingerprint(layer, k.replaces) in k.fingerprints.values())
    return next(matches, None)


@functools.cache
def _fused_class(kind: Any, layer: type) -> Any:
    modeling, entry = sys.modules[layer.__module__], kind.replaces[0]
    # The decorator brings the filter to its device, where accelerate has offloaded it.
    method = modeling.force_accelerate_hooks(kind.filter_name)(getattr(kind, entry))
    members = {entry: method, "unfused": layer, "modeling": modeling, "__module__": __name__}
    return type(f"Fused{layer.__name__}", (kind, layer), members)
