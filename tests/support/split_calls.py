"""Whole calls of the split functions. With their parts joined, they are checked as causal ones."""

from dataclasses import dataclass
from itertools import accumulate
from types import SimpleNamespace

import torch

import causal_conv
from support import lay_out, oracle, split_oracle
from support.calls import Prefill, Update


@dataclass(kw_only=True)
class InParts:
    """`dim` follows from `sizes`."""

    sizes: tuple = (8, 8, 16)
    l2norm: tuple | None = (4, 4, None)
    eps: float = 1e-6

    def __post_init__(self):
        assert (self.gated, self.residual, self.out_layout) == (False, False, None)
        self.dim = sum(self.sizes)

    @property
    def parts(self):
        return {"sizes": self.sizes, "l2norm": self.l2norm, "eps": self.eps}

    def expect_dense(self, parts):
        assert type(parts) is tuple
        for part, size in zip(parts, self.sizes, strict=True):
            assert (part.shape, part.dtype) == ((self.batch, size, self.seqlen), self.dtype)
            assert part.mT.is_contiguous()


@dataclass(kw_only=True)
class Split(InParts, Prefill):
    """The gradient of each part is a tensor of its own, in `dy_layout` or else channel-last."""

    unused: tuple = ()  # the parts that get no gradient; not all of them

    def check(self, device, functions=causal_conv):
        """Returns the names of the kernels that ran."""

        def joined(*arguments, residual, return_final_states, **keywords):
            results = functions.split_conv1d_fn(
                *arguments, **self.parts, return_final_states=return_final_states, **keywords
            )
            parts = results[0] if return_final_states else results
            self.expect_dense(parts)
            for part in parts:
                if part.requires_grad:
                    part.register_hook(self.lay_out_gradient)
            y = torch.cat([p.detach() if i in self.unused else p for i, p in enumerate(parts)], 1)
            return (y, results[1]) if return_final_states else y

        return super().check(device, SimpleNamespace(causal_conv1d_fn=joined))

    def lay_out_gradient(self, dy):
        return None if dy is None else lay_out(dy, self.dy_layout or "channel_last")

    def ask_oracle(self, function, *arguments, dy, **keywords):
        assert function is oracle.convolve
        dy, ends = dy.clone(), list(accumulate(self.sizes))
        for i in self.unused:
            dy[:, ends[i] - self.sizes[i] : ends[i]] = 0
        return super().ask_oracle(
            split_oracle.convolve, *arguments, dy=dy, **self.parts, **keywords
        )


@dataclass(kw_only=True)
class SplitUpdate(InParts, Update):
    def check(self, device, functions=causal_conv):
        """Returns the names of the kernels that ran."""

        def joined(*arguments, residual, out, **keywords):
            parts = functions.split_conv1d_update(*arguments, **self.parts, **keywords)
            self.expect_dense(parts)
            return torch.cat(parts, 1)

        return super().check(device, SimpleNamespace(causal_conv1d_update=joined))

    def ask_oracle(self, function, *arguments, **keywords):
        assert function is oracle.update
        return super().ask_oracle(split_oracle.update, *arguments, **self.parts, **keywords)
