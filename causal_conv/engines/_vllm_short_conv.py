"""vLLM's layer for LFM's models, with both gates inside the convolution."""

import inspect
from typing import Any

from torch import Tensor

from . import _ops
from ._install import UnknownRelease, import_known

MODULE = "vllm.model_executor.layers.mamba.short_conv"
NULL_BLOCK = 0

# The names that the forward of vLLM 0.35 looks up. A forward that looks up another one may do work
# that ours would leave out, so it stays in place.
KNOWN_NAMES = frozenset(
    """
    ShortConvAttentionMetadata _checkpoint_exporter append attn_metadata bias causal_conv1d_fn
    causal_conv1d_update checkpoint chunk contiguous conv dict export get get_forward_context
    has_initial_states_p in_proj insert is_conv_state_dim_first isinstance kv_cache
    num_accepted_tokens num_decode_tokens num_prefill_tokens num_prefills out_proj prefix
    query_start_loc_d query_start_loc_p size split state_indices_tensor_d state_indices_tensor_p
    torch transpose view vstack weight
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)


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
        if step.checkpoint is not None:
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


def register() -> list[str]:
    """Has vLLM build our subclass wherever a model asks for a ShortConv."""
    module, custom_op = import_known(MODULE), import_known("vllm.model_executor.custom_op")
    if (taken := custom_op.op_registry_oot.get("ShortConv")) is not None:
        if taken.__module__ == __name__:
            return []
        raise UnknownRelease(f"{MODULE}.ShortConv is already replaced, by {taken.__module__}")
    base: Any = getattr(module, "ShortConv", None)
    forward = getattr(base, "forward_cuda", None)
    if (
        forward is None
        or list(inspect.signature(forward).parameters) != ["self", "hidden_states", "output"]
        or not KNOWN_NAMES.issuperset(forward.__code__.co_names)
    ):
        raise UnknownRelease(f"{MODULE}.ShortConv has a forward that we do not know")

    class FusedShortConv(base):  # type: ignore[misc]
        def forward_cuda(self, hidden_states: Tensor, output: Tensor) -> Any:
            steps = module.get_forward_context().attn_metadata
            step = None if steps is None else steps.get(self.prefix)
            if step is None:  # vLLM is measuring memory, and has no pool yet.
                return super().forward_cuda(hidden_states, output)
            pool = self.kv_cache[0] if module.is_conv_state_dim_first() else self.kv_cache[0].mT
            y = convolve(self, self.in_proj(hidden_states)[0], pool, step)
            output[: y.shape[0]] = self.out_proj(y)[0]
            return None

    custom_op.PluggableLayer.register_oot(FusedShortConv, name="ShortConv")
    return [f"{MODULE}.ShortConv"]
