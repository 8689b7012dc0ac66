"""A patched model keeps the documents of a packed batch apart, however they are marked."""

import itertools

import pytest
import torch
import transformers
from support.models import (
    OpsRun,
    assert_agree,
    first_mixer,
    generate,
    pair,
    tokens,
)
from support.packing import (
    HYBRIDS,
    LENGTHS,
    assert_apart,
    collated,
    documents,
    each_alone,
    one_layer,
    rows_seen,
    twins,
    with_gradients,
)

pytestmark = pytest.mark.not_emulated

IN_PLACE = ["lfm2", "lfm2_moe", "lfm3", "qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid"]
IN_PLACE += ["kimi_linear", "bailing_hybrid", "inkling", "lara_mini"]
IN_ROWS = [*HYBRIDS, "mamba", "qwen4", "qwen4_exp", "inkling2"]


@pytest.mark.parametrize("family", IN_PLACE + IN_ROWS)
def test_the_collator_as_it_comes(device, family):
    plain, patched = twins(family, device)
    rows = rows_seen(patched)
    assert_apart(patched, plain, **collated(plain))
    # On a GPU, packages may let a hybrid stay in place.
    assert rows == [1 if family in IN_PLACE else 3] or (family in HYBRIDS and device != "cpu")


def block_diagonal(model, dtype=torch.bool):
    ids = collated(model, return_seq_idx=True)["seq_idx"]
    mask = (ids == ids.T).tril()[None, None]
    return mask if dtype == torch.bool else torch.where(mask, 0, torch.finfo(dtype).min)


def ones(model):
    return torch.ones(1, sum(LENGTHS), dtype=torch.long, device=model.device)


# What to change in the collator's batch.
CALLS = {
    "no cache": lambda m: {"use_cache": False},
    "a cache": lambda m: {"use_cache": True},
    "ones": lambda m: {"attention_mask": ones(m)},
    "blocks": lambda m: {"attention_mask": block_diagonal(m)},
    "blocks alone": lambda m: {"attention_mask": block_diagonal(m), "position_ids": None},
    "additive blocks": lambda m: {"attention_mask": block_diagonal(m, torch.float32)},
    "a causal square": lambda m: {
        "attention_mask": (ones(m).T * ones(m)).tril().bool()[None, None]
    },
    "seq_idx alone": lambda m: {**collated(m, return_seq_idx=True), "position_ids": None},
    "seq_idx, one count": lambda m: {
        **collated(m, return_seq_idx=True),
        "position_ids": ones(m).cumsum(1) - 1,
    },
    "cu_seq_lens_q alone": lambda m: {
        **collated(m, return_flash_attn_kwargs=True),
        "position_ids": None,
    },
    "positions from 2": lambda m: {"position_ids": collated(m)["position_ids"] + 2},
}


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "bamba"])
def test_each_way_to_call(device, family):
    plain, patched = twins(family, device)
    got = {name: patched(**collated(plain) | call(plain)).logits for name, call in CALLS.items()}
    assert_agree(got, dict.fromkeys(CALLS, each_alone(plain)))


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "mamba", "qwen4_exp", "inkling2"])
def test_blocks_where_the_model_takes_no_such_mask(device, family):
    """Eager attention would add a boolean mask to its scores."""
    plain, patched = twins(family, device)
    patched.set_attn_implementation("eager")
    got = patched(**collated(plain), attention_mask=block_diagonal(plain)).logits
    assert_agree({"logits": got}, {"logits": each_alone(plain)})


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "bamba"])
def test_blocks_that_are_not_causal_stay_in_force(device, family):
    plain, patched = twins(family, device)
    mask = block_diagonal(plain) | block_diagonal(plain).mT
    got = patched(**collated(plain), attention_mask=mask).logits
    whole = [(ids, mask.new_ones(1, 1, *[ids.shape[1]] * 2)) for ids in documents(plain)]
    expected = torch.cat([plain(*arguments).logits for arguments in whole], dim=1)
    assert_agree({"logits": got}, {"logits": expected})


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "mamba2"])
@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens_q"])
def test_packed_rows_with_padding_on_either_side(device, family, by):
    plain, patched = twins(family, device)
    batch, mask = collated(plain), torch.ones(2, 15, dtype=torch.long, device=device)
    mask[0, -2:] = mask[1, :2] = 0

    def padded(row):
        return torch.zeros_like(mask).masked_scatter(mask.bool(), row.repeat(2, 1))

    ends = torch.tensor([0, *LENGTHS * 2], device=device).cumsum(0).int()
    marks = {"position_ids": padded(batch["position_ids"]), "cu_seq_lens_q": ends}
    got = patched(padded(batch["input_ids"]), attention_mask=mask, **{by: marks[by]}).logits
    assert_agree({"logits": got[mask.bool()]}, {"logits": each_alone(plain)[0].repeat(2, 1)})


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_cache_is_asked_for_under_checkpointing(family, tracked):
    plain, patched = pair(family, "cpu")
    patched.train().gradient_checkpointing_enable()
    with torch.set_grad_enabled(tracked):
        got = patched(**collated(plain), use_cache=True).logits
    assert_agree({"logits": got}, {"logits": each_alone(plain)})


