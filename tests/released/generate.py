"""Writes the files beside it: the interface of a release, and what its users could have stored.

The present ones come from a build of commit 2fbeafc, with torch 2.11 and transformers 5.17. Those
are the oldest that we support, and newer ones read their files. Never write them again with a
later build. To pin another release, give it a folder of its own:

    PYTHONPATH=RELEASE:RELEASE/compat python tests/released/generate.py FOLDER
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch

import causal_conv
from causal_conv import nn

MODULES = [
    "causal_conv",
    "causal_conv.distributed",
    "causal_conv.nn",
    "causal_conv.reference",
    "causal_conv1d",
    "causal_conv1d.causal_conv1d_interface",
    "causal_conv1d.causal_conv1d_varlen",
    "causal_conv1d.cpp_functions",
]
# name: (what builds the layer, the shape of its input)
LAYERS = {
    "causal": (lambda: nn.CausalConv1d(4, 3, activation="silu", dilation=2), (2, 4, 7)),
    "light": (lambda: nn.LightweightConv(4, 3, None, 2, 0.0, True, True), (7, 2, 4)),
    "dynamic": (lambda: nn.DynamicConv(4, 3, None, 2, 0.0, True, True, True, True), (7, 2, 4)),
    "conv1d": (lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), (1, 2, 5)),
    "conv2d": (lambda: nn.Conv2d(2, 2, 2), (1, 2, 3, 3)),
    "conv3d": (lambda: nn.Conv3d(2, 2, 2), (1, 2, 3, 3, 2)),
}


def public_callables():
    """Each function, class and method by its full name."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                found[f"{module.__name__}.{name}"] = value
            for member, method in inspect.getmembers(value, inspect.isfunction):
                is_ours = method.__module__.startswith("causal_conv")
                if inspect.isclass(value) and is_ours and not member.startswith("_"):
                    found[f"{module.__name__}.{name}.{member}"] = method
    return found


def parameters(function):
    """Each as "name" or "name=default", with "*" before those that are only keywords."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))[1:-1]


def interface():
    schemas = map(str, torch._C._jit_get_all_schemas())
    return {
        "signatures": {name: parameters(value) for name, value in public_callables().items()},
        "schemas": sorted(schema for schema in schemas if schema.startswith("causal_conv::")),
    }


class Prefill(torch.nn.Module):
    def forward(self, x, weight, past, seq_idx, filters):
        y, final = causal_conv.causal_conv1d_fn(
            x, weight, None, seq_idx, past, True, None, "silu", residual=x
        )
        gated = causal_conv.gated_conv1d_fn(x, weight[:2], dilation=2)
        light = causal_conv.lightconv1d(x, weight[:2], padding_l=1)
        return y, final, gated, light, causal_conv.dynamicconv1d(x, filters)


class Decode(torch.nn.Module):
    def forward(self, x, weight, pool, slots):
        y = causal_conv.causal_conv1d_update(x, pool[1], weight, None, "silu", None, slots)
        return y, causal_conv.gated_conv1d_update(x, pool[0, :, :2], weight[:2])


def lfm2_layer():
    from transformers.models.lfm2 import modeling_lfm2

    config = modeling_lfm2.Lfm2Config(hidden_size=4, num_attention_heads=1, conv_bias=True)
    layer = modeling_lfm2.Lfm2ShortConv(config, 0)
    vars(layer).pop("config", None)  # its format is transformers' own, and changes
    return layer


def whole_models():
    """name: (model, input)"""
    models = {name: (build(), torch.randn(shape)) for name, (build, shape) in LAYERS.items()}
    models["patched"] = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1)), torch.randn(1, 2, 3, 3)
    models["lfm2"] = lfm2_layer(), torch.randn(2, 5, 4)
    assert causal_conv.patch(models["patched"][0])
    assert causal_conv.patch(models["lfm2"][0])
    for model, _ in models.values():
        for parameter in model.parameters():
            parameter.normal_()
    return models


def states(models):
    """What each decoding layer keeps after all but the last two tokens of its input."""
    layer, x = models["causal"]
    kept = {"causal": layer.allocate_state(2, extra=1), "light": {}, "dynamic": {}}
    layer.step(x[..., :-2], kept["causal"])
    for name in ("light", "dynamic"):
        layer, x = models[name]
        layer(x[:-2], kept[name])
    return kept


def export(folder):
    """Saves the programs, and returns name: (inputs, outputs, the inputs after the call)."""
    x, weight, ids = torch.randn(2, 6, 5), torch.randn(6, 3), torch.tensor([[0, 0, 1, 1, -1]] * 2)
    prefill = (x, weight, torch.randn(2, 6, 2), ids, torch.randn(2, 2, 3, 5))
    decode = (torch.randn(2, 6), weight, torch.randn(2, 3, 6, 2), torch.tensor([2, 0]))
    calls = {}
    for name, model, inputs in (("prefill", Prefill(), prefill), ("decode", Decode(), decode)):
        after = tuple(tensor.clone() for tensor in inputs)
        calls[name] = inputs, model(*after), after
        program = torch.export.export(model, tuple(tensor.clone() for tensor in inputs))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the paths of the machine
        torch.export.save(program, folder / f"{name}.pt2")
    return calls


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    models = whole_models()
    tensors = {
        "calls": {name: (x, model(x)) for name, (model, x) in models.items()},
        "state_dicts": {name: models[name][0].state_dict() for name in LAYERS},
        "states": states(models),
        "programs": export(folder),
    }
    torch.save(tensors, folder / "tensors.pt")
    torch.save({name: model for name, (model, _) in models.items()}, folder / "models.pt")
    # A model may keep a function as an attribute, which pickle stores by its module's name.
    torch.save(public_callables(), folder / "callables.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
