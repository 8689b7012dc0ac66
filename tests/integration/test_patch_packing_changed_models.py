"""Documents stay apart in a model that is wrapped, changed, copied or patched only in part."""

import copy
import functools

import pytest
import torch
from support.models import (
    assert_agree,
    build,
    first_mixer,
    pair,
    reloaded,
)
from support.packing import (
    assert_apart,
    collated,
    each_alone,
    rows_seen,
    twins,
)

import causal_conv
from causal_conv._patch.language.models import mixers_of

pytestmark = pytest.mark.not_emulated


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_forward_is_called_directly_or_through_a_wrapper(wrapped_first):
    plain, patched = build("lfm2", "cpu"), build("lfm2", "cpu")
    wrapper = functools.partial(patched.model.forward)
    if wrapped_first:
        patched.model.forward = wrapper
    causal_conv.patch(patched)
    batch = collated(plain)
    hidden = patched.model.forward(batch["input_ids"], None, batch["position_ids"])[0]
    assert_agree({"logits": patched.lm_head(hidden)}, {"logits": each_alone(plain)})
    causal_conv.unpatch(patched)
    assert vars(patched.model).get("forward") is (wrapper if wrapped_first else None)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "inkling"])
@pytest.mark.parametrize("left_out", [".0.", ""])
def test_layers_that_are_left_out(family, left_out):
    plain, patched = twins(family, "cpu", include=lambda name, _: left_out not in name)
    assert_apart(patched, plain, **collated(plain, return_seq_idx=True))
    one = collated(plain, (9,), return_seq_idx=True)
    assert_agree({"logits": patched(**one).logits}, {"logits": each_alone(plain, (9,))})


@pytest.mark.parametrize("owner", ["class", "fused class", "instance"])
def test_a_forward_that_is_replaced_later(owner, monkeypatch):
    plain, patched = pair("lfm2", "cpu")
    layer, kind, calls = first_mixer(patched), type(first_mixer(plain)), []
    original, expected = kind.forward, each_alone(plain)

    def forward(self, *arguments, **keywords):
        calls.append(self)
        return original(self, *arguments, **keywords)

    target = {"class": kind, "fused class": type(layer), "instance": layer}[owner]
    monkeypatch.setattr(target, "forward", forward.__get__(layer) if target is layer else forward)
    assert_agree({"logits": patched(**collated(plain)).logits}, {"logits": expected})
    assert layer in calls
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="someone else's forward"):
        patched(**collated(plain))


def test_a_hybrid_whose_filter_peft_has_wrapped():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["conv1d"])
    plain, patched = (peft.get_peft_model(build("nemotron_h", "cpu"), config) for _ in range(2))
    causal_conv.patch(patched)
    assert_apart(patched, plain, **collated(plain))


class RunningSum(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return hidden_states.cumsum(1)


def _with_another_mixer(layer):
    layer.conv = RunningSum()


def _dropping_keywords(layer):
    layer.forward = lambda hidden, **_: hidden + layer.conv(hidden)


@pytest.mark.parametrize("change", [_with_another_mixer, _dropping_keywords])
def test_a_layer_that_patch_does_not_know(change):
    plain, patched = pair("lfm2", "cpu")
    for model in (plain, patched):
        change(model.model.layers[0])
    assert_apart(patched, plain, **collated(plain))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy(duplicate):
    plain, patched = pair("lfm2", "cpu")
    twin = duplicate(patched)
    causal_conv.unpatch(patched)
    assert_apart(twin, plain, **collated(plain))
    causal_conv.unpatch(twin)
    assert type(twin.model) is type(plain.model)


def _patch_again(model):
    causal_conv.patch(model)
    causal_conv.patch(model.model.layers[0])


def _patch_each_filter(model):
    for layer in mixers_of(model.model):
        assert causal_conv.patch(layer)


def _patch_the_filters_later(model):
    causal_conv.patch(model, include=lambda *_: False)
    _patch_each_filter(model)


def _unpatch_a_layer_and_patch_its_filters(model):
    causal_conv.patch(model)
    causal_conv.unpatch(model.model.layers[0])
    _patch_each_filter(model)


@pytest.mark.parametrize(
    "steps", [_patch_again, _patch_the_filters_later, _unpatch_a_layer_and_patch_its_filters]
)
def test_a_part_of_a_patched_model_is_patched_by_itself(steps):
    """Inkling's filters learn of the documents through a hook on their parents."""
    plain, patched = build("inkling", "cpu"), build("inkling", "cpu")
    steps(patched)
    rows = rows_seen(patched)
    assert_apart(patched, plain, **collated(plain))
    assert rows == [1]
    causal_conv.unpatch(patched)
    assert not any(module._forward_pre_hooks for module in patched.modules())


def test_a_mamba_head_whose_backbone_is_unpatched():
    plain, patched = twins("mamba2", "cpu")
    causal_conv.unpatch(patched.backbone)
    batch = collated(plain)
    assert_agree({"logits": patched(**batch).logits}, {"logits": plain(**batch).logits})
