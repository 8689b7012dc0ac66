"""Switches the modules of a built model to our kernels, and back.

Nothing here imports another library until one of its layers has been met.
"""

import logging
from collections.abc import Callable

from torch.nn import Module

from . import conv, fusion
from .adapter import Adapter
from .bytecode import uncalled_children
from .children import modules_under
from .retype import retype

# isort: off
# Each package of adapters registers them as it is imported.
from . import audio, language, video  # noqa: F401

# isort: on

__all__ = ["patch", "unpatch"]

_log = logging.getLogger("causal_conv")
_UNKNOWN = (
    "we do not know it. One that imports causal_conv1d, as Mamba's does, needs the drop-in package"
)


def patch(
    model: Module,
    *,
    dense: bool = False,
    pointwise: bool = True,
    include: Callable[[str, Module], bool] | None = None,
    strict: bool = False,
) -> list[str]:
    """Switches `model` to our kernels in place, and returns the names of the modules changed.

    It fuses the layers of other libraries that it has an adapter for, once a tiny copy has given
    the original's results on the CPU. It also takes torch's Conv1d, Conv2d and Conv3d where they
    have one input channel a group or a 1x1 filter, but for depthwise ones whose stride is as large
    as their filter. They may be parametrised, or of a subclass that ends in `_conv_forward`.

    Parameters, hooks and the state dict stay as they are. The logger "causal_conv" gives the reason
    for each convolution that is left, at level INFO, and warns of layers that are left. Neither
    these nor modules that are patched already are listed.

    Args:
        dense: take the other convolutions too: the same numbers in every process, at times slower
            than cuDNN.
        pointwise: whether to take dense 1x1 filters.
        include: take only the modules for which `include(name, module)` is true.
        strict: raise, and change nothing, if a layer of a kind that we fuse has to be left.
    """
    modules = _named_modules(model)
    fusion.forget_proofs()
    layers, convs, uncalled = {}, [], set[Module]()
    left: dict[str, list[str]] = {}  # names, by their class and reason
    for name, module in modules:  # a parent comes before its children
        if module in uncalled:
            continue
        is_included = not include or include(name, module)
        fused = type(module) if isinstance(module, Adapter) else None
        kind, reason = type(module).__name__, None
        if fused is None and is_included:
            fused, reason = fusion.fused_class(module, dense)
            if fused:
                layers[module] = fused
            elif reason and strict:
                raise RuntimeError(f"causal_conv: patch cannot fuse {name!r} ({kind}): {reason}")
        children = fused.uncalled if fused else uncalled_children(module)
        uncalled.update(modules_under(module, children))
        is_unknown = children and not language.unknown.runs_on_the_drop_in(module)
        if fused is None and is_included and (reason or is_unknown):
            left.setdefault(f"({kind}): {reason or _UNKNOWN}", []).append(name)
        if fused is None and conv.is_on_torch(module):
            reason = conv.obstacle(module, dense, pointwise) if is_included else "include is false"
            if reason is None:
                convs.append(module)
            else:
                _log.info("causal_conv: patch left %r to torch: %s", name, reason)

    for module, fused in layers.items():
        retype(module, fused)
    for module in convs:
        conv.switch(module)
    language.stack.install(model)
    for why, names in left.items():
        _log.warning("causal_conv: patch left %d layer(s), first %r %s", len(names), names[0], why)
    return _names_of({*layers, *convs}, modules)


def unpatch(model: Module) -> list[str]:
    """Undoes `patch` in place, and returns the names of the modules changed."""
    modules = _named_modules(model)
    language.stack.uninstall(model)
    return _names_of({m for _, m in modules if fusion.restore(m) or conv.restore(m)}, modules)


def _named_modules(model: Module) -> list[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"causal_conv: model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def _names_of(changed: set[Module], modules: list[tuple[str, Module]]) -> list[str]:
    """PEFT's `original_module` is not listed, since it runs only while PEFT is switched off."""
    return [
        name for name, m in modules if m in changed and "original_module" not in name.split(".")
    ]
