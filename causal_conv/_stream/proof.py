"""Proves that a module can be streamed, on a copy with random weights, and finds its states."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from .._dense.arguments import DenseArguments, Geometry
from .._patch.audio.stack import span_of, walk_of
from .._patch.children import CONVS, convs_in
from .._patch.copies import shallow_copy
from .._patch.proof import exact_and_seeded, in_isolation, is_close
from .._patch.retype import runs_own_methods
from .step import Step

_WRONG_FORM = "must return one tensor of shape (batch, channels, time)"


class Plan(NamedTuple):
    channels: int  # of the input
    hop: int  # the tokens of the shortest chunk
    state_size: int  # the elements of a slot
    lead_in: int
    needs_position: bool


class NotStreamable(RuntimeError):
    """Its arguments are a layer and its fault."""

    def __str__(self) -> str:
        return "causal_conv: this module cannot be streamed: {} {}".format(*self.args)


class _Survey(Step):
    """A first step, which makes the pools that it asks for, and checks each layer's padding."""

    def __init__(self, names: dict[nn.Module, str], tokens: int) -> None:
        super().__init__(torch.empty(1, 0, dtype=torch.float32), None, None, 1)
        self.names, self.tokens = names, tokens
        self.hop, self.replicates = 1, False

    def columns(self, start: int, count: int) -> Tensor:
        return self.states.new_zeros(1, count)

    def call(self, module: nn.Module) -> None:
        if isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)) and span_of(module) > 1:
            fault = "looks ahead, or pads in a way of its own: see causal_conv.nn.DenseConv1d"
            raise NotStreamable(self.names[module], fault)
        super().call(module)

    def convolve(self, conv: Any, g: Geometry, padder: Any = None) -> None:
        (before, after), least = g.padding, span_of(conv) - g.stride[0]
        if g.transposed:
            is_causal = after == least and g.dilation[0] == 1
        else:
            is_causal = after == 0 and least <= before < span_of(conv)
        if not is_causal or (before > 0 and g.time_border not in ("zeros", "replicate")):
            fault = "looks ahead, or is not padded as a causal convolution is"
            raise NotStreamable(self.names[conv if padder is None else padder], fault)
        self.replicates |= g.time_border == "replicate"
        super().convolve(conv, g, padder)

    def launch(self, a: DenseArguments, padder: Any) -> Tensor:
        return self.noted(super().launch(a, padder))

    def noted(self, y: Tensor) -> Tensor:
        """A hop must give each layer a whole number of outputs."""
        self.hop = math.lcm(self.hop, self.tokens // math.gcd(self.tokens, y.shape[2]))
        return y


def prove(module: nn.Module) -> Plan:
    return in_isolation(_prove, module)  # type: ignore[no-any-return]


def _prove(module: nn.Module) -> Plan:
    for name, layer in module.named_modules():
        if fault := _evident_fault(layer):
            raise NotStreamable(_shown(name, layer), fault)
    with exact_and_seeded(), torch.no_grad():
        try:
            return _compare(_random_copy(module))
        except NotStreamable:
            raise
        except Exception as error:  # the module's code may raise anything
            fault = f"fails on a copy on the CPU: {error!r}"
            raise NotStreamable(_shown("", module), fault) from error


def _compare(copy: nn.Module) -> Plan:
    names = {layer: _shown(name, layer) for name, layer in copy.named_modules()}
    lengths = _chunk_lengths(copy)
    x, expected = _first_call(copy, sum(lengths))
    if not isinstance(expected, Tensor) or expected.dim() != 3:
        raise NotStreamable(names[copy], _WRONG_FORM)
    survey = _Survey(names, sum(lengths))
    lead_in = survey.lead_in_of(survey.noted(survey.run(copy, x.clone())))
    needs_position = survey.replicates or lead_in > 0
    plan = Plan(x.shape[1], survey.hop, survey.used, lead_in, needs_position)

    (whole,) = _steps(copy, plan, names, [x])
    # A second sequence shows whether the rows of a batch are kept apart.
    pair = torch.cat([x, torch.randn_like(x)])
    chunks = list(_steps(copy, plan, names, pair.split(lengths, 2)))
    for (name, result), *parts in zip(whole, *chunks, strict=True):
        if _differs_in_chunks(result, [part for _, part in parts]):
            mode = ". It is in training mode" if copy.training else ""
            raise NotStreamable(name, f"gives other values in chunks than in one call{mode}")
    outputs, joined = [results[-1][1] for results in chunks], whole[-1][1]
    if sum(y.shape[2] for y in outputs) != joined.shape[2]:
        raise NotStreamable(names[copy], _WRONG_FORM)
    if not is_close(joined[:, :, lead_in:], expected):
        raise NotStreamable(names[copy], "does not compute what we take its layers to")
    return plan


def _chunk_lengths(copy: nn.Module) -> list[int]:
    """Unknown code may look far back, so then the last chunk is as long as we can afford."""
    weights = sum(weight.numel() for weight in copy.parameters())
    strides = math.prod(conv.stride[0] for conv in convs_in(copy) if not conv.transposed)
    extra = 0 if all(map(walk_of, copy.modules())) else min(128, 2**26 // max(weights, 1))
    return [n * strides for n in (1, 2, 1, 2 + extra)]


def _first_call(copy: nn.Module, tokens: int) -> tuple[Tensor, Tensor]:
    """Any layer may come first, so this tries the input channels of each."""

    def call(module: nn.Module, x: Tensor) -> Any:
        if not isinstance(module, nn.ModuleList):
            return module(x)
        for child in module:
            x = call(child, x)
        return x

    kinds, errors = ("in_channels", "in_features", "dim"), []
    counts = (vars(layer).get(kind) for layer in copy.modules() for kind in kinds)
    for channels in dict.fromkeys(n for n in counts if isinstance(n, int) and n > 0):
        x = torch.randn(1, channels, tokens, dtype=torch.float32)
        try:
            return x, call(copy, x.clone())
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else TypeError("it has no convolution")


def _steps(
    copy: nn.Module, plan: Plan, names: dict[nn.Module, str], chunks: Any
) -> Iterator[list[tuple[str, Any]]]:
    """For each chunk, the results of all the modules that were called, and then of the stack."""
    results: list[tuple[str, Any]] = []

    def note(name: str, y: Any) -> None:
        if isinstance(y, Tensor):
            results.append((name, y.clone()))

    hooks = [m.register_forward_hook(lambda _, __, y, n=n: note(n, y)) for m, n in names.items()]
    rows, position = len(chunks[0]), 0
    states = chunks[0].new_zeros(rows, plan.state_size)
    for x in chunks:
        hops = x.shape[2] // plan.hop
        step = Step(states, None, torch.full((rows,), position), hops)
        note(names[copy], step.silenced(step.run(copy, x.clone())))
        position += hops
        yield results[:]
        results.clear()
    for hook in hooks:
        hook.remove()


def _differs_in_chunks(whole: Tensor, parts: list[Tensor]) -> bool:
    """Someone else's code may have put time on any axis."""
    for axis in range(1, whole.dim()):
        with suppress(RuntimeError):
            if is_close(torch.cat(parts, axis)[: len(whole)], whole):
                return False
    return not all(is_close(part, whole) for part in parts)  # such as a computed weight


def _evident_fault(layer: Any) -> str | None:
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)) or type(layer).__name__.endswith(
        "Attention"
    ):
        return "remembers by other means than a convolution: stream the parts around it"
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    if any(type(hook) is not WeightNorm for hook in hooks) or hasattr(layer, "_hf_hook"):
        return "has a hook, which a stream would not run"
    if "forward" in vars(layer) and not runs_own_methods(layer, ("forward",)):
        return "has had its forward replaced"
    if isinstance(layer._modules.get("base_layer"), CONVS):
        return "is an adapter around a convolution: merge it first"
    return None


