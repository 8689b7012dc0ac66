"""Each family of transformers' layers after `patch`, against the same model unpatched."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from support.models import (
    OpsRun,
    assert_agree,
    build,
    first_mixer,
    generate,
    modeling,
    pair,
    reloaded,
    tokens,
    train,
)

import causal_conv

pytestmark = pytest.mark.not_emulated

# family: (its kind of op, its layers, the calls that each makes for a prompt)
FUSED = {
    "lfm2": ("gated", 2, 1),
    "lfm2_moe": ("gated", 2, 1),
    "lfm3": ("gated", 2, 1),
    "qwen3_5": ("split", 1, 1),
    "qwen3_5_moe": ("split", 1, 1),
    "qwen4_exp": ("split", 1, 1),
    "qwen3_next": ("split", 1, 3),
    "olmo_hybrid": ("split", 1, 3),
    "kimi_linear": ("split", 1, 3),
    "bailing_hybrid": ("split", 1, 3),
    "inkling": ("causal", 4, 1),
}
# These have code of their own in `patch`. The others share it.
DISTINCT = ["lfm2", "qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear", "inkling"]


def assert_ran(ops, family, **passes):
    """Each layer made this many passes of each kind, on its own kind of op."""
    kind, layers, calls = FUSED[family]
    ways = [name.partition("_")[2] for name in ops.names if name.startswith(kind)]
    ran = Counter(way.replace("update", "decode") for way in ways)
    assert ran == {way: n * layers * (1 if way == "decode" else calls) for way, n in passes.items()}


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("use_cache", [False, True])
def test_loss_and_gradients(device, family, use_cache):
    plain, patched = pair(family, device)
    with OpsRun() as ops:
        got = train(patched, use_cache=use_cache)
    assert_ran(ops, family, forward=1, backward=1)
    assert_agree(got, train(plain, use_cache=use_cache))


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("options", [{}, {"seqlen": 1}, {"num_beams": 2}], ids=str)
def test_generation_with_left_padding(device, family, options):
    plain, patched = pair(family, device)
    with OpsRun() as ops:
        got = generate(patched, **options)
    assert_ran(ops, family, forward=1, decode=5)
    assert_agree(got, generate(plain, **options))


def cache_contents(cache):
    layer = cache.layers[0]
    kept = {f"conv {i}": state for i, state in layer.conv_states.items()}
    kept |= {f"recurrent {i}": state for i, state in layer.recurrent_states.items()}
    kept["count"] = getattr(layer, "cumulative_length_linear", None)
    return {name: value.clone() for name, value in kept.items() if value is not None}


@torch.no_grad()
@pytest.mark.parametrize("family", FUSED)
def test_chunks_leave_the_same_cache(device, family):
    plain, patched = pair(family, device)
    caches = [transformers.DynamicCache(config=plain.config) for _ in range(2)]
    for chunk in tokens(plain, seqlen=20).split([2, 1, 11, 2, 4], dim=1):
        got, expected = (
            {"logits": model(chunk, past_key_values=cache).logits, **cache_contents(cache)}
            for model, cache in zip((patched, plain), caches, strict=True)
        )
        assert_agree(got, expected)


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "kimi_linear"])
def test_a_draft_is_rolled_back(device, family):
    plain, patched = pair(family, device)
    ids, cache = tokens(plain), transformers.DynamicCache(config=plain.config)
    if family == "lfm2":
        cache.activate_past_recording()
    elif hasattr(cache, "get_recurrent_states_to_keep"):
        cache.activate_past_recording(recurrent_states_to_keep=3)
    else:
        pytest.skip("this release cannot roll a recurrent state back")
    patched(ids[:, :5], past_key_values=cache)
    patched(torch.cat([ids[:, 5:7], ids[:, :3]], dim=1), past_key_values=cache)
    cache.crop(-3)
    got = [patched(chunk, past_key_values=cache).logits for chunk in ids[:, 7:].split([1, 5], 1)]
    assert_agree({"logits": torch.cat(got, dim=1)}, {"logits": plain(ids).logits[:, 7:]})


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "qwen3_next", "kimi_linear"])
@pytest.mark.parametrize("seqlen", [2, 21])
def test_a_warm_cache_is_not_concatenated_with_the_input(device, family, seqlen):
    model = pair(family, device)[1]
    layer, cache = first_mixer(model), transformers.DynamicCache(config=model.config)
    layer(torch.randn(2, 5, 32, device=device), cache)
    with OpsRun() as ops:
        layer(torch.randn(2, seqlen, 32, device=device), cache)
    _, dim, columns = cache.layers[0].conv_states[0].shape
    joined = [result.shape for name, result in ops.others if name == "cat"]
    assert ops.names
    assert all(shape.numel() <= 2 * dim * columns for shape in joined if dim in shape[1:])


def test_gradients_flow_through_the_cache(device):
    def gradients(model, lengths):
        layer, cache = first_mixer(model), transformers.DynamicCache(config=model.config)
        hidden = torch.linspace(-1, 1, 10 * 32, device=device).view(1, 10, 32).requires_grad_()
        y = torch.cat([layer(chunk, cache) for chunk in hidden.split(lengths, dim=1)], dim=1)
        return {"y": y, "hidden": torch.autograd.grad(y.square().sum(), hidden)[0]}

    plain, patched = pair("lfm2", device)
    assert_agree(gradients(patched, [3, 1, 4, 2]), gradients(plain, [10]))


@pytest.mark.parametrize("family", FUSED)
def test_checkpointing(device, family):
    plain, patched = pair(family, device)
    patched.gradient_checkpointing_enable()
    with OpsRun() as ops:
        got = train(patched)
    assert_ran(ops, family, forward=2, backward=1)
    assert_agree(got, train(plain))


@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(device, family, autocast):
    def run(model, dtype):
        hidden = torch.linspace(-40, 40, 2 * 9 * 32, device=device).sin().view(2, 9, 32)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return {"y": first_mixer(model).to(dtype)(hidden.to(dtype))}

    plain, patched = pair(family, device)
    dtype = torch.float32 if autocast else torch.bfloat16
    assert_agree(run(patched, dtype), run(plain, dtype), tolerance=0.05)


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_patched_and_independent(family, duplicate):
    plain, patched = pair(family, "cpu")
    twin = duplicate(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    with OpsRun() as ops:
        assert_agree(train(twin), train(plain))
    assert_ran(ops, family, forward=1, backward=1)


@pytest.mark.parametrize("family", DISTINCT)
def test_a_layer_compiles_whole(family):
    def run(layer):
        hidden = torch.linspace(-40, 40, 2 * 5 * 32).sin().view(2, 5, 32).requires_grad_()
        keywords = {"chunk_size": 4} if FUSED[family][0] == "split" else {}  # for a small graph
        y = layer(hidden, **keywords)
        return {"y": y, "hidden": torch.autograd.grad(y.square().sum(), hidden)[0]}

    torch.compiler.reset()
    plain, patched = map(first_mixer, pair(family, "cpu"))
    assert_agree(run(torch.compile(patched, fullgraph=True, backend="aot_eager")), run(plain))


@torch.no_grad()
def test_decoding_compiles_whole(device):
    def run(layer, step):
        hidden = torch.linspace(-40, 40, 2 * 7 * 32, device=device).sin().view(2, 7, 32)
        cache = transformers.DynamicCache(config=plain.config)
        layer(hidden[:, :5], cache)
        y = [step(token.clone(), cache) for token in hidden[:, 5:].split(1, dim=1)]
        return {"y": torch.cat(y, dim=1), **cache_contents(cache)}

    torch.compiler.reset()
    plain, patched = pair("qwen3_5", device)
    ours, theirs = first_mixer(patched), first_mixer(plain)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_agree(run(ours, compiled), run(theirs, theirs))


def test_qwen4s_embedding(device):
    """The tests above compare its results."""
    model = build("qwen4_exp", device)
    assert causal_conv.patch(model) == ["model.layers.0.linear_attn", "model.layers.0.ple"]
    with OpsRun() as ops:
        generate(model)
    assert [n for n in ops.names if "causal" in n] == ["causal_forward"] + ["causal_update"] * 5


# folder in transformers.models: (its layer, its configuration, options)
_SMALL_DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
RELATIVES = {
    "liquid_codec": ("LiquidCodecShortConv", "LiquidCodecDecoderConfig", {}),
    "glm5_next": ("Glm5NextTextLinearAttention", "Glm5NextTextConfig", {"linear_num_heads": 2}),
    "lara_mini": ("LaraMiniGatedDeltaNet", "LaraMiniConfig", _SMALL_DELTA_NET),
    "qwen4": ("Qwen4TextGatedDeltaNet", "Qwen4TextConfig", _SMALL_DELTA_NET),
    "qwen4_moe": ("Qwen4MoeTextGatedDeltaNet", "Qwen4MoeTextConfig", _SMALL_DELTA_NET),
}


@pytest.mark.parametrize("family", RELATIVES)
def test_a_relative_with_the_same_forward(device, family):
    def run(layer):
        y = layer(hidden)
        y.square().sum().backward()
        return {"y": y, **{name: p.grad for name, p in layer.named_parameters()}}

    layer_name, config_name, options = RELATIVES[family]
    layer_class = getattr(modeling(family), layer_name)
    plain = layer_class(getattr(transformers, config_name)(hidden_size=64, **options), 0).to(device)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    patched, hidden = copy.deepcopy(plain), torch.randn(2, 9, 64, device=device)
    assert causal_conv.patch(patched) == [""]
    with OpsRun() as ops:
        assert_agree(run(patched), run(plain))
    assert ops.names
