"""Writes the files beside it: what release 0.3.0 added to the interface, and to what users store.

They come from a build of that release, with torch 2.11, transformers 5.17 and diffusers 0.44. Never
write them again with a later release.

    PYTHONPATH=RELEASE:RELEASE/compat:RELEASE/tests python tests/released/0.3.0/generate.py
"""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from released import generate
from released.programs import store
from support import codecs, models, vaes

import causal_conv
from causal_conv import Prologue, Stream, nn

FOLDER = Path(__file__).parent
# class: (its arguments, its keywords, the shape of its input)
MODULES = {
    "DenseConv1d": ((4, 2, 4, 2), {"dilation": 2, "groups": 2, "start": "replicate"}, (2, 4, 8)),
    "TransposedConv1d": ((4, 2, 5, 2), {"groups": 2}, (2, 4, 8)),
    "ConvTranspose1d": ((2, 2, 3, 2), {"padding": 1, "output_padding": 1}, (1, 2, 3)),
    "ConvTranspose2d": ((2, 2, 2, 2), {}, (1, 2, 2, 3)),
    "ConvTranspose3d": ((2, 2, 2), {"groups": 2}, (1, 2, 2, 2, 3)),
}


def new_interface():
    """Without what the first files hold already."""
    old, now = json.loads((FOLDER.parent / "interface.json").read_text()), generate.interface()
    signatures = now["signatures"].items()
    return {
        "signatures": {k: v for k, v in signatures if old["signatures"].get(k) != v},
        "schemas": [schema for schema in now["schemas"] if schema not in old["schemas"]],
    }


def modules():
    """class: (arguments, keywords, module, state dict, input, result)"""
    stored = {}
    for name, (arguments, keywords, shape) in MODULES.items():
        module, x = getattr(nn, name)(*arguments, **keywords), torch.randn(shape)
        stored[name] = arguments, keywords, module, module.state_dict(), x, module(x)
    return stored


def mimi_layers():
    """The class around them is another in later releases of transformers."""
    return torch.nn.Sequential(*codecs.decoder_of(codecs.mimi(num_filters=2)).layers)


def qwen_block():
    return codecs.vocoder(decoder_dim=8).decoder[1]


def patched_models():
    """name: (model, input, the result before `patch`, the names that it changed)"""
    wan = vaes.build("wan", base_dim=2, dim_mult=[1, 2], temperal_downsample=[True])
    hunyuan, ltx = (vaes.build(name).encoder.down_blocks[0] for name in ("hunyuan", "ltx"))
    built = {
        "wan": (wan, (1, 3, 5, 4, 4)),
        "hunyuan": (hunyuan, (1, 8, 3, 2, 2)),
        "ltx": (ltx.resnets[0], (1, 8, 3, 2, 2)),
        "mimi": (mimi_layers(), (1, 16, 3)),
        "qwen": (qwen_block(), (1, 8, 5)),
        "dac": (codecs.dac().decoder.block[1], (1, 8, 5)),
        "transposed": (torch.nn.Sequential(torch.nn.ConvTranspose1d(2, 2, 4, 2)), (1, 2, 3)),
    }
    stored = {}
    for name, (model, shape) in built.items():
        x = torch.randn(shape)
        y = model(x).sample if model is wan else model(x)
        stored[name] = (
            model,
            x,
            y,
            causal_conv.patch(model, dense=name == "transposed", strict=True),
        )
    return stored


def language_model():
    """(model, a packed batch, its logits)"""
    model = models.build("qwen3_5", "cpu", hidden_size=8, intermediate_size=8, vocab_size=16).eval()
    documents = torch.tensor([[5, 9, 3, 7]]), torch.tensor([[4, 8, 6]])
    logits = torch.cat([model(ids).logits for ids in documents], 1)
    assert causal_conv.patch(model)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2]])
    return model, {"input_ids": torch.cat(documents, 1), "position_ids": positions}, logits


