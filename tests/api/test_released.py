"""Programs written against earlier releases keep working, and what they stored still opens.

The scripts in tests/released made the files. New names, ops and keywords with defaults may come.
"""

import json
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from released import generate
from support import kernels_run, stand_in
from support.codecs import assert_near
from torch.testing import assert_close

import causal_conv

pytestmark = pytest.mark.not_emulated

FOLDER = Path(generate.__file__).parent
INTERFACES = [json.loads(path.read_text()) for path in sorted(FOLDER.rglob("interface.json"))]
SIGNATURES = [pair for interface in INTERFACES for pair in interface["signatures"].items()]
SCHEMAS = [text for interface in INTERFACES for text in interface["schemas"]]
STORED = torch.load(FOLDER / "tensors.pt")


@pytest.fixture(scope="module")
def callables():
    with stand_in.importable(with_compat=True):
        return generate.public_callables()


def still_takes(released, present):
    """Whether every call that bound to the first list of parameters binds alike to the second."""

    def split(parameters):
        positional, _, keywords = f"{parameters}, ".partition("*, ")
        names = [[name for name in part.split(", ") if name] for part in (positional, keywords)]
        if names[0] and names[0][-1].startswith("**"):
            names[1].append(names[0].pop())
        return names

    (old, old_keywords), (new, new_keywords) = split(released), split(present)
    others = {*new[len(old) :], *new_keywords}
    added = others - set(old_keywords)
    return (
        new[: len(old)] == old
        and others >= set(old_keywords)
        and all("=" in name or name.startswith("*") for name in added)
    )


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        ("x, w, b=None, *, d=1", True),
        ("x, w, b=None, c=0, *, e=2, d=1", True),
        ("w, x, b=None, *, d=1", False),
        ("x, w, b=0, *, d=1", False),
        ("x, w, b=None, *, d=2", False),
        ("x, w, *, b=None, d=1", False),
        ("x, w, b=None", False),
        ("x, w, b=None, *, d=1, e", False),
    ],
)
def test_which_changes_of_a_signature_pass(present, expected):
    assert still_takes("x, w, b=None, *, d=1", present) == expected


