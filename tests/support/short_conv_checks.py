"""vLLM's ShortConv with our fused gates, against the layer that it replaces."""

from dataclasses import fields
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from torch.testing import assert_close

from .engine_calls import DIM, SPARE, Tensors

# name: (the tokens of each decode, those of each prefill, with drafts, with a checkpoint)
STEPS = {
    "decode": ([1, 1, 1], [], False, False),
    "drafts": ([3, 1, SPARE + 1], [], True, False),
    "prefill": ([], [7, 1], False, False),
    "mixed": ([1, 1, 1], [2, 12], False, True),
    "mixed_with_drafts": ([2, 1, 3], [5, 5], True, False),
}


def metadata_of(t, decodes, prefills, with_drafts, with_checkpoint):
    return {
        "num_decode_tokens": sum(decodes),
        "num_prefills": len(prefills),
        "num_prefill_tokens": sum(prefills),
        "state_indices_tensor_d": t.table([3, 0, 8][: len(decodes)]),
        "state_indices_tensor_p": t.table([2, 5])[:, 0],
        "has_initial_states_p": t.ints([0, 1], torch.bool),
        "query_start_loc_p": t.bounds(*prefills),
        "query_start_loc_d": t.bounds(*decodes) if with_drafts else None,
        "num_accepted_tokens": t.ints([2, 1, 4]) if with_drafts else None,
        "checkpoint": "a checkpoint" if with_checkpoint else None,
    }


def assert_fused_layer_agrees(module, step):
    """`module` is vLLM's short_conv, after `install`. The layer's constructor needs a whole engine,
    so only vLLM's choice of the class runs, and its parts are put in by hand."""
    t = Tensors(width=3, dtype=torch.float32)
    layer = module.ShortConv.__new__(module.ShortConv)
    torch.nn.Module.__init__(layer)
    assert type(layer) is not module.ShortConv
    mixing = t.stored(DIM, 3 * DIM) / DIM**0.5
    layer.prefix = "layer"
    layer.in_proj, layer.out_proj = lambda x: (x @ mixing, None), lambda y: (2 * y, None)
    layer.conv = SimpleNamespace(weight=t.stored(DIM, 1, 3), bias=t.stored(DIM))
    record, values = module.ShortConvAttentionMetadata, metadata_of(t, *STEPS[step])
    metadata = record(**{field.name: values.get(field.name) for field in fields(record)})
    hidden, pool = t.stored(20, DIM), t.stored(9, 2 + SPARE, DIM)

    def run(forward, steps):
        layer.kv_cache, layer._checkpoint_exporter = (pool.clone(),), Mock()
        output, context = torch.zeros_like(hidden), SimpleNamespace(attn_metadata=steps)
        with patch.object(module, "get_forward_context", lambda: context):
            result = forward(layer, hidden_states=hidden, output=output)
        exports = [call.kwargs for call in layer._checkpoint_exporter.export.call_args_list]
        return (result, output, layer.kv_cache, exports)

    for steps in (None, {"layer": metadata}):
        fused = run(type(layer).forward_cuda, steps)
        assert_close(fused, run(module.ShortConv.forward_cuda, steps))
    assert fused[1].any()
    assert len(fused[3]) == (STEPS[step][3] and hasattr(metadata, "checkpoint"))
