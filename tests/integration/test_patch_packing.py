"""A patched model keeps the documents of a packed batch apart, however they are marked."""

import copy
import itertools
import sys
import types
import warnings

import pytest
import torch
import transformers
from support.models import (
    OpsRun,
    assert_agree,
    build,
    first_mixer,
    gradients,
    import_afresh,
    modeling,
    pair,
    reloaded,
    tokens,
)
from transformers.integrations import hub_kernels

import causal_conv

pytestmark = [
    pytest.mark.not_emulated,
    pytest.mark.filterwarnings("ignore:causal_conv. this batch is packed"),
]

FAMILIES = ["lfm2", "lfm3", "qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear", "inkling"]
LENGTHS = (5, 2, 6)


def documents(model, lengths=LENGTHS):
    return tokens(model, batch=1, seqlen=sum(lengths)).split(lengths, dim=1)


def collated(model, lengths=LENGTHS, **flags):
    examples = [{"input_ids": document[0].tolist()} for document in documents(model, lengths)]
    batch = transformers.DataCollatorWithFlattening(**flags)(examples)
    return {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in batch.items()}


def with_gradients(model, logits):
    model.zero_grad()
    logits.square().mean().backward()
    return {"logits": logits, **gradients(model)}


def each_alone(model, lengths=LENGTHS):
    parts = [model(document, use_cache=False).logits for document in documents(model, lengths)]
    return torch.cat(parts, dim=1)


def one_layer(family, device, classes=None):
    """With no attention, whose own rules would hide ours."""
    kind = "conv" if family == "lfm2" else "linear_attention"
    return pair(family, device, classes, num_hidden_layers=1, layer_types=[kind])


def assert_apart(patched, plain, **batch):
    got = with_gradients(patched, patched(**{"use_cache": False, **batch}).logits)
    assert_agree(got, with_gradients(plain, each_alone(plain)))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_collator_as_it_comes(device, family):
    plain, patched = pair(family, device)
    assert_apart(patched, plain, **collated(plain))


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
@pytest.mark.parametrize("flag", ["return_seq_idx", "return_flash_attn_kwargs"])
def test_the_collators_flags(device, family, flag):
    plain, patched = pair(family, device)
    assert_apart(patched, plain, **collated(plain, **{flag: True}))


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "inkling"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_sees_the_documents_of_its_own_pass(device, family, reentrant):
    plain, patched = pair(family, device)
    patched.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    packings = [LENGTHS, (1, 9, 3)]
    got = torch.cat([patched(**collated(plain, lengths)).logits for lengths in packings])
    expected = torch.cat([each_alone(plain, lengths) for lengths in packings])
    assert_agree(with_gradients(patched, got), with_gradients(plain, expected))


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_compiled_with_checkpointing(device, family):
    torch.compiler.reset()
    plain, patched = one_layer(family, device)
    patched.train().gradient_checkpointing_enable()
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_apart(patched, plain, **collated(plain), chunk_size=4)  # for a small graph


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy(duplicate):
    plain, patched = pair("lfm2", "cpu")
    twin = duplicate(patched)
    causal_conv.unpatch(patched)
    assert_apart(twin, plain, **collated(plain))
    causal_conv.unpatch(twin)
    assert not twin.model._forward_pre_hooks


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_seq_idx_comes_first_then_cu_seq_lens_q(device, family):
    plain, patched = one_layer(family, device)
    flags = {"return_seq_idx": True, "return_flash_attn_kwargs": True}
    right, wrong = collated(plain, **flags), collated(plain, (3, 10), **flags)
    assert_apart(patched, plain, **{**wrong, "seq_idx": right["seq_idx"]})
    del right["seq_idx"]
    assert_apart(patched, plain, **{**right, "position_ids": wrong["position_ids"]})


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_rows_share_position_ids_given_by_position(device, family):
    plain, patched = one_layer(family, device)
    ids, positions = tokens(plain), collated(plain)["position_ids"]
    got = patched.model(ids, None, positions, use_cache=False)[0]
    parts = [plain.model(part, use_cache=False)[0] for part in ids.split(LENGTHS, dim=1)]
    assert_agree({"hidden": got}, {"hidden": torch.cat(parts, dim=1)})


