"""What `patch` does for any adapter, shown with a small one for Mimi's residual block."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.models.mimi import modeling_mimi as mimi

import causal_conv
from causal_conv._patch import adapter, fusion

pytestmark = pytest.mark.not_emulated


@pytest.fixture
def runs(monkeypatch):
    """Leaves two adapters registered, and lists the class and `dense` of each call they take."""
    registered, runs = [], []
    for module in (adapter, fusion):
        monkeypatch.setattr(module, "ADAPTERS", registered)

    class Conv(adapter.Adapter):
        library, parts = "transformers", ("conv", "padding_total")

        def fused(self, x):
            runs.append(("conv", self.patched_dense))
            return F.conv1d(F.pad(x, (self.conv.kernel_size[0] - 1, 0)), *tensors(self.conv))

        @classmethod
        def trial(cls, layer):
            conv = next(module for module in layer.modules() if isinstance(module, nn.Conv1d))
            yield layer(torch.randn(2, conv.in_channels, 5))

    class Block(Conv):
        """It calls its first convolution, and only reads the rest."""

        parts = ("block", "shortcut")

        def fused(self, x):
            if x.shape[2] == 1:
                return NotImplemented
            runs.append(("block", self.patched_dense))
            return x + F.conv1d(F.elu(self.block[1](F.elu(x))), *tensors(self.block[3].conv))

    return runs


def tensors(conv):
    return conv.weight, conv.bias


def block(channels=64, **options):
    torch.manual_seed(0)
    return mimi.MimiResnetBlock(mimi.MimiConfig(**options), channels, [1, 1])


def signal():
    return torch.linspace(-40, 40, 64 * 6).sin().view(1, 64, 6)


def test_blocks_nest_and_what_is_only_read_is_not_listed(runs):
    patched = block()
    assert causal_conv.patch(patched, dense=True) == ["", "block.1"]
    for twin in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        runs.clear()
        assert_close(twin(hidden_states=signal()), block()(signal()))
        assert runs == [("block", True), ("conv", True)]
    assert causal_conv.unpatch(twin) == ["", "block.1"]


def test_one_proof_serves_layers_that_are_alike(runs):
    causal_conv.patch(block())
    once = len(runs)
    model = nn.Sequential(block(), block(), block())
    assert len(causal_conv.patch(model)) == 6
    assert len(runs) == 2 * once


def test_an_option_that_the_adapter_ignores_fails_the_proof(runs):
    model = block()
    model.block[2].alpha = 0.99
    with pytest.raises(RuntimeError, match=r"cannot fuse '' \(MimiResnetBlock\).*differ"):
        causal_conv.patch(model, strict=True)
    assert causal_conv.unpatch(model) == []
    assert causal_conv.patch(model) == ["block.1", "block.3"]


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.base_layer = inner

    def forward(self, x):
        return 2 * self.base_layer(x)


CHANGES = {
    "hook": lambda m: m.block[2].register_forward_hook(lambda _, __, y: 2 * y),
    "pre-hook": lambda m: m.block[3].conv.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "wrapper": lambda m: setattr(m.block[3], "conv", Doubled(m.block[3].conv)),
    "class": lambda m: m.block.__setitem__(0, nn.ReLU()),
    "forward": lambda m: setattr(m.block[2], "forward", torch.tanh),
    "method": lambda m: setattr(m.block[3].conv, "_conv_forward", lambda x, w, b: F.conv1d(x, w)),
    "offloading": lambda m: pytest.importorskip("accelerate").cpu_offload(m, torch.device("cpu")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("patched_first", [False, True])
def test_a_changed_child_is_called(runs, change, patched_first):
    plain, patched = block(), block()
    if patched_first:
        causal_conv.patch(patched)
    for model in (plain, patched):
        CHANGES[change](model)
    assert "" not in causal_conv.patch(patched)
    runs.clear()
    assert_close(patched(signal()), plain(signal()))
    assert ("block", False) not in runs


def test_a_parametrised_child_stays_fused(runs):
    plain, patched = block(), block()
    for model in (plain, patched):
        conv = nn.utils.parametrizations.weight_norm(model.block[3].conv)
        conv.parametrizations.weight.original0.detach().mul_(2)
    assert "" in causal_conv.patch(patched)
    runs.clear()
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    assert_close(compiled(signal()), plain(signal()))
    assert ("block", False) in runs


def test_calls_that_the_adapter_does_not_take(runs):
    patched, x = block(), signal()
    causal_conv.patch(patched)
    runs.clear()
    assert_close(patched(x[..., :1]), block()(x[..., :1]))
    with pytest.raises(AttributeError, match="update"):  # the library's code tries to use it
        patched(x, padding_cache=object())
    assert runs == [("conv", False)]
    patched(x, None)
    assert ("block", False) in runs


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_proof_under_another_default_dtype(runs, dtype):
    model = block()
    torch.set_default_dtype(dtype)
    try:
        assert "" in causal_conv.patch(model, strict=True)
    finally:
        torch.set_default_dtype(torch.float32)
