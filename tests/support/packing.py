"""Packed batches for the models of `support.models`, and what each document gives alone."""

import torch
import transformers

import causal_conv
from support.models import (
    assert_agree,
    build,
    first_mixer,
    gradients,
    pair,
    tokens,
)

HYBRIDS = ["mamba2", "bamba", "falcon_h1", "nemotron_h", "granitemoehybrid"]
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
    got = with_gradients(patched, patched(**batch).logits)
    assert_agree(got, with_gradients(plain, each_alone(plain)))


def twins(family, device, **options):
    """Like `pair`, where `patch` may fuse nothing."""
    plain, patched = build(family, device), build(family, device)
    causal_conv.patch(patched, **options)
    return plain, patched


def rows_seen(model):
    """Lists the batch size of each call of the first mixer."""
    sizes = []
    first_mixer(model).register_forward_hook(lambda _, __, y: sizes.append(len(y)))
    return sizes
