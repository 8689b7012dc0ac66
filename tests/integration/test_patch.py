"""What `patch` takes, lists and leaves alone in transformers' models, and `unpatch`."""

import functools
import importlib
import logging
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import stand_in
from support.models import OpsRun, assert_agree, build, first_mixer, pair, reloaded, train
from torch.distributed.fsdp import FSDPModule, fully_shard

import causal_conv

pytestmark = pytest.mark.not_emulated

LAYERS = ["model.layers.0.conv", "model.layers.2.conv"]


@pytest.fixture
def log(caplog):
    """Gives the lines that causal_conv has logged."""
    caplog.set_level(logging.INFO, "causal_conv")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "causal_conv"]


@pytest.mark.parametrize(
    ("family", "names"), [("lfm2", LAYERS), ("qwen3_next", ["model.layers.0.linear_attn"])]
)
def test_parameters_stay_and_a_second_patch_does_nothing(family, names, log):
    model = build(family, "cpu")
    before = dict(model.named_parameters())
    assert causal_conv.patch(model) == names
    assert list(model.state_dict()) == list(before)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert causal_conv.patch(model) == []
    assert log() == []


def test_save_pretrained_gives_an_ordinary_checkpoint(tmp_path):
    plain, patched = pair("lfm2", "cpu")
    patched.save_pretrained(tmp_path)
    assert_agree(train(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), train(plain))


def _own_forward(layer):
    layer.forward = lambda hidden_states, **_: hidden_states


def _subclass(layer):
    layer.__class__ = type("Lfm2ShortConv", (type(layer),), {})


@pytest.mark.parametrize("change", [_own_forward, _subclass])
def test_a_layer_that_someone_changed_is_left_alone(change, log):
    model = build("lfm2", "cpu")
    layer = model.get_submodule(LAYERS[0])
    change(layer)
    kind = type(layer)
    assert causal_conv.patch(model) == LAYERS[1:]
    assert type(layer) is kind
    (line,) = log()
    assert f"left 1 layer(s), first '{LAYERS[0]}' (Lfm2ShortConv): its class or one of" in line


@pytest.mark.parametrize("method", ["forward", "fix_query_key_value_ordering"])
def test_a_wrapped_method_is_not_taken_for_the_known_one(method, monkeypatch, log):
    model = build("qwen3_next", "cpu")
    layer = type(first_mixer(model))
    known = getattr(layer, method)
    monkeypatch.setattr(layer, method, functools.wraps(known)(lambda *a, **k: 2 * known(*a, **k)))
    assert causal_conv.patch(model) == []
    assert len(log()) == 1


def test_another_activation_is_left_alone():
    assert causal_conv.patch(build("qwen3_5", "cpu", hidden_act="gelu")) == []


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
def test_a_filter_that_its_parent_never_calls_is_not_listed(family, log):
    model = build(family, "cpu")
    with stand_in.importable(with_compat=True):
        importlib.import_module("causal_conv1d")
        assert causal_conv.patch(model) == []
    assert not log()  # The drop-in package serves such a layer.
    with stand_in.importable(with_compat=False):
        assert causal_conv.patch(model) == []
    (line,) = log()
    assert "left 2 layer(s), first 'backbone.layers.0.mixer'" in line
    assert "drop-in package" in line


class TwoFilters(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = (torch.nn.Conv1d(4, 4, 3, groups=4) for _ in range(2))

    def forward(self, x):
        return F.conv1d(self.called(x.to(self.called.weight.dtype)), self.read.weight, groups=4)


def test_a_filter_that_is_read_and_called_is_listed():
    assert causal_conv.patch(TwoFilters()) == ["called"]


def test_pointwise_and_include():
    def convs():
        return torch.nn.Sequential(
            *(torch.nn.Conv1d(4, 4, *a) for a in [(1,), (3,), (3, 1, 0, 1, 4)])
        )

    assert causal_conv.patch(convs(), pointwise=False) == ["2"]
    assert causal_conv.patch(convs(), pointwise=False, dense=True) == ["1", "2"]
    assert causal_conv.patch(convs(), include=lambda _, m: getattr(m, "groups", 0) == 1) == ["0"]
    model = build("lfm2", "cpu")
    assert causal_conv.patch(model, include=lambda name, _: ".0." not in name) == LAYERS[1:]


def test_a_recurrence_from_the_hub_stays_in_use():
    def from_hub(self, *arguments, **keywords):
        calls.append(keywords["use_qk_l2norm_in_kernel"])
        return type(self).forward(self, *arguments, **keywords)

    (plain, patched), calls = pair("qwen3_5", "cpu"), []
    if not hasattr(first_mixer(patched), "_kernel_funcs"):
        pytest.skip("needs the kernels package")
    wrapper = first_mixer(patched)._kernel_funcs["chunk_gated_delta_rule"]
    wrapper.forward = MethodType(from_hub, wrapper)  # as kernelize does
    assert_agree(train(patched), train(plain))
    assert calls == [False]


def snapshot(model):
    def entry(value):
        return dict(value) if isinstance(value, dict) else value

    return [(type(m), {k: entry(v) for k, v in vars(m).items()}) for m in model.modules()]


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next", "inkling", "qwen4_exp"])
def test_unpatch_puts_back_exactly_what_was_there(family):
    model = build(family, "cpu")
    model.add_module("theirs", torch.nn.Conv2d(2, 2, 1))
    model.add_module("ours", causal_conv.nn.Conv2d(2, 2, 1))
    layer = first_mixer(model)
    layer.forward = MethodType(type(layer).forward, layer)  # as a removed hook of accelerate's does
    model.model.register_forward_pre_hook(lambda *_: None)
    before, names = snapshot(model), causal_conv.patch(model)
    with OpsRun() as ops:
        train(model)
    assert ops.names
    model.zero_grad()
    assert causal_conv.unpatch(model) == names
    assert snapshot(model) == before
    assert causal_conv.unpatch(model) == []


def test_unpatch_after_loading_lets_modules_be_fused():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.BatchNorm2d(2)).eval()
    causal_conv.patch(model)
    model, x = reloaded(model), torch.randn(1, 2, 3, 3)
    assert causal_conv.unpatch(model) == ["0"]
    torch.testing.assert_close(torch.ao.quantization.fuse_modules(model, ["0", "1"])(x), model(x))


@pytest.fixture
def mesh():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
@pytest.mark.parametrize("patched_first", [False, True])
def test_fully_shard(mesh, family, patched_first):
    def run():
        with OpsRun() as ops:
            got = train(model, use_cache=False)
        assert_agree({k: v.full_tensor() if k != "loss" else v for k, v in got.items()}, expected)
        return ops.names

    model, expected = build(family, "cpu"), train(build(family, "cpu"))
    layer = first_mixer(model)
    names = causal_conv.patch(model) if patched_first else None
    for module in (layer, model.model, model):
        fully_shard(module, mesh=mesh)
    sharded = type(layer)
    names = names or causal_conv.patch(model)
    assert model.get_submodule(names[0]) is layer
    assert len(run()) == 2 * len(names)
    assert causal_conv.unpatch(model) == names
    assert run() == []
    assert isinstance(layer, FSDPModule)
    assert patched_first or type(layer) is sharded


@pytest.mark.parametrize("function", [causal_conv.patch, causal_conv.unpatch])
def test_refuses_what_is_no_module(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        function({})
