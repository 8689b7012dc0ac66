"""The plugin in a real vLLM on a GPU, and as much of that test's means as runs anywhere."""

import importlib.util
import math

import pytest
import torch

transformers = pytest.importorskip("transformers")

from live_vllm import compare, driver, engine, models  # noqa: E402

pytestmark = pytest.mark.not_emulated

HIDDEN = 256
# vLLM's delta rule takes no fp32.
DTYPES = {"lfm2": "float32", "qwen3_5_text": "bfloat16", "nemotron_h": "float32"}


@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("name", models.DRAFTERS)
def test_the_plugin_changes_the_kernels_and_not_the_answers(gpu, name, drafts):
    # So few sequences and tokens a step force chunks, mixed steps and the reuse of slots.
    off, on = driver.serve(
        name, HIDDEN, drafts, driver.mixed_rounds(), new_tokens=32, dtype=DTYPES[name],
        max_num_seqs=8, max_num_batched_tokens=160, kv_cache_memory_bytes=256 << 20,
    )  # fmt: skip
    assert list(compare.faults(off, on, DTYPES[name])) == []
    for result in (off, on):
        assert result["rounds"][1]["cached_tokens"] > 0
        assert (result["accepted_drafts"] > 0) == (drafts > 0)
        assert compare.total(result, "graph_launches") > 0


@pytest.mark.parametrize("name", models.DRAFTERS)
@torch.no_grad()
def test_a_saved_model_shows_the_loss_of_its_oldest_tap(name, tmp_path):
    models.save(name, HIDDEN, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = torch.tensor(driver.prompts([16], seed=0))
    right = model(tokens).logits.log_softmax(-1).max(-1)
    assert right.indices.max() < 4  # Drafts are accepted only because so few tokens can win.
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            module.weight[..., 0] = 0
    wrong = model(tokens).logits.log_softmax(-1).max(-1)
    difference = (wrong.values - right.values).abs()
    largest, mean = compare.TOLERANCES["bfloat16"]
    assert difference.max() > largest
    assert difference.mean() > mean


CLEAR, TIE = (1, -1.0, -2.0), (2, -1.0, -1.0001)  # A token, its logprob, and the next best.


def result(answer, ours, theirs):
    phases = {"decode": {"our_kernels": ours, "their_kernels": theirs}}
    return {"rounds": [{"answers": [answer], "phases": phases}]}


@pytest.mark.parametrize(
    ("answer", "kernels", "fault"),
    [
        ([CLEAR, TIE, CLEAR], (0, 9, 9, 0), None),
        ([CLEAR, (3, -1.0, -1.0), (0, -5.0, -6.0)], (0, 9, 9, 0), None),
        ([CLEAR, TIE, (3, -1.0, -2.0)], (0, 9, 9, 0), "position 2: token 3 for 1"),
        ([CLEAR, TIE, (1, -1.01, -2.0)], (0, 9, 9, 0), "position 2: logprob"),
        ([CLEAR, TIE, (1, -1.0009, -2.0)], (0, 9, 9, 0), "0.0003 on average"),
        ([CLEAR, (3, math.nan, -1.0), CLEAR], (0, 9, 9, 0), "position 1: logprob"),
        ([CLEAR, TIE, CLEAR], (1, 9, 9, 0), "off, our_kernels ran 1"),
        ([CLEAR, TIE, CLEAR], (0, 0, 9, 0), "off, their_kernels ran 0"),
        ([CLEAR, TIE, CLEAR], (0, 9, 0, 0), "on, our_kernels ran 0"),
        ([CLEAR, TIE, CLEAR], (0, 9, 9, 1), "on, their_kernels ran 1"),
    ],
)
def test_the_comparison(answer, kernels, fault):
    off, on = result([CLEAR, TIE, CLEAR], *kernels[:2]), result(answer, *kernels[2:])
    found = list(compare.faults(off, on, "float32"))
    assert [fault in text for text in found] == ([True] if fault else [])


def test_ties_cannot_excuse_a_whole_run():
    off, on = result([TIE, CLEAR], 0, 9), result([CLEAR, CLEAR], 9, 0)
    (fault,) = compare.faults(off, on, "float32")
    assert "only 0 of 2" in fault


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    assert engine.busy_time([(20, 21), (1, 5), (2, 3), (4, 8)]) == 8