@pytest.mark.parametrize("reason", ["mask", "use_cache", "cache", "image axes"])
def test_restarts_that_transformers_does_not_take_for_packing(reason):
    def run(model):
        batch = {**collated(model), "use_cache": reason == "use_cache"}
        if reason == "mask":
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        if reason == "cache":
            batch["past_key_values"] = transformers.DynamicCache(config=model.config)
        if reason == "image axes":
            batch["position_ids"] = batch["position_ids"].expand(3, 1, -1)
        return {"logits": model(**batch).logits}

    plain, patched = pair("qwen3_5", "cpu")
    assert_agree(run(patched), run(plain))


def test_flash_attention_packs_with_a_full_mask_and_a_new_cache():
    plain, patched = pair("lfm2", "cpu")
    for model in (plain, patched):
        del model.model.layers[1:]  # the attention, which has no flash kernel here
    patched.config._attn_implementation = "flash_attention_2"
    batch = collated(plain)
    mask = torch.ones_like(batch["input_ids"])
    assert_apart(patched, plain, **batch, attention_mask=mask, use_cache=True)
    mask[0, -1] = 0
    got, expected = (m(**batch, attention_mask=mask, use_cache=False) for m in (patched, plain))
    assert_agree({"logits": got.logits}, {"logits": expected.logits})


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_a_cache_continues_the_last_document(device, family):
    plain, patched = pair(family, device)
    hidden, cache = (
        torch.randn(1, 9, 32, device=device),
        transformers.DynamicCache(config=plain.config),
    )
    first_mixer(patched)(hidden[:, :6], cache, seq_idx=torch.tensor([[0] * 5 + [1]], device=device))
    got = first_mixer(patched)(hidden[:, 6:], cache)
    assert_agree({"y": got}, {"y": first_mixer(plain)(hidden[:, 5:])[:, 1:]})


def our_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(w.message) for w in caught if str(w.message).startswith("causal_conv")]


def test_a_cache_by_default_warns_once():
    model = pair("lfm2", "cpu")[1]
    assert our_warnings(lambda: model(**collated(model, (9,)))) == []
    (message,) = our_warnings(lambda: [model(**collated(model)) for _ in range(2)])
    assert "use_cache=False" in message


@pytest.mark.parametrize(
    "change",
    [
        {"use_cache": None},
        {"use_cache": True},
        {"position_ids": None},
        {"attention_mask": torch.ones(1, sum(LENGTHS))},
    ],
)
@pytest.mark.parametrize("flag", ["return_seq_idx", "return_flash_attn_kwargs"])
def test_boundaries_that_attention_does_not_get_warn_once(flag, change):
    model = pair("lfm2", "cpu")[1]
    batch = collated(model, **{flag: True}) | {"use_cache": False}
    assert our_warnings(lambda: model(**batch)) == []
    (message,) = our_warnings(lambda: [model(**batch | change) for _ in range(2)])
    assert "but attention does not" in message
    assert not torch.allclose(model(**batch | change).logits, each_alone(model), atol=1e-3)


def test_a_mask_of_the_callers_own_gets_no_warning():
    model = pair("lfm2", "cpu")[1]
    batch = collated(model, return_seq_idx=True)
    mask = (batch["seq_idx"] == batch["seq_idx"].T).tril()[None, None]
    assert our_warnings(lambda: model(**batch, attention_mask=mask)) == []


@pytest.mark.parametrize("boundaries", [LENGTHS, (0, 7, 5, 13), (0, 5, 14), ()], ids=str)
def test_bad_boundaries_raise_on_the_cpu(boundaries):
    model = pair("lfm2", "cpu")[1]
    with pytest.raises(RuntimeError, match="cu_seq_lens_q must rise from 0 to at most 13"):
        model(**collated(model), cu_seq_lens_q=torch.tensor(boundaries))


