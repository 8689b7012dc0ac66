"""Shows on a tiny CPU layer that the forward of vLLM's ShortConv computes what ours does.

vLLM's forward gets only the attributes and globals that we know. So one that has taken on other
work fails here, and none can start a GPU in a process that has yet to fork.
"""

import inspect
import math
from itertools import accumulate, product
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._adapt import Function, UnknownRelease, adapt

DIM, WIDTH, SLOTS, MOST_DRAFTS = 4, 3, 6, 3
# The tokens of each decoding request, and of each prompt. Longer decodes are drafts.
DECODES: list[list[int]] = [[], [1, 1, 1], [MOST_DRAFTS, 1, 2]]
PROMPTS: list[list[int]] = [[], [1, 5]]


class _Only:
    """An object with just these attributes. Even `getattr` with a default fails on another."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnknownRelease(f"its forward reads {name}, which we do not know")


def prove(
    module: ModuleType, forward: Any, fused: Function, functions: dict[str, Function]
) -> None:
    """Raises unless `forward` and `fused` leave the same output, pool and checkpoints."""
    if forward.__globals__ is not vars(module):
        raise UnknownRelease(f"its forward comes from {forward.__globals__.get('__name__')}")
    if list(inspect.signature(forward).parameters) != ["self", "hidden_states", "output"]:
        raise UnknownRelease(f"its forward takes {inspect.signature(forward)}")

    def refuse(name: str) -> NoReturn:
        raise UnknownRelease(f"its forward passes {name}, which we do not know")

    context = _Only(attn_metadata={})
    scope = {name: adapt(ours, getattr(module, name), refuse) for name, ours in functions.items()}
    scope |= {
        "get_forward_context": lambda: context,
        "is_conv_state_dim_first": lambda: False,
        "ShortConvAttentionMetadata": _Only,
    }
    # A branch that these steps do not take may use a global too.
    for name in forward.__code__.co_names:
        if name in vars(module) and name not in (*scope, "torch"):
            raise UnknownRelease(f"its forward uses {name}, which we do not know")
    confined = FunctionType(forward.__code__, {"torch": torch, **scope})

    def original(layer: Any, hidden_states: Tensor, output: Tensor, _: Tensor, step: Any) -> None:
        context.attn_metadata[layer.prefix] = step
        confined(layer, hidden_states, output)

    has_checkpoints = hasattr(module.ShortConvAttentionMetadata, "checkpoint")
    has_checkpoints |= "checkpoint" in forward.__code__.co_names
    for decodes, prompts, has_extras in product(DECODES, PROMPTS, (False, True)):
        if decodes or prompts:
            step = _step(decodes, prompts, has_extras and has_checkpoints)
            if _run(original, step, has_extras) != _run(fused, step, has_extras):
                raise UnknownRelease("its forward computes something else than ours")


def _step(decodes: list[int], prompts: list[int], has_checkpoint: bool) -> _Only:
    def ints(values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device="cpu")

    has_drafts = sum(decodes) > len(decodes)
    slots = ints([3, 0, 5])[: len(decodes)]  # Slot 0 is vLLM's padding.
    return _Only(
        num_decodes=len(decodes),
        num_decode_tokens=sum(decodes),
        num_prefills=len(prompts),
        num_prefill_tokens=sum(prompts),
        state_indices_tensor_d=slots[:, None].repeat(1, MOST_DRAFTS if has_drafts else 1),
        query_start_loc_d=ints(accumulate([0, *decodes])) if has_drafts else None,
        num_accepted_tokens=ints([2, 1, 3]) if has_drafts else None,
        state_indices_tensor_p=ints([4, 1])[: len(prompts)],
        query_start_loc_p=ints(accumulate([0, *prompts])),
        has_initial_states_p=ints([1, 0])[: len(prompts)].bool(),
        checkpoint="checkpoint" if has_checkpoint and prompts else None,
    )


def _run(forward: Function, step: _Only, has_bias: bool) -> list[Any]:
    """All that a forward exports and writes."""
    written: list[Any] = []

    def export(checkpoint: Any, **tensors: Tensor) -> None:
        written.append((checkpoint, {name: tensor.tolist() for name, tensor in tensors.items()}))

    hidden_states, pool = _numbers(16, DIM), _numbers(SLOTS, WIDTH - 2 + MOST_DRAFTS, DIM)
    layer = _Only(
        prefix="layer",
        in_proj=lambda x: (torch.cat([x + 1, 2 * x - 3, x * x], dim=1), None),
        out_proj=lambda y: (3 * y + 1, None),
        conv=_Only(weight=_numbers(DIM, 1, WIDTH), bias=_numbers(DIM) if has_bias else None),
        kv_cache=(pool,),
        _checkpoint_exporter=_Only(export=export),
    )
    output = torch.zeros_like(hidden_states)
    forward(layer, hidden_states, output, pool.mT, step)
    return [*written, output.tolist(), pool.tolist()]


def _numbers(*shape: int) -> Tensor:
    """Small whole numbers, on which all arithmetic is exact, and which need no random state."""
    counts = torch.arange(math.prod(shape), dtype=torch.float32, device="cpu")
    return ((7 * counts + 3) % 13 - 6).view(shape)