def test_rows_give_back_hidden_states_and_router_logits():
    plain, patched = twins("qwen3_5_moe", "cpu", include=lambda *_: False)
    flags = {"output_hidden_states": True, "output_router_logits": True}
    got = patched(**collated(plain), **flags)
    parts = [plain(document, **flags) for document in documents(plain)]
    for name, axis in (("hidden_states", 1), ("router_logits", 0)):
        expected = torch.cat([part[name][-1] for part in parts], dim=axis)
        assert_agree({name: got[name][-1]}, {name: expected})
    with pytest.raises(RuntimeError, match="output_attentions"):
        patched(**collated(plain), output_attentions=True)
    patched.set_attn_implementation("eager")
    patched.config.output_attentions = True
    with pytest.raises(RuntimeError, match="output_attentions"):
        patched(**collated(plain))


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "mamba2"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_cache_cannot_hold_several_documents(family, is_warm):
    model = twins(family, "cpu")[1]
    cache = transformers.DynamicCache(config=model.config)
    given = {"cache_params" if family == "mamba2" else "past_key_values": cache}
    if is_warm:
        model(tokens(model, batch=1), **given)
    with pytest.raises(RuntimeError, match=r"batch is packed.*Pass no cache"):
        model(**collated(model), **given)


def test_a_compiled_model_refuses_what_it_cannot_keep_apart():
    torch.compiler.reset()
    plain, patched = pair("lfm2", "cpu")
    patched.model.compile(fullgraph=True, backend="eager")
    batch = collated(plain, (13,))
    assert_agree({"logits": patched(**batch).logits}, {"logits": plain(**batch).logits})
    with pytest.raises(RuntimeError, match="use_cache=False"):
        patched(**collated(plain))


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "bamba"])
def test_unpacked_calls_keep_their_values_and_their_cache(device, family):
    plain, patched = twins(family, device)
    ids, mask = tokens(plain, seqlen=8), torch.ones(2, 8, dtype=torch.long, device=device)
    mask[1, :3] = 0
    tree = torch.ones(8, 8, dtype=torch.bool, device=device).tril()
    tree[6:, 4:6] = False
    calls = [
        {"position_ids": torch.arange(8, device=device)[None]},
        {"position_ids": torch.arange(8, device=device)[None] * 3},
        {"position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1), "attention_mask": mask},
        {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "attention_mask": mask},
        {"position_ids": tree.sum(1)[None] - 1, "attention_mask": tree[None, None]},
    ]
    for call in calls:
        got, expected = patched(ids, **call), plain(ids, **call)
        assert_agree({"logits": got.logits}, {"logits": expected.logits})
        assert got.past_key_values.get_seq_length() == 8
    static = {"cache_implementation": "static", "disable_compile": True}
    assert_agree(generate(patched, **static), generate(plain, **static))


@pytest.mark.parametrize("side", [slice(5, None), slice(3)], ids=["right", "left"])
def test_boundaries_that_count_only_real_tokens(device, side):
    plain, patched = pair("lfm2", device)
    ids, mask = tokens(plain, seqlen=8), torch.ones(2, 8, dtype=torch.long, device=device)
    mask[0, side] = 0
    ends = torch.tensor([0, 5, 13], dtype=torch.int32, device=device)
    got = patched(ids, attention_mask=mask, cu_seq_lens_q=ends).logits
    assert_agree({"logits": got}, {"logits": plain(ids, attention_mask=mask).logits})
    hidden = torch.randn(2, 8, 32, device=device)
    got = first_mixer(patched)(hidden, None, mask, cu_seq_lens_q=ends)
    assert_agree({"y": got}, {"y": first_mixer(plain)(hidden, None, mask)})


@torch.no_grad()
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "kimi_linear"])
def test_padding_does_not_reach_the_cache(device, family):
    plain, patched = pair(family, device)
    ids, cache = tokens(plain, batch=3, seqlen=12), transformers.DynamicCache(config=plain.config)
    rows = ["111111 11111 1", "111000 00011 1", "100000 10000 1"]
    mask = torch.tensor([[int(c) for c in row if c != " "] for row in rows], device=device)
    positions, parts = (mask.cumsum(1) - 1).clamp(min=0), []
    for start, end in itertools.pairwise([0, 6, 11, 12]):
        given = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        parts.append(patched(ids[:, start:end], past_key_values=cache, **given).logits)
    alone = [plain(row[real][None]).logits[0] for row, real in zip(ids, mask.bool(), strict=True)]
    assert_agree({"logits": torch.cat(parts, dim=1)[mask.bool()]}, {"logits": torch.cat(alone)})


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


def test_an_images_axes_do_not_mark_documents():
    plain, patched = pair("qwen3_5", "cpu")
    batch = collated(plain)
    batch["position_ids"] = batch["position_ids"].expand(3, 1, -1)
    assert_agree({"logits": patched(**batch).logits}, {"logits": plain(**batch).logits})


def test_flash_attention_is_given_the_boundaries_of_several_rows():
    patched, given = pair("lfm2", "cpu")[1], {}
    del patched.model.layers[1:]  # the attention, which has no flash kernel here
    patched.config._attn_implementation = "flash_attention_2"
    patched.model.layers[0].register_forward_pre_hook(
        lambda _, __, keywords: given.update(keywords), with_kwargs=True
    )
    ids = tokens(patched)
    patched(ids, torch.ones_like(ids), collated(patched)["position_ids"])
    assert given["cu_seq_lens_k"].tolist() == [0, 5, 7, 13, 18, 20, 26]
    assert given["max_length_q"] == 6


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


@torch.no_grad()
def test_training_and_decoding_wait_no_more_than_without_patch(device):
    def waits(model):
        ids, cache = tokens(model), transformers.DynamicCache(config=model.config)
        model(ids[:, :9], past_key_values=cache)
        with OpsRun() as ops:
            model(**collated(model), use_cache=False)
            for places in torch.arange(9, 13, device=device).split([1, 3]):
                model(ids[:, places], position_ids=places[None], past_key_values=cache)
        return sum(name in ("nonzero", "_local_scalar_dense") for name, _ in ops.others)

    plain, patched = pair("lfm2", device)
    assert waits(patched) == waits(plain)
