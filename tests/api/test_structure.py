"""What keeps the Python layer in step with the ops."""

import pytest
import torch

from causal_conv._causal.arguments import ForwardArguments, UpdateArguments
from causal_conv._dense.arguments import PassArguments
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
    "heads_forward": (HeadArguments, ["final_len", "final_dtype"]),
    "heads_forward_into": (HeadArguments, ["final_states_out"]),
    "conv_forward": (ConvArguments, []),
    "prologue": (PassArguments, []),
    "tree_forward": (TreeArguments, []),
    "engine_prefill": (Prefill, []),
    "engine_prefill_into": (Prefill, ["out"]),
    "vllm_update": (VllmUpdate, []),
    "vllm_update_into": (VllmUpdate, ["out"]),
    "vllm_early_update": (VllmUpdate, []),
    "vllm_early_update_into": (VllmUpdate, ["out"]),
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
