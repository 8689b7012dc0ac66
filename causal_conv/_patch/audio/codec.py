"""The adapter that all parts of a codec share."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._dense import routes
from ..adapter import Adapter
from ..children import convs_in
from . import padding_cache as caches
from .stack import KINDS, Stack, span_of, walk_children


class CodecPart(Adapter):
    """A subclass gives a `walk`. By default that takes the children in their order."""

    library = "transformers"
    applies_weight_norm = True
    walk = staticmethod(walk_children)
    # Whether the layer's own code is faster on a GPU than our pass around torch's product.
    needs_our_product: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "parts" in vars(cls):
            KINDS.append(cls)

    def fused(self, x: Tensor, padding_cache: Any = None, **others: Any) -> Any:
        if others or x.dim() != 3:
            return NotImplemented
        if self.needs_our_product and not self.patched_dense and routes.lacks_fast_product(x):
            return NotImplemented
        if padding_cache is None:
            stack = Stack(self.patched_dense)
        elif caches.is_known(padding_cache):
            stack = caches.CachedStack(self.patched_dense, padding_cache)
        else:
            return NotImplemented
        stack.x = x
        self.walk(self, stack)
        return self.lay_out(stack.result(), x)

    @staticmethod
    def lay_out(y: Tensor, x: Tensor) -> Tensor:
        """Torch's results are contiguous, and people `view` them."""
        return y.contiguous()

    @classmethod
    def miniature(cls, layer: Any) -> Any:
        """SEANet keeps its sizes in tensors. On the meta device they must be computed anew."""
        small = super().miniature(layer)
        for padder in (module for module in small.modules() if hasattr(module, "padding_total")):
            span, stride = span_of(padder.conv), padder.conv.stride[0]
            total = span - stride
            sizes = {"kernel_size": span, "stride": stride, "padding_total": total}
            sizes |= {"padding_left": total - total // 2, "padding_right": total // 2}
            for name, size in sizes.items():
                if isinstance(old := getattr(padder, name, None), Tensor) and old.is_meta:
                    setattr(padder, name, torch.tensor(size))
        return small

    @classmethod
    def trial(cls, layer: Any) -> Iterator[Any]:
        layer.double()  # thirty random Snakes in a row amplify fp32's rounding past any tolerance
        convs = convs_in(layer)
        channels = convs[0].in_channels if convs else layer.alpha.numel()
        hop = math.prod(conv.stride[0] for conv in convs if not conv.transposed)
        yield layer(torch.randn(2, channels, 2 * hop + 3).double())
        yield layer(3 * torch.randn(1, channels, 8 * hop).double())
        if cache := caches.empty_cache(layer):
            for tokens in (hop, 3 * hop + 1, hop):
                y = layer(torch.randn(2, channels, tokens).double(), padding_cache=cache)
                yield y, cache.padding_cache
