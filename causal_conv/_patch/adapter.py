"""The base class of all that `patch` knows about other libraries' layers."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from ..nn._conv import ShownAsOurs
from .children import convs_in
from .copies import miniature

ADAPTERS: list[type["Adapter"]] = []


class Adapter(ShownAsOurs):
    """What is particular to one kind of layer. `patch` mixes it into the layer's class.

    A subclass that sets `parts` is registered as it is imported. It needs `library`, `fused` and
    `trial`, and the other members have defaults. `self` is the layer, so a member must not share a
    name with a child or a parameter.

    **Choosing.** A layer is a candidate if its class is from `library` and `matches` it. It takes
    the first adapter whose proof passes, so relatives need not be told apart by name. Under
    `strict=True`, a candidate that none takes is an error. A layer may be a convolution itself.

    **Proving.** `trial` runs on a `miniature` of the layer as it is, and on one that is fused. All
    that it yields must agree, and in training mode so must the gradients of its first result. That
    is done once for each class and set of attributes, in fp32 on the CPU.

    **Children.** The proof notes which descendants the original calls, and which `fused` calls.
    - One that `fused` calls is patched in its own right, so blocks nest.
    - One that it does not call is not patched or listed. Read its `weight` once a call, since that
      may run a parametrisation, and keep nothing between calls.
    - If the original does call such a one, the layer's own method runs for as long as the child has
      a hook (torch's, accelerate's or diffusers'), a wrapper, a replaced method or another class.
      So whether `fused` calls a child must not depend on the device, the dtype or the sizes.

    The layer's own method also runs once anyone has replaced it or a function that it uses, and
    for a call that sets a parameter which `fused` does not name.
    """

    library: ClassVar[str]  # the top-level package, such as "diffusers"
    parts: ClassVar[tuple[str, ...]]  # attributes that such a layer has, children as a rule
    replaces: ClassVar[str] = "forward"
    # Whether `fused` runs the hook of torch's older weight norm on the children that it only reads.
    applies_weight_norm: ClassVar[bool] = False

    # `patch` sets these in the class that joins an adapter and a layer.
    unfused: ClassVar[Any]  # the layer's own class
    patched_dense: ClassVar[bool]  # whether it was given `dense=True`
    uncalled: ClassVar[tuple[str, ...]]  # the descendants that `fused` does not call
    is_intact: Callable[[], bool]  # whether nothing keeps `fused` from running

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "parts" in vars(cls):
            ADAPTERS.append(cls)

    def fused(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs in place of the method that it `replaces`.

        It gets the first argument by position, and the others that the caller gave by the library's
        names, so it needs the library's defaults. Lists and caches are the caller's own objects.
        Read settings here, since users change them after `patch`. To leave a call to the layer's
        own method, return `NotImplemented` before changing anything. Both may therefore meet the
        other's cache.
        """
        raise NotImplementedError

    def run_unfused(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.unfused, self.replaces)(self, *arguments, **keywords)

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        """Calls a miniature in each way that its model does, and yields results and caches.

        Each is a tensor, or any nest of lists, tuples and dicts, and is copied at once. Draw inputs
        with `torch.randn`, which is seeded and in fp32 here. Several scales show eps and clamps.
        """
        raise NotImplementedError

    @classmethod
    def matches(cls, layer: Any) -> bool:
        """Whether `layer` is of this kind. Its children may be wrapped, as by PEFT."""
        return all(hasattr(layer, part) for part in cls.parts)

    @classmethod
    def obstacle(cls, layer: Any) -> str | None:
        """Why a layer of this kind cannot be fused, where the proof would not show it."""
        return None

    @classmethod
    def miniature(cls, layer: Any) -> Any:
        """A copy with the layer's attributes, fewer channels, and room for random weights.

        The greatest common divisor of its convolutions' channels, of those from 32 up, becomes 8,
        and each size that it divides shrinks with it. `copies.miniature` takes any other rule.
        """
        channels = [n for conv in convs_in(layer) for n in (conv.in_channels, conv.out_channels)]
        unit = math.gcd(*(n for n in channels if n >= 32))
        return miniature(layer, lambda n: n // unit * 8 if unit >= 32 and n % unit == 0 else n)

    @classmethod
    def decorate(cls, fused: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `fused`, in a decorator that the library puts on its own method."""
        return fused