@pytest.mark.parametrize(("name", "released"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_signatures(callables, name, released):
    present = generate.parameters(callables[name])
    assert still_takes(released, present), f"({released}) became ({present})"


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_op_schemas(text):
    present = getattr(torch.ops.causal_conv, text.partition("(")[0].partition("::")[2]).default
    arguments, results = text.split(") -> ")
    added = r"(, \*|, [^,=]+=[^,]+)*"
    pattern = f"{re.escape(arguments)}{added}\\) -> {re.escape(results)}"
    assert re.fullmatch(pattern, str(present._schema))


def test_pickled_functions_and_classes():
    with stand_in.importable(with_compat=True):
        present = generate.public_callables()
        for path in FOLDER.rglob("callables.pt"):
            for name, value in torch.load(path, weights_only=False).items():
                assert value is present[name], name


def loaded_layer(name):
    layer = generate.LAYERS[name][0]()
    layer.load_state_dict(STORED["state_dicts"][name])
    return layer


@pytest.mark.parametrize("name", generate.LAYERS)
def test_state_dicts(name):
    x, y = STORED["calls"][name]
    assert_close(loaded_layer(name)(x), y)


@pytest.mark.parametrize("name", STORED["calls"])
def test_whole_models(name):
    model, (x, y) = (
        torch.load(FOLDER / "models.pt", weights_only=False)[name],
        STORED["calls"][name],
    )
    with kernels_run() as kernels:
        assert_close(model(x), y)
    # On the CPU, general convolution is PyTorch's own.
    conv = model[0] if name == "patched" else model
    assert kernels or type(conv).__module__ == "causal_conv.nn._conv"
    assert causal_conv.patch(model) == []


def test_a_conv_state(device):
    (x, y), state = STORED["calls"]["causal"], STORED["states"]["causal"].to(device, copy=True)
    got = loaded_layer("causal").to(device).step(x[..., -2:].to(device), state)
    assert_close(got.cpu(), y[..., -2:])


@pytest.mark.parametrize("name", ["light", "dynamic"])
def test_an_incremental_state(name):
    """Its key named an address in the process that made it, so only the buffer carries over."""
    (x, y), state = STORED["calls"][name], {}
    layer = torch.load(FOLDER / "models.pt", weights_only=False)[name]
    layer(torch.zeros_like(x), state)
    state = dict(zip(state, STORED["states"][name].values(), strict=True))
    assert_close(layer(x[-2:], state), y[-2:])


@pytest.mark.parametrize("name", STORED["programs"])
def test_exported_programs(name):
    inputs, outputs, after = STORED["programs"][name]
    inputs = [tensor.clone() for tensor in inputs]
    if name == "prefill":  # Its rows end in padding, for which that release gave a state of zeros.
        outputs = (outputs[0], inputs[0][..., 2:4], *outputs[2:])
    with kernels_run() as kernels:
        assert_close(torch.export.load(FOLDER / f"{name}.pt2").module()(*inputs), outputs)
    assert kernels
    assert_close(inputs, after)


@pytest.fixture(scope="module")
def language_models():
    return torch.load(FOLDER / "420e131" / "language_models.pt", weights_only=False)


@pytest.mark.parametrize("name", ["qwen3_next", "olmo_hybrid", "kimi_linear"])
def test_patched_delta_nets(language_models, name):
    layer, keywords, expected = language_models[name]
    with kernels_run() as kernels:
        assert_close(layer(**keywords), expected)
    assert kernels


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "inkling"])
def test_patched_language_models_keep_documents_apart(language_models, name):
    if name != "qwen3_5" and not version("transformers").startswith("5.17."):
        pytest.skip("transformers' own layers in these models do not outlive its releases")
    model, batch, expected = language_models[name]
    for _ in ("as it was stored", "patched again"):
        with kernels_run() as kernels:
            assert_close(model(**batch).logits, expected)
        assert kernels
        assert causal_conv.patch(model) == []
    assert causal_conv.unpatch(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


@cache
def stored_by_0_3_0(name):
    return torch.load(FOLDER / "0.3.0" / f"{name}.pt", weights_only=False)


def test_dense_and_transposed_modules():
    for name, (arguments, keywords, pickled, weights, x, y) in stored_by_0_3_0("modules").items():
        built = getattr(causal_conv.nn, name)(*arguments, **keywords)
        built.load_state_dict(weights)
        assert_close([pickled(x), built(x)], [y, y])


def test_dense_states_and_prologues():
    for name, (arguments, keywords, y) in stored_by_0_3_0("dense_states").items():
        assert_near(getattr(causal_conv, name)(*arguments, **keywords), y)


@pytest.mark.parametrize("name", ["wan", "hunyuan", "ltx", "mimi", "qwen", "dac", "transposed"])
def test_patched_vaes_and_codecs(name):
    model, x, y, patched = stored_by_0_3_0("patched_models")[name]
    assert_near(model(x).sample if name == "wan" else model(x), y)
    assert causal_conv.unpatch(model) == patched != []


@pytest.mark.parametrize("name", ["own", "mimi", "qwen"])
def test_a_stream_carries_on(name):
    pickled, weights_and_states, slots, x, y = stored_by_0_3_0("streams")[name]
    built = causal_conv.Stream(pickled.module, pickled.slots)
    built.load_state_dict(weights_and_states)
    assert_near(built(x, slots), y)
    assert_near(pickled(x, slots), y)


def test_a_language_model_keeps_documents_apart_without_another_patch():
    model, batch, logits = stored_by_0_3_0("language_model")
    with kernels_run() as kernels:
        assert_near(model(**batch).logits, logits)
    assert kernels
