"""`patch` judges a layer by what it computes, in releases of transformers that are yet to come."""

import inspect
import itertools
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support.models import OpsRun, assert_agree, build, first_mixer, generate, modeling, pair, train

import causal_conv

pytestmark = pytest.mark.not_emulated

_RELEASES = itertools.count()


def release(family, monkeypatch, *edits):
    """A model's file with these (old, new) edits."""
    original = modeling(family)
    source = inspect.getsource(original)
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    module = types.ModuleType(f"{original.__name__}_edited_{next(_RELEASES)}")
    module.__package__, module.__file__ = original.__package__, original.__file__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(source, original.__file__, "exec"), vars(module))
    return module


NEW_OPTION = ("self.layer_idx = layer_idx\n", "self.layer_idx, self.gain = layer_idx, {}\n")
USES_OPTION = ("y = C * hidden_states", "y = C * hidden_states * self.gain")
# name: (family, whether the meaning stays, edits)
EDITS = {
    "a variable": ("lfm2", True, [("BCx", "projected")]),
    "a formula": ("qwen3_5", True, [("b.sigmoid()", "1 / (1 + (-b).exp())")]),
    "an option that is off": (
        "lfm2",
        True,
        [(NEW_OPTION[0], NEW_OPTION[1].format(1)), USES_OPTION],
    ),
    "an option": ("lfm2", False, [(NEW_OPTION[0], NEW_OPTION[1].format(1.01)), USES_OPTION]),
    "a gate": ("qwen3_5", False, [("b.sigmoid()", "b.tanh()")]),
    "a gradient": ("lfm2", False, [("y = C * hidden_states", "y = C.detach() * hidden_states")]),
    "a clamp": (
        "lfm2",
        False,
        [("hidden_states = B * x", "hidden_states = (B * x).clamp(-99, 99)")],
    ),
    "the step": ("lfm2", False, [("out = out[:, :, -seq_len:]", "out = -out[:, :, -seq_len:]")]),
    "the mask": ("lfm2", False, [("hidden_states * attention_mask[:, :, None]", "hidden_states")]),
    "the norm's eps": ("qwen3_5", False, [("dim=-1, eps=1e-6)", "dim=-1, eps=1e-5)")]),
    "a part": ("lfm2", False, [("self.in_proj", "self.input_projection")]),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_models_file(name, monkeypatch):
    family, means_the_same, edits = EDITS[name]
    classes = release(family, monkeypatch, *edits)
    plain, patched = build(family, "cpu", classes), build(family, "cpu", classes)
    if not means_the_same:
        with pytest.raises(RuntimeError, match=r"cannot fuse 'model\.layers\.0\."):
            causal_conv.patch(patched, strict=True)
    assert bool(causal_conv.patch(patched)) == means_the_same
    assert_agree(train(patched), train(plain))


def test_a_new_parameter_does_not_let_documents_mix(monkeypatch):
    edits = [
        ("        **kwargs: Unpack[TransformersKwargs],", "        hint=None, **kwargs,"),
        ("self.linear_attn(", "self.linear_attn(hint=1,"),
    ]
    plain, patched = pair("qwen3_5", "cpu", release("qwen3_5", monkeypatch, *edits))
    positions = torch.arange(13)[None]
    calls = {"position_ids": positions, "use_cache": False}
    assert_agree(train(patched, **calls), train(plain, **calls))
    with pytest.raises(RuntimeError, match=r"documents would mix.*include"):
        train(patched, position_ids=positions % 5)


@pytest.mark.parametrize("patched_first", [False, True])
def test_a_helper_is_replaced(patched_first, monkeypatch):
    (plain, patched), file = pair("lfm2", "cpu"), modeling("lfm2")
    if not patched_first:
        causal_conv.unpatch(patched)
    helper = file.apply_mask_to_padding_states
    monkeypatch.setattr(file, "apply_mask_to_padding_states", lambda x, mask: 2 * helper(x, mask))
    assert causal_conv.patch(patched) == []
    assert_agree(generate(patched), generate(plain))


def test_someone_elses_helper_is_called_though_it_passes_the_proof(monkeypatch):
    """One for sequence parallelism does nothing new until its ranks have met."""
    file, gains = modeling("lfm2"), [1]
    helper = file.apply_mask_to_padding_states
    monkeypatch.setattr(file, helper.__name__, lambda x, mask: gains[-1] * helper(x, mask))
    plain, patched = build("lfm2", "cpu"), build("lfm2", "cpu")
    assert causal_conv.patch(patched) == []
    gains.append(2)
    assert_agree(train(patched), train(plain))


def test_the_function_that_convolves_is_replaced_after_patch(monkeypatch):
    plain, patched = pair("lfm2", "cpu")
    monkeypatch.setattr(modeling("lfm2"), "causal_conv1d_fn", lambda x, *_, **__: x.flip(1))
    assert_agree(train(patched), train(plain))
    monkeypatch.undo()
    with OpsRun() as ops:
        train(patched)
    assert ops.names


def test_a_cache_that_keeps_something_else(monkeypatch):
    layer = transformers.cache_utils.LinearAttentionLayer
    update = layer.update_conv_state
    monkeypatch.setattr(layer, "update_conv_state", lambda s, x, *a, **k: update(s, -x, *a, **k))
    assert causal_conv.patch(build("lfm2", "cpu")) == []


def test_strict_changes_nothing_and_minds_only_what_it_should_fuse():
    model = build("lfm2", "cpu")
    kinds, last = [type(module) for module in model.modules()], model.model.layers[2].conv
    last.forward = lambda hidden_states, **_: hidden_states
    with pytest.raises(RuntimeError, match=r"'model\.layers\.2\.conv'.*not transformers' own"):
        causal_conv.patch(model, strict=True)
    assert [type(module) for module in model.modules()] == kinds
    assert causal_conv.patch(model, strict=True, include=lambda _, module: module is not last)
    assert causal_conv.patch(build("mamba2", "cpu"), strict=True) == []


def test_no_source_is_needed(monkeypatch):
    def missing(_):
        raise OSError("could not get source code")

    models = [build(family, "cpu") for family in ("lfm2", "mamba2")]
    for name in ("getsource", "getsourcelines", "findsource"):
        monkeypatch.setattr(inspect, name, missing)
    assert [*map(causal_conv.patch, models)] == [["model.layers.0.conv", "model.layers.2.conv"], []]


def test_the_proof_reads_no_weights_and_ignores_the_callers_modes(device):
    with torch.device("meta"):
        model = build("qwen3_5", "meta")
    state = torch.get_rng_state()
    with torch.device(device), torch.inference_mode(), torch.autocast("cpu"), OpsRun() as ops:
        assert causal_conv.patch(model, strict=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert not ops.names


def test_patch_while_a_model_is_built_empty():
    with pytest.importorskip("accelerate").init_empty_weights():
        assert causal_conv.patch(build("lfm2", "meta"), strict=True)


def test_a_proof_and_other_threads_do_not_disturb_each_other(monkeypatch):
    """Another thread draws numbers and runs a patched model in the middle of the proof."""
    served, model = pair("lfm2", "cpu")[1], build("lfm2", "cpu")
    layer, seen = transformers.cache_utils.LinearAttentionLayer, []
    update = layer.update_conv_state

    def serve():
        with OpsRun() as ops:
            first_mixer(served)(torch.randn(1, 2 + len(seen), 32))
        return ops.names

    def interrupted(*arguments, **keywords):
        seen.append(other.submit(serve).result())
        return update(*arguments, **keywords)

    monkeypatch.setattr(layer, "update_conv_state", interrupted)
    with ThreadPoolExecutor(1) as other:
        assert causal_conv.patch(model, strict=True)
    assert seen
    assert all(seen)


@pytest.mark.parametrize("family", ["inkling2", "inkling2_loop"])
def test_inkling2s_static_and_dynamic_layers(device, family):
    plain, patched = pair(family, device)
    dynamic = [name for name, layer in plain.named_modules() if hasattr(layer, "static_weight")]
    with torch.no_grad():  # These start as zeros, which would hide a wrong order of taps.
        for name in dynamic:
            taps = plain.get_submodule(name).static_weight.normal_()
            patched.get_submodule(name).static_weight.copy_(taps)
    assert dynamic
    for run in (train, generate):
        with OpsRun() as ops:
            assert_agree(run(patched), run(plain))
        assert "heads_forward" in ops.names
        assert "causal_forward" in ops.names


@pytest.mark.parametrize("family", ["lfm2", "inkling"])
def test_a_cached_step_keeps_its_gradient(device, family):
    def gradients(model):
        layer, cache = first_mixer(model), transformers.DynamicCache(config=model.config)
        hidden = torch.linspace(-40, 40, 5 * 32, device=device).sin().view(1, 5, 32)
        with torch.no_grad():
            layer(hidden[:, :4], cache)
        layer(hidden[:, 4:], cache).square().sum().backward()
        return {name: parameter.grad for name, parameter in layer.named_parameters()}

    plain, patched = pair(family, device)
    assert_agree(gradients(patched), gradients(plain))
