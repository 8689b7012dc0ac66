"""vLLM's layer for LFM's models, with both gates inside the convolution."""

import importlib
from typing import Any

from torch import Tensor

from . import _ops
from ._adapt import Function, UnknownRelease
from ._vllm_proof import prove

MODULE = "vllm.model_executor.layers.mamba.short_conv"
NAME = f"{MODULE}.ShortConv"
NULL_BLOCK = 0


def convolve(layer: Any, bcx: Tensor, pool: Tensor, step: Any) -> Tensor:
    """`C * conv(B * x)` for the tokens of a step, whose decodes come before its prefills."""
    decoded, tokens = step.num_decode_tokens, step.num_decode_tokens + step.num_prefill_tokens
    weight, bias = layer.conv.weight, layer.conv.bias
    y = bcx.new_empty((tokens, weight.shape[0]))
    if step.num_prefills > 0:
        prompts, boundaries = bcx[decoded:tokens], step.query_start_loc_p
        prefill = _ops.Prefill(
            prompts.T, pool, weight, bias, 0, step.state_indices_tensor_p, NULL_BLOCK,
            boundaries, step.has_initial_states_p, gated=True,
        )  # fmt: skip
        _ops.prefill(prefill, y[decoded:].T)
        if getattr(step, "checkpoint", None) is not None:  # vLLM has it from 0.35 on.
            # The prefix cache takes states from inside a prompt, so it alone needs B * x in memory.
            in_gate, _, x = prompts.chunk(3, dim=1)
            layer._checkpoint_exporter.export(
                step.checkpoint, raw_qkv=in_gate * x, conv_state=pool, cu_seqlens=boundaries
            )
    if decoded > 0:
        accepted = step.num_accepted_tokens
        update = _ops.VllmUpdate(
            bcx[:decoded], pool, weight, bias, 0, step.state_indices_tensor_d, NULL_BLOCK,
            accepted, None if accepted is None else step.query_start_loc_d, gated=True,
        )  # fmt: skip
        _ops.vllm_update(update, y[:decoded])
    return y


def serve(layer: Any, hidden_states: Tensor, output: Tensor, pool: Tensor, step: Any) -> None:
    y = convolve(layer, layer.in_proj(hidden_states)[0], pool, step)
    output[: y.shape[0]] = layer.out_proj(y)[0]


def register(functions: dict[str, Function]) -> list[str]:
    """Has vLLM build our subclass wherever a model asks for a ShortConv.

    `functions` are ours for the two that the layer calls, by vLLM's names.
    """
    module = importlib.import_module(MODULE)
    registry = importlib.import_module("vllm.model_executor.custom_op")
    if (taken := registry.op_registry_oot.get("ShortConv")) is not None:
        if taken.__module__ == __name__:
            return []
        raise UnknownRelease(f"{taken.__module__} has replaced it")
    base = module.ShortConv
    proven = base.forward_cuda
    prove(module, proven, serve, functions)

    class FusedShortConv(base):  # type: ignore[misc, valid-type]
        def forward_cuda(self, hidden_states: Tensor, output: Tensor) -> Any:
            steps = module.get_forward_context().attn_metadata
            step = None if steps is None else steps.get(self.prefix)
            # Without a step, vLLM is measuring memory and has no pool yet. And a forward that
            # somebody has put in since the proof is theirs to run.
            if step is None or base.forward_cuda is not proven:
                return super().forward_cuda(hidden_states, output)
            pool = self.kv_cache[0] if module.is_conv_state_dim_first() else self.kv_cache[0].mT
            return serve(self, hidden_states, output, pool, step)

    registry.PluggableLayer.register_oot(FusedShortConv, name="ShortConv")
    return [NAME]
