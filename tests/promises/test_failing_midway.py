"""A stack of layers that runs out of memory at any point can be called again, and is right."""

import copy
import itertools
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from support import codecs, vaes
from torch.utils._python_dispatch import TorchDispatchMode

from causal_conv import Stream, nn
from causal_conv._dense import routes

pytestmark = [pytest.mark.not_emulated, pytest.mark.usefixtures("without_tf32")]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@contextmanager
def at_layer(n):
    """A GPU keeps its fused ops, which a dispatch mode would turn off."""
    layers = itertools.count()

    def failing(route, *arguments, **keywords):
        if next(layers) == n:
            raise torch.OutOfMemoryError
        return route(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patches:
        for name in ("convolve", "advance"):
            patches.setattr(routes, name, partial(failing, getattr(routes, name)))
        yield


class at_allocation(TorchDispatchMode):
    """The n-th op that makes a tensor finds no memory, and nor does any after it."""

    def __init__(self, n):
        super().__init__()
        self.left = n

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.left -= any(result.alias_info is None for result in op._schema.returns)
        if self.left < 0 and not any(result.alias_info for result in op._schema.returns):
            raise torch.OutOfMemoryError(str(op))
        return op(*args, **(kwargs or {}))


def failures(call, failure, step=1):
    """Yields after each failed call. They fail later and later, until one gets through."""
    for n in itertools.count(0, step):
        try:
            with failure(n):
                call()
        except torch.OutOfMemoryError:
            yield
        else:
            assert n >= 2 * step
            return


def own_stack():
    return torch.nn.Sequential(
        nn.DenseConv1d(2, 4, 3, start="replicate"),
        nn.CausalConv1d(4, 3),
        nn.TransposedConv1d(4, 3, 4, 2),
        torch.nn.Tanh(),
    )


@pytest.mark.parametrize("slots", [None, [2, -1, 1]])
@pytest.mark.parametrize(
    ("build", "failure"),
    [(own_stack, at_allocation), (lambda: codecs.decoder_of(codecs.vocoder()), at_layer)],
    ids=["own", "qwen"],
)
def test_a_stream_step(device, build, failure, slots):
    stream = Stream(build().to(device), slots=4)
    first, second = torch.randn(2, 3, stream.channels, 1, device=device)
    stream(first)
    undisturbed = copy.deepcopy(stream)
    before = dict(undisturbed.named_buffers())
    for _ in failures(partial(stream, second, slots), failure):
        assert_equal(dict(stream.named_buffers()), before)
    undisturbed(second, slots)
    torch.testing.assert_close(stream(first), undisturbed(first))


@pytest.mark.parametrize("name", ["wan", "ltx2"])
@torch.no_grad()
def test_a_vae_decode(device, name):
    """Wan's has two chunks, so a failure leaves its cache of frames partly written."""
    vae, patched = vaes.pair(name, device)
    z, other = torch.randn(2, 1, vae.config.get("z_dim") or vae.config.latent_channels, 2, 2, 2)
    z, other = z.to(device), other.to(device)
    expected = copy.deepcopy(vae).double().decode(z.double()).sample
    for _ in failures(partial(patched.decode, other), at_layer, step=5):
        codecs.assert_near(patched.decode(z).sample, expected)
