"""What keeps the Python layer in step with the ops, and its modules in their order."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

import causal_conv
from causal_conv._causal.arguments import ForwardArguments, UpdateArguments
from causal_conv._general.arguments import ConvArguments
from causal_conv._light.arguments import HeadArguments
from causal_conv._split.arguments import SplitArguments, SplitUpdateArguments
from causal_conv._tree.arguments import TreeArguments
from causal_conv.engines._ops import Prefill, SglangUpdate, VllmUpdate

pytestmark = pytest.mark.not_emulated

# op: (its record, its other arguments)
OPS = {
    "causal_forward": (ForwardArguments, ["final_len", "final_dtype"]),
    "causal_forward_into": (ForwardArguments, ["out", "final_states_out"]),
    "causal_update": (UpdateArguments, []),
    "causal_update_into": (UpdateArguments, ["out"]),
    "split_forward": (SplitArguments, ["final_len", "final_dtype"]),
    "split_update": (SplitUpdateArguments, []),
    "light_forward": (HeadArguments, []),
    "dynamic_forward": (HeadArguments, []),
    "conv_forward": (ConvArguments, []),
    "tree_forward": (TreeArguments, []),
    "engine_prefill": (Prefill, []),
    "engine_prefill_into": (Prefill, ["out"]),
    "vllm_update": (VllmUpdate, []),
    "vllm_update_into": (VllmUpdate, ["out"]),
    "sglang_update": (SglangUpdate, []),
}
SERVING = (TreeArguments, Prefill, VllmUpdate, SglangUpdate)


@pytest.mark.parametrize("name", OPS)
def test_a_record_has_the_fields_of_its_schema(name):
    record, others = OPS[name]
    schema = getattr(torch.ops.causal_conv, name).default._schema
    names, fields = [argument.name for argument in schema.arguments], [*record._fields, *others]
    # An eager update passes its record as it is, so there the order counts too.
    is_update = record in (UpdateArguments, SplitUpdateArguments, *SERVING)
    assert names == fields if is_update else sorted(names) == sorted(fields)


def layer_of(module):
    parts = module.split(".")[1:]
    if parts[:1] in (["_runtime"], ["_C"]):
        return 0
    if parts[:1] == ["reference"]:
        return 2
    if parts[:1] in (["_causal"], ["_split"], ["_tree"], ["_light"], ["_general"]):
        layers = {"arguments": 1, "functions": 4, "modules": 4}
        return layers.get(parts[1] if parts[1:] else "arguments", 3)
    return 5


def test_imports_point_downwards():
    """_runtime, then arguments, the reference, ops, functions, and all that is built on them."""
    root, checked = Path(causal_conv.__file__).parent, 0
    for path in root.rglob("*.py"):
        package = ".".join(path.parent.relative_to(root.parent).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    checked += 1
                    imported = f"{source}.{alias.name}"
                    assert layer_of(imported) <= layer_of(f"{package}.{path.stem}"), (
                        path,
                        imported,
                    )
    assert checked > 100
