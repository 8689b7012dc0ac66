"""The delta nets: conv, SiLU, the split into q, k and v, and the L2 norm in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._split.functions import split_conv1d_fn, split_conv1d_update
from .call import Call
from .mixer import TokenMixer
from .recurrence import recur

# The inputs of the convolution (q, k and v, in one tensor or three), the logarithm of the decay,
# beta, and the output's gate with a head as its last axis.
Projections = tuple[tuple[Tensor, ...], Tensor, Tensor, Tensor]


class DeltaNet(TokenMixer):
    """A subclass says how its model projects the input. The rest is alike in all."""

    chunked_recurrence = "torch_chunk_gated_delta_rule"
    stepped_recurrence = "torch_recurrent_gated_delta_rule"
    output_names = ("o_norm", "o_proj")

    @classmethod
    def trial_keywords(cls, layer: Any, tokens: int) -> dict[str, Any]:
        return {"chunk_size": 4}  # a small one is quicker

    @classmethod
    def input_size(cls, layer: Any) -> int:
        return int(getattr(layer, cls.parts[0]).in_features)

    def project(self: Any, hidden: Tensor) -> Projections:
        raise NotImplementedError

    def head_shapes(self: Any) -> tuple[tuple[int, int], tuple[int, int]]:
        """The number and the size of the key heads, and of the value heads."""
        return (self.num_k_heads, self.head_k_dim), (self.num_v_heads, self.head_v_dim)

    def log_decay(self: Any, a: Tensor) -> Tensor:
        # AOTAutograd gets the strides of softplus's gradient wrong, unless the tensor is flat.
        rate = F.softplus((a.float() + self.dt_bias).flatten()).view(a.shape)
        decay: Tensor = rate * -self.A_log.float().exp()
        return decay

    def mix(self: Any, hidden: Tensor, call: Call) -> Any:
        inputs, g, beta, gate = self.project(hidden)
        q, k, v = self.convolve([x.transpose(1, 2) for x in inputs], call)
        output = recur(self, call, q, k, v, g, beta)
        norm, out_proj = (getattr(self, name) for name in self.output_names)
        output = norm(output.reshape(gate.shape), gate)
        return out_proj(output.reshape(*hidden.shape[:2], -1))

    def convolve(self: Any, inputs: list[Tensor], call: Call) -> list[Tensor]:
        """q, k and v, each a dense (batch, seqlen, heads, head size)."""
        keys, values = self.head_shapes()
        shapes = (keys, keys, values)
        sizes, l2norm = tuple(count * size for count, size in shapes), (keys[1], keys[1], None)
        weight, bias = self.conv1d.weight, self.conv1d.bias
        if (state := call.state_to_update(*inputs, weight, bias)) is not None:
            parts = split_conv1d_update(
                _joined(inputs), state, weight, bias, sizes=sizes, l2norm=l2norm, activation="silu"
            )
        else:
            past, width = None, weight.shape[2]
            if call.cache is not None:
                past = call.append(_joined([call.tail(x, width) for x in inputs]), width, width - 1)
            parts = _prefill(inputs, weight, bias, past, sizes, l2norm, call.seq_idx)
        return [
            part.transpose(1, 2).unflatten(2, shape)
            for part, shape in zip(parts, shapes, strict=True)
        ]


def _joined(inputs: list[Tensor]) -> Tensor:
    return (
        inputs[0]
        if len(inputs) == 1
        else torch.cat([x.transpose(1, 2) for x in inputs], dim=2).transpose(1, 2)
    )


def _prefill(
    inputs: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    past: Tensor | None,
    sizes: tuple[int, ...],
    l2norm: tuple[int | None, ...],
    seq_idx: Tensor | None,
) -> Any:
    options: dict[str, Any] = {"activation": "silu", "seq_idx": seq_idx}
    if len(inputs) == 1:
        return split_conv1d_fn(
            inputs[0], weight, bias, sizes=sizes, l2norm=l2norm, initial_states=past, **options
        )
    # Channels do not mix, so three projections get a call each, and are never concatenated.
    biases = [None] * 3 if bias is None else bias.split(sizes)
    pasts = [None] * 3 if past is None else past.split(sizes, dim=1)
    calls = zip(inputs, weight.split(sizes), biases, pasts, sizes, l2norm, strict=True)
    return [
        split_conv1d_fn(x, w, b, sizes=(size,), l2norm=(head,), initial_states=p, **options)[0]
        for x, w, b, p, size, head in calls
    ]


class Qwen35(DeltaNet):
    """Also its MoE, Qwen4 and Lara-Mini."""

    parts = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    output_names = ("norm", "out_proj")

    def project(self: Any, hidden: Tensor) -> Projections:
        qkv, gate = self.in_proj_qkv(hidden), self.in_proj_z(hidden).reshape(-1, self.head_v_dim)
        beta, g = self.in_proj_b(hidden).sigmoid(), self.log_decay(self.in_proj_a(hidden))
        return (qkv,), g, beta, gate


class Qwen3Next(DeltaNet):
    parts = ("in_proj_qkvz", "in_proj_ba")
    output_names = ("norm", "out_proj")

    def project(self: Any, hidden: Tensor) -> Projections:
        # Both projections are laid out by key head. q, k and v are copied out once, and the gate
        # stays where it is.
        by_key_head, group = (self.num_k_heads, -1), self.num_v_heads // self.num_k_heads
        sizes = [self.head_k_dim] * 2 + [group * self.head_v_dim] * 2
        q, k, v, gate = self.in_proj_qkvz(hidden).unflatten(2, by_key_head).split(sizes, dim=3)
        b, a = self.in_proj_ba(hidden).unflatten(2, by_key_head).chunk(2, dim=3)
        inputs = q.flatten(2), k.flatten(2), v.flatten(2)
        g, beta = self.log_decay(a.flatten(2)), b.sigmoid().flatten(2)
        return inputs, g, beta, gate.unflatten(3, (group, -1))


class OlmoHybrid(DeltaNet):
    parts = ("q_proj", "k_proj", "v_proj", "a_proj", "b_proj", "g_proj")

    def project(self: Any, hidden: Tensor) -> Projections:
        inputs = self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)
        beta, g = self.b_proj(hidden).sigmoid(), self.log_decay(self.a_proj(hidden))
        gate = self.g_proj(hidden).reshape(-1, self.head_v_dim)
        return inputs, g, 2 * beta if self.allow_neg_eigval else beta, gate


class KimiLinear(DeltaNet):
    """Also GLM5-Next."""

    parts = ("q_proj", "k_proj", "v_proj", "forget_gate", "g_b_proj")
    chunked_recurrence = "chunk_kimi_delta_attention"
    stepped_recurrence = "recurrent_kimi_delta_attention"

    def head_shapes(self: Any) -> tuple[tuple[int, int], tuple[int, int]]:
        shape = self.qkv_dim // self.head_dim, self.head_dim
        return shape, shape

    def project(self: Any, hidden: Tensor) -> Projections:
        inputs = self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)
        g, beta = self.forget_gate(hidden), self.b_proj(hidden).sigmoid()
        return inputs, g, beta, self.project_gate(hidden).unflatten(2, (-1, self.head_dim))

    def project_gate(self: Any, hidden: Tensor) -> Any:
        return self.g_b_proj(self.g_a_proj(hidden))


class BailingHybrid(KimiLinear):
    parts = ("q_proj", "k_proj", "v_proj", "forget_gate", "g_proj")

    def project_gate(self: Any, hidden: Tensor) -> Any:
        return self.g_proj(hidden)
