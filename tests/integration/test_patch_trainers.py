"""`patch` with PEFT, transformers' Trainer and TRL's SFTTrainer, on packed batches."""

import copy

import pytest
import tokenizers
import torch
import transformers
from support.models import OpsRun, assert_agree, build, gradients

import causal_conv

# Only a machine that runs the tests on a GPU may lack them.
_import = pytest.importorskip if torch.cuda.is_available() else __import__
datasets, peft, trl = map(_import, ("datasets", "peft", "trl"))

pytestmark = pytest.mark.not_emulated

DOCUMENTS = [[5, 9, 3, 7, 11], [4, 8, 21], [6, 2, 9, 30], [17, 40], [33, 12, 50, 19, 8, 25]]
EXAMPLES = [{"input_ids": document} for document in DOCUMENTS]
LAYERS = ["base_model.model.model.layers.0.conv", "base_model.model.model.layers.2.conv"]


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def each_alone(model):
    return torch.cat([model(torch.tensor([document])).logits for document in DOCUMENTS], dim=1)


@pytest.mark.parametrize("saved", [None, ["conv.conv"], ["0.conv", "2.conv"]], ids=str)
@pytest.mark.parametrize("patched_first", [False, True])
def test_before_or_after_peft(saved, patched_first):
    plain, patched = with_lora(build("lfm2", "cpu"), modules_to_save=saved), build("lfm2", "cpu")
    if patched_first:
        causal_conv.patch(patched)
    patched = with_lora(patched, modules_to_save=saved)
    names = causal_conv.patch(patched, strict=True)
    suffix = ".modules_to_save.default" if saved and len(saved) == 2 else ""
    assert names == ([] if patched_first else [name + suffix for name in LAYERS])

    def observe(model, logits):
        logits.square().mean().backward()
        return {"logits": logits, **gradients(model)}

    with OpsRun() as ops:
        logits = patched(**transformers.DataCollatorWithFlattening()(EXAMPLES)).logits
    assert ops.names == ["gated_forward"] * 2
    assert_agree(observe(patched, logits), observe(plain, each_alone(plain)))


def tokenizer():
    words = tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )


def trainer(model, **options):
    arguments = transformers.TrainingArguments(**options)
    collator = transformers.DataCollatorWithFlattening()
    return transformers.Trainer(model, arguments, collator, EXAMPLES)


def sft_trainer(model, **options):
    arguments = trl.SFTConfig(packing=True, max_length=12, bf16=False, **options)
    examples = datasets.Dataset.from_list(EXAMPLES)
    return trl.SFTTrainer(model, arguments, train_dataset=examples, processing_class=tokenizer())


@pytest.mark.parametrize("make_trainer", [trainer, sft_trainer])
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "bamba"])
def test_training_packed_is_training_on_each_document(make_trainer, family, tmp_path):
    steps, rate = 3, 0.005
    targets = ["q_proj", "in_proj", "in_proj_qkv"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    plain = peft.get_peft_model(build(family, "cpu"), config)
    patched, before = copy.deepcopy(plain), copy.deepcopy(plain.state_dict())

    optimizer = torch.optim.SGD(plain.parameters(), rate)
    labels = [torch.tensor([document]) for document in DOCUMENTS]
    predictions = sum(ids.numel() - 1 for ids in labels)
    for _ in range(steps):
        optimizer.zero_grad()
        for ids in labels:
            (plain(ids, labels=ids).loss * (ids.numel() - 1) / predictions).backward()
        optimizer.step()

    causal_conv.patch(patched, strict=True)
    with OpsRun() as ops:
        make_trainer(
            patched,
            output_dir=tmp_path,
            max_steps=steps,
            per_device_train_batch_size=len(DOCUMENTS),
            optim="sgd",
            learning_rate=rate,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            gradient_checkpointing=True,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ).train()
    assert bool(ops.names) == (family != "bamba")

    def changes(model):
        return {n: p.detach() - before[n] for n, p in model.named_parameters() if p.requires_grad}

    assert all(change.any() for change in changes(plain).values())
    assert_agree(changes(patched), changes(plain), tolerance=2e-3)