@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q"])
def test_boundaries_in_a_list(name):
    model = pair("lfm2", "cpu")[1]
    with pytest.raises(TypeError, match=f"{name} must be a tensor, got list"):
        model(**collated(model), **{name: [0, 13]})


def test_the_host_waits_no_more_than_without_patch(device):
    def waits(model):
        with OpsRun() as ops:
            model(**collated(model), use_cache=False)
        return sum(name in ("nonzero", "_local_scalar_dense") for name, _ in ops.others)

    plain, patched = pair("lfm2", device)
    assert waits(patched) == waits(plain)


def test_an_unfused_layer_is_given_no_seq_idx():
    """From 5.20 on it would raise, packed or not."""
    plain, patched = build("lfm2", "cpu"), build("lfm2", "cpu")
    causal_conv.patch(patched, include=lambda name, _: name == "model.layers.0.conv")
    batch = collated(plain, (9,))
    got, expected = (model(**batch, use_cache=False).logits for model in (patched, plain))
    assert_agree({"logits": got}, {"logits": expected})


@pytest.fixture
def with_fla(monkeypatch):
    """Qwen3.5's file, bound to a package named fla that has its abilities and lists its calls."""
    pytorch_recurrence, calls = modeling("qwen3_5").torch_chunk_gated_delta_rule, []

    def chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens=None,
    ):
        calls.append((k.shape[2], use_qk_l2norm_in_kernel, cu_seqlens))
        assert cu_seqlens is None or len(q) == 1
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        bounds = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
        pieces = [[x[:, a:b] for x in (q, k, v, g, beta)] for a, b in itertools.pairwise(bounds)]
        return torch.cat([pytorch_recurrence(*piece)[0] for piece in pieces], dim=1), None

    fla = types.ModuleType("fla")
    fla.__version__, chunk_gated_delta_rule.__module__ = "0.6.2", "fla.ops"
    rules = types.SimpleNamespace(
        chunk_gated_delta_rule=chunk_gated_delta_rule, fused_recurrent_gated_delta_rule=print
    )
    fla.ops = types.SimpleNamespace(gated_delta_rule=rules)
    monkeypatch.setitem(sys.modules, "fla", fla)
    monkeypatch.setitem(getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}), "fla", ("cpu",))
    return import_afresh("qwen3_5", with_compat=False), calls


@pytest.mark.parametrize(
    "flags", [{}, {"return_seq_idx": True}, {"return_flash_attn_kwargs": True}]
)
def test_fla_gets_the_boundaries_and_the_key_heads_as_they_are(with_fla, flags):
    classes, calls = with_fla
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    plain, patched = build("qwen3_5", "cpu", **layers), pair("qwen3_5", "cpu", classes, **layers)[1]
    assert our_warnings(lambda: assert_apart(patched, plain, **collated(plain, **flags))) == []
    (heads, normalises, first), (_, _, second) = calls
    assert (heads, normalises, first.tolist()) == (2, False, [0, 5, 7, 13])
    assert second is first


def test_fla_gets_several_rows_as_one(with_fla):
    classes, calls = with_fla
    plain, patched = one_layer("qwen3_5", "cpu")[0], one_layer("qwen3_5", "cpu", classes)[1]
    ids = tokens(plain)
    got = patched(ids, position_ids=collated(plain)["position_ids"], use_cache=False).logits
    parts = [plain(part, use_cache=False).logits for part in ids.split(LENGTHS, dim=1)]
    assert_agree({"logits": got}, {"logits": torch.cat(parts, dim=1)})
    assert calls[0][2].tolist() == [0, 5, 7, 13, 18, 20, 26]
    patched(**collated(plain, (9,)), use_cache=False)
    assert calls[1][2] is None
