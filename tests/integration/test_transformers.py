"""transformers' models, unedited, with and without compat/ to import."""

import functools

import pytest
import torch
from support.models import OpsRun, assert_agree, build, generate, import_afresh, tokens, train

pytestmark = pytest.mark.not_emulated

CONV_LAYERS = {"mamba": 2, "mamba2": 2, "lfm2": 2, "qwen3_next": 1}
model_file = functools.cache(import_afresh)


def both(family, device, run):
    """What `run` gives with compat/ and without, and which of our ops ran in the first."""
    with OpsRun() as ours:
        got = run(build(family, device, model_file(family, True)))
    with OpsRun() as none:
        expected = run(build(family, device, model_file(family, False)))
    assert none.names == []
    return got, expected, ours.names


@pytest.mark.parametrize("family", CONV_LAYERS)
def test_loss_and_gradients(device, family):
    got, expected, ops = both(family, device, train)
    layers = CONV_LAYERS[family]
    assert ops == ["causal_forward"] * layers + ["causal_backward"] * layers
    assert_agree(got, expected)


@pytest.mark.parametrize("family", CONV_LAYERS)
def test_generate(device, family):
    got, expected, ops = both(family, device, generate)
    layers = CONV_LAYERS[family]
    assert ops == ["causal_forward"] * layers + ["causal_decode"] * 5 * layers
    assert_agree(got, expected)


def test_a_loss_on_cached_tokens(device):
    def run(model):
        ids = tokens(model.eval())
        cache = model(ids[:, :-2], use_cache=True).past_key_values
        for token in ids[:, -2:].split(1, dim=1):
            logits = model(token, past_key_values=cache).logits
        logits.square().sum().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    got, expected, ops = both("lfm2", device, run)
    assert ops.count("causal_forward") == 3 * CONV_LAYERS["lfm2"]
    assert_agree(got, expected)


@pytest.mark.parametrize("family", ["mamba2", "lfm2"])
def test_autocast(device, family):
    def run(model):
        with torch.autocast(device, torch.bfloat16):
            return train(model)

    got, expected, ops = both(family, device, run)
    assert "causal_backward" in ops
    assert_agree(got, expected, tolerance=0.2)


def test_seq_idx_reaches_the_convolution(device):
    model = build("lfm2", device, model_file("lfm2", True)).eval()
    ids = tokens(model, batch=1, seqlen=9)
    packing = {"seq_idx": [[0] * 4 + [1] * 5], "position_ids": [[*range(4), *range(5)]]}
    keywords = {name: torch.tensor(value, device=device) for name, value in packing.items()}
    packed = model(ids, use_cache=False, **keywords).logits
    apart = torch.cat([model(part).logits for part in ids.split([4, 5], dim=1)], dim=1)
    assert_agree({"logits": packed}, {"logits": apart})