def _random_copy(module: nn.Module) -> Any:
    """In fp32 on the CPU. Real weights could hide a fault: many a branch starts out as zero."""

    def random(name: str, like: Tensor) -> nn.Parameter:
        values, fan_in = torch.empty(like.shape, dtype=torch.float32), like.shape[1:].numel()
        if fan_in > 1:
            return nn.Parameter(values.normal_(0, 0.7 * fan_in**-0.5))
        return nn.Parameter(values.uniform_(*((-0.2, 0.2) if name == "bias" else (0.5, 1))))

    def on_cpu(value: Tensor) -> Tensor:
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        # `from_pretrained` leaves some of Mimi's unused attributes on the meta device.
        return value if value.is_meta else value.detach().to("cpu", dtype, copy=True)

    children = {name: c if c is None else _random_copy(c) for name, c in module._modules.items()}
    copy = shallow_copy(module, children)
    members = vars(copy)
    members.pop("forward", None)
    for name, value in members.items():
        if isinstance(value, Tensor):
            members[name] = on_cpu(value)
        elif type(value) is list or isinstance(value, dict):
            members[name] = value.copy()
    for name, value in module._parameters.items():
        copy._parameters[name] = None if value is None else random(name, value)
    for name, value in module._buffers.items():
        copy._buffers[name] = None if value is None else on_cpu(value)
    return copy


def _shown(name: str, layer: nn.Module) -> str:
    return f"{name!r} ({type(layer).__name__})" if name else type(layer).__name__
