"""Imports causal_conv beside a torch that lacks one private name, and uses it.

    python without_private_name.py DEVICE MODULE:NAME...

Each name gets a forked process. It comes back after the import, since a release that renamed it
would have followed suit in its own code.
"""

import importlib
import os
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close


def formula(x, weight):
    return F.conv1d(F.pad(x, (2, 0)), weight[:, None], groups=4)


def check_gradients(function, x, weight):
    def loss(f):
        return lambda x: f(x, weight).square().sum()

    def gradient(f):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(loss(f)(leaf), leaf)[0]

    assert_close(function(x, weight), formula(x, weight))
    assert_close(gradient(function), gradient(formula))
    assert_close(torch.func.grad(loss(function))(x), gradient(formula))
    with forward_ad.dual_level():
        y = function(forward_ad.make_dual(x, x), weight)
        assert_close(forward_ad.unpack_dual(y).tangent, formula(x, weight))


def use(causal_conv, device, compiles):
    from causal_conv._runtime.extension import trace_kernels

    torch.backends.cudnn.allow_tf32 = False
    x, weight = torch.randn(2, 4, 6, device=device), torch.randn(4, 3, device=device)
    with trace_kernels() as kernels:
        check_gradients(causal_conv.causal_conv1d_fn, x, weight)
    assert kernels
    check_gradients(
        lambda x, w: causal_conv.conv1d(x, w[:, None], None, 1, 2, 1, 4)[..., :6], x, weight
    )

    def step(pool):
        return causal_conv.causal_conv1d_update(x[..., 2], pool[1], weight)

    pool = torch.stack([x[..., 4:], x[..., :2]])
    product = (pool * weight[0, 0].clone().requires_grad_()).sum()
    y = (torch.compile(step, backend="aot_eager", fullgraph=True) if compiles else step)(pool)
    assert_close(y, formula(x, weight)[..., 2])
    assert_close(pool, torch.stack([x[..., 4:], x[..., 1:3]]))
    try:
        product.backward()
    except RuntimeError:
        pass
    else:
        raise AssertionError("autograd did not see the pool change")

    buffer = torch.cat([x, x], 2)
    leaf = weight.clone().requires_grad_()
    y = causal_conv.causal_conv1d_fn(buffer[..., :6], leaf, final_states_out=buffer[..., 6:8])
    assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in (y, formula(x, leaf))))


def run_without(path, device):
    module, _, name = path.partition(":")
    owner = importlib.import_module(module)
    value = getattr(owner, name)
    delattr(owner, name)
    causal_conv = importlib.import_module("causal_conv")
    setattr(owner, name, value)
    use(causal_conv, device, compiles=name == "FunctionalTensorMode")


def main(device, *paths):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # once for all, and while torch is whole
    importlib.import_module("torch._decomp.decompositions_for_jvp")
    for path in paths:
        if os.fork() == 0:
            try:
                run_without(path, device)
                print(path, flush=True)
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