def streams():
    """name: (a stream under way, its state dict, slots, their next chunks, what those give)"""
    own = torch.nn.Sequential(
        nn.DenseConv1d(2, 3, 4, 2, start="replicate"),
        nn.CausalConv1d(3, 3),
        torch.nn.ELU(),
        nn.TransposedConv1d(3, 2, 4, 2),
    )
    stored = {}
    for name, module in {"own": own, "mimi": mimi_layers(), "qwen": qwen_block()}.items():
        stream, slots = Stream(module, slots=3), [2, 0]
        x = torch.randn(2, stream.channels, 6 * stream.hop)
        first, second = x.chunk(2, 2)
        done = stream(first, slots).shape[2] - stream.lead_in
        stored[name] = stream, stream.state_dict(), slots, second, module(x)[:, :, done:]
    return stored


def dense_states():
    """function: (its arguments and keywords for a second chunk, what one long call gives there)"""
    wan = Prologue("l2", torch.randn(2), torch.randn(2), gain=2.0, activation="silu")
    snake = Prologue(activation="snake", alpha=torch.randn(2), beta=torch.randn(2), log_scale=True)
    calls = {
        "dense_conv1d_fn": ((), {"dilation": 2, "prologue": snake}),
        "transposed_conv1d_fn": ((), {"stride": 2, "prologue": snake}),
        "causal_conv3d_fn": ((2, 3), {"padding": 1, "prologue": wan}),
    }
    stored = {}
    for name, (space, keywords) in calls.items():
        x, weight = torch.randn(1, 2, 6, *space), torch.randn(2, 2, 3, *[3] * len(space))
        function, (first, second) = partial(getattr(causal_conv, name), **keywords), x.chunk(2, 2)
        y, states = function(first, weight, return_final_states=True)
        expected = function(x, weight)[:, :, y.shape[2] :]
        stored[name] = (second, weight), keywords | {"initial_states": states}, expected
    return stored


def updates(functions, x, weight, dense_weight, pool, dense_pool, slots, parents):
    given = {"conv_state_indices": slots}
    return (
        functions.tree_conv1d(x, pool, weight, parents=parents, **given),
        functions.causal_conv1d_update(x, pool, weight, **given),
        *functions.split_conv1d_update(x, pool, weight, sizes=(2, 2), l2norm=(2, None), **given),
        functions.dense_conv1d_update(x, dense_pool, dense_weight, **given),
    )


def layers(functions, x, weight, scale, past):
    prologue = Prologue("rms", scale, activation="silu")
    y, final = functions.dense_conv1d_fn(
        x, weight, prologue=prologue, initial_states=past, return_final_states=True
    )
    return y, final, functions.conv_transpose1d(x, weight, None, 2, 1, 1)


def heads(functions, x, weight, filters, past, seq_idx):
    given = {"seq_idx": seq_idx, "initial_states": past, "return_final_states": True}
    return *functions.lightconv1d(x, weight, **given), *functions.dynamicconv1d(x, filters, **given)


def export():
    x, weight, slots = torch.randn(2, 4, 3), torch.randn(4, 4, 3), torch.tensor([2, 0])
    pools, parents = torch.randn(2, 3, 4, 2), torch.tensor([[-1, 0, 0], [-1, 0, 1]])
    buffers = *(pool.clone() for pool in pools), slots, parents
    store(FOLDER, "updates", updates, x, torch.randn(4, 3), weight, *buffers)
    inputs = x, torch.randn(2, 3), torch.randn(2, 2, 3, 3), torch.randn(2, 4, 2)
    store(
        FOLDER, "heads", heads, *inputs, torch.tensor([[0, 0, 1], [0, 0, -1]]), with_backward=True
    )
    # The emulator's switch gives CPU tensors the ops of a GPU. Exporting runs none of them.
    exact = SimpleNamespace(**vars(causal_conv.reference), conv_transpose1d=F.conv_transpose1d)
    with mock.patch("causal_conv._general.functions.EMULATED", True):
        inputs = x, weight, torch.randn(4), torch.randn(2, 4, 2)
        store(FOLDER, "gpu_layers", layers, *inputs, with_backward=True, exact=exact)


def main():
    torch.manual_seed(0)
    interface = new_interface()
    (FOLDER / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    callables = generate.public_callables()
    torch.save({name: callables[name] for name in interface["signatures"]}, FOLDER / "callables.pt")
    export()
    with torch.no_grad():
        for make in (modules, patched_models, streams, dense_states, language_model):
            torch.save(make(), FOLDER / f"{make.__name__}.pt")


if __name__ == "__main__":
    main()
