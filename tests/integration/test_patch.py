"""`patch` on transformers' LFM2, against the same model unpatched."""

import copy
import io

import pytest
import torch
import transformers
from support.models import OpsRun, assert_agree, build, generate, tokens, train

import causal_conv

pytestmark = pytest.mark.not_emulated

LAYERS = ["model.layers.0.conv", "model.layers.2.conv"]


def pair(device, family="lfm2"):
    plain, patched = build(family, device), build(family, device)
    assert causal_conv.patch(patched) == LAYERS
    return plain, patched


@pytest.mark.parametrize("family", ["lfm2", "lfm2_moe"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_training(device, family, use_cache):
    plain, patched = pair(device, family)
    with OpsRun(gated=True) as calls:
        got = train(patched, use_cache=use_cache)
    assert calls.names == ["causal_forward"] * 2 + ["causal_backward"] * 2
    assert_agree(got, train(plain, use_cache=use_cache))


@pytest.mark.parametrize("options", [{}, {"seqlen": 1}, {"seqlen": 2}, {"num_beams": 2}], ids=str)
def test_generation(device, options):
    plain, patched = pair(device)
    with OpsRun(gated=True) as calls:
        got = generate(patched, **options)
    assert calls.names == ["causal_forward"] * 2 + ["causal_decode"] * 10
    assert_agree(got, generate(plain, **options))


@pytest.mark.parametrize("records", [False, True])
def test_chunks_leave_the_same_cache(device, records):
    def run(model):
        cache, seen = transformers.DynamicCache(config=model.config), {}
        layer = cache.layers[0]
        if records:
            layer.activate_past_recording()
        for i, chunk in enumerate(tokens(model).split([1, 2, 1, 7, 2], dim=1)):
            seen[f"logits {i}"] = model(chunk, past_key_values=cache).logits
            seen[f"state {i}"] = layer.conv_states[0].clone()
        return {**seen, "count": getattr(layer, "cumulative_length_linear", torch.tensor(0))}

    with torch.no_grad():
        plain, patched = pair(device)
        assert_agree(run(patched), run(plain))


def test_gradients_flow_through_the_cache(device):
    def gradients(model, lengths):
        layer, cache = model.model.layers[0].conv, transformers.DynamicCache(config=model.config)
        hidden = torch.linspace(-1, 1, 6 * 32, device=device).view(1, 6, 32).requires_grad_()
        y = torch.cat([layer(chunk, cache) for chunk in hidden.split(lengths, dim=1)], dim=1)
        return {"y": y, "hidden": torch.autograd.grad(y.square().sum(), hidden)[0]}

    plain, patched = pair(device)
    assert_agree(gradients(patched, [3, 1, 2]), gradients(plain, [6]))


def test_packed_documents_stay_apart(device):
    plain, patched = (model.model.layers[0].conv for model in pair(device))
    hidden = torch.randn(1, 9, 32, device=device)
    packed = patched(hidden, seq_idx=torch.tensor([[0] * 4 + [1] * 5], device=device))
    apart = torch.cat([plain(part) for part in hidden.split([4, 5], dim=1)], dim=1)
    assert_agree({"y": packed}, {"y": apart})


def test_autocast_and_checkpointing(device):
    plain, patched = pair(device)
    patched.gradient_checkpointing_enable()
    assert_agree(train(patched), train(plain))
    with torch.autocast(device, torch.bfloat16):
        assert_agree(train(patched), train(plain), tolerance=0.15)


def test_parameters_stay_and_a_second_patch_does_nothing():
    model = build("lfm2", "cpu")
    before = dict(model.named_parameters())
    causal_conv.patch(model)
    assert list(model.state_dict()) == list(before)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert causal_conv.patch(model) == []


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_patched_and_independent(duplicate):
    plain, patched = pair("cpu")
    twin = duplicate(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    with OpsRun(gated=True) as calls:
        assert_agree(train(twin), train(plain))
    assert len(calls.names) == 4


def test_save_pretrained_gives_an_ordinary_checkpoint(tmp_path):
    plain, patched = pair("cpu")
    patched.save_pretrained(tmp_path)
    assert_agree(train(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), train(plain))


def test_compiles_whole(device):
    plain, patched = pair(device)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_agree(train(patched), train(plain))


def _extra_module(layer):
    layer.norm = torch.nn.LayerNorm(32)


def _dilated(layer):
    layer.conv.dilation = (2,)


def _own_forward(layer):
    layer.forward = lambda hidden_states, **_: hidden_states


def _subclass(layer):
    layer.__class__ = type("Lfm2ShortConv", (type(layer),), {})


@pytest.mark.parametrize("change", [_extra_module, _dilated, _own_forward, _subclass])
def test_a_layer_that_someone_changed_is_left_alone(change):
    model = build("lfm2", "cpu")
    layer = model.get_submodule(LAYERS[0])
    change(layer)
    kind, changed = type(layer), causal_conv.patch(model)
    assert LAYERS[0] not in changed
    assert LAYERS[1] in changed
    assert type(layer) is kind


def test_refuses_what_is_no_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        causal_conv.patch({})
