"""The calls that vLLM and SGLang make, through their own signatures and beside their kernels."""

import importlib
import inspect
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import causal_conv

from . import engines, updates
from .harness import OURS, Contender, Row, Suite, Workload
from .steps import Step, integers, stepping

ENGINES = tuple(engines.FILES)

# Takes a module with an engine's functions, then x, the pool, the weight and the bias.
EngineCall = Callable[..., Tensor]


def peer_contenders(**calls: EngineCall) -> dict[str, Contender]:
    """An engine is loaded at its first call, so that one that does not load fails alone."""

    def on_engine(engine: str, *inputs: Any) -> Tensor:
        return calls[engine](engines.load(engine), *inputs)

    return {name: stepping(partial(on_engine, name)) for name in calls if engines.folder(name)}


def contenders(**calls: EngineCall) -> dict[str, Contender]:
    """Ours takes the call of the first engine."""
    engine, call = next(iter(calls.items()))
    ours = importlib.import_module(f"causal_conv.engines.{engine}")
    return {OURS: stepping(partial(call, ours)), **peer_contenders(**calls)}


def update(module: Any, *inputs: Any, **options: Any) -> Any:
    """With `enable_pdl`, where the engine has it."""
    if "enable_pdl" in inspect.signature(module.causal_conv1d_update).parameters:
        options["enable_pdl"] = True
    return module.causal_conv1d_update(*inputs, **options)


def plain_calls(step: Step) -> dict[str, EngineCall]:
    """Decode, or prefill if the step is packed. Here the engines' slots are the same as ours."""
    options = step.options()
    slots, activation = options["conv_state_indices"], options.get("activation")

    def decode(module: Any, *inputs: Tensor) -> Any:
        return update(module, *inputs, activation, conv_state_indices=slots)

    if not step.packing:
        return dict.fromkeys(ENGINES, decode)
    shared = {
        "query_start_loc": options["cu_seqlens"],
        "cache_indices": slots,
        "has_initial_state": integers(step.has_initial_state).bool(),
        "activation": activation,
    }

    def prefill(module: Any, x: Tensor, pool: Tensor, *parameters: Tensor, **hint: Any) -> Any:
        return module.causal_conv1d_fn(x[0], *parameters, pool, **shared, **hint)[None]

    return {
        "vllm": partial(prefill, metadata=engines.vllm_metadata(step.lengths, "cuda")),
        "sglang": partial(prefill, seq_lens_cpu=step.lengths),
    }


def plain(step: Step) -> Workload:
    return updates.workload(step, contenders(**plain_calls(step)))


def gated(step: Step) -> Workload:
    convolve = plain_calls(step)["vllm"]

    def short_conv(module: Any, bcx: Tensor, *others: Tensor) -> Tensor:
        in_gate, out_gate, x = bcx.chunk(3, dim=1)
        return out_gate * convolve(module, in_gate * x, *others)

    return updates.workload(step, peer_contenders(vllm=short_conv))


def along_ancestors(
    x: Tensor, past: Tensor, weight: Tensor, bias: Tensor, parents: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The expected y, and the state after each token. Without `parents` the tokens are a chain."""
    line, history = torch.cat([past, x], 2).mT, past.shape[2]
    sequences = torch.arange(len(x), device=x.device)[:, None]
    positions = torch.arange(line.shape[1], device=x.device).repeat(len(x), 1)
    previous = positions - 1
    if parents is not None:
        previous[:, history:] = parents + history
    path = [positions[:, history:]]
    for _ in range(history):
        path.insert(0, previous.gather(1, path[0]))
    windows = torch.stack([line[sequences, position] for position in path], -1)
    return F.silu((windows.float() * weight).sum(-1) + bias).mT, windows[..., 1:]


def drafts(batch: int, seqlen: int, dim_first: bool = False) -> Workload:
    """vLLM's speculative step, whose history starts where the accepted tokens end."""
    step = Step(batch, seqlen, "equal", spare=seqlen - 1, dim_first=dim_first)
    options, accepted = step.options(), integers(step.draw(1, seqlen))
    slots = options["conv_state_indices"]

    def call(module: Any, x: Tensor, *others: Tensor) -> Any:
        return update(
            module,
            x[0].T,
            *others,
            "silu",
            conv_state_indices=slots,
            num_accepted_tokens=accepted,
            query_start_loc=options["cu_seqlens"],
            max_query_len=seqlen,
        ).T[None]

    def expected(x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = x[0].T.unflatten(0, (-1, seqlen)).mT
        columns = accepted[:, None] - 1 + integers(range(step.history))
        past = pool.mT[slots[:, None], columns].mT
        pool[slots] = torch.cat([past[..., 1:], x], 2)
        return along_ancestors(x, past, weight, bias)[0].mT.flatten(0, 1).T[None]

    return Workload(step.make_inputs, contenders(vllm=call), stepping(expected), step.floor())


def in_a_layer(build: Callable[[], Workload]) -> Workload:
    """A packed step as an engine runs it: after a projection, and before a kernel that reads y."""
    alone, hidden = build(), 512
    projection = torch.randn(Step.dim, hidden, dtype=Step.dtype, device="cuda") / hidden**0.5

    def surround(contender: Contender) -> Contender:
        def call(x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            y, pool = contender(F.linear(x.mT[..., :hidden], projection).mT, *others)()
            return -y, pool

        return lambda *inputs: partial(call, *inputs)

    surrounded = {name: surround(contender) for name, contender in alone.contenders.items()}
    return replace(alone, contenders=surrounded, expected=surround(alone.expected))


def random_trees(step: Step) -> list[list[int]]:
    """Each token's parent. The first token is the root, and follows the state."""
    pick = random.Random(0).randrange
    return [[-1, *map(pick, range(1, step.seqlen))] for _ in range(step.batch)]


def sglang_links(trees: list[list[int]]) -> dict[str, Tensor]:
    """The trees as each token's first child and next sibling."""
    children, siblings = ([[-1] * len(parents) for parents in trees] for _ in range(2))
    for parents, child, sibling in zip(trees, children, siblings, strict=True):
        for token in reversed(range(1, len(parents))):
            sibling[token], child[parents[token]] = child[parents[token]], token
    return {
        "retrieve_next_token": integers(children),
        "retrieve_next_sibling": integers(siblings),
        "retrieve_parent_token": torch.zeros_like(integers(trees)),
    }


def inputs_with_windows(step: Step, overlapping: bool = False) -> tuple[Any, ...]:
    """The windows are (batch, seqlen, dim, history), each of them stored as a slot is."""
    x, pool, weight, bias = step.make_inputs()

    def zeros(*rows: int, columns: int) -> Tensor:
        memory: Tensor = pool.new_zeros(*rows, columns, step.dim)
        return memory.mT.contiguous() if step.dim_first else memory.mT

    if overlapping:
        line = zeros(step.batch, columns=step.history - 1 + step.seqlen)
        return x, pool, weight, bias, line.unfold(2, step.history, 1).transpose(1, 2)
    return x, pool, weight, bias, zeros(step.batch, step.seqlen, columns=step.history)


def verify(step: Step, is_tree: bool = False, overlapping: bool = False) -> Workload:
    """SGLang's speculative step, which stores the state after each token."""
    slots, trees = step.options()["conv_state_indices"], random_trees(step)
    options = {
        "conv_state_indices": slots,
        "intermediate_state_indices": integers(range(step.batch)),
        **(sglang_links(trees) if is_tree else {}),
    }

    def call(module: Any, *inputs: Tensor) -> Any:
        *others, windows = inputs
        return module.causal_conv1d_update(
            *others, "silu", intermediate_conv_window=windows, **options
        )

    def expected(x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor, windows: Tensor) -> Tensor:
        past = pool[slots]
        y, states = along_ancestors(x, past, weight, bias, integers(trees) if is_tree else None)
        pool[slots] = torch.cat([past, x], 2)[..., -step.history :]
        for token in range(step.seqlen):  # one at a time, because they may overlap
            windows[:, token] = states[:, token]
        return y

    stored = step.history - 1 + step.seqlen if overlapping else step.history * step.seqlen
    return Workload(
        partial(inputs_with_windows, step, overlapping),
        contenders(sglang=call),
        stepping(expected),
        step.floor(step.columns_moved() + step.batch * stored),
    )


def tree(step: Step) -> Workload:
    """Our own call for trees, which leaves the pool as it is."""
    slots, parents = step.options()["conv_state_indices"], integers(random_trees(step))

    def call(x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor, windows: Tensor) -> Tensor:
        options = {"parents": parents, "conv_state_indices": slots, "states_out": windows}
        return causal_conv.tree_conv1d(x, pool, weight, bias, "silu", **options)

    def expected(x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor, windows: Tensor) -> Tensor:
        y, windows[:] = along_ancestors(x, pool[slots], weight, bias, parents)
        return y

    floor = step.floor(step.batch * step.history * (1 + step.seqlen))
    inputs = partial(inputs_with_windows, step)
    return Workload(inputs, {OURS: stepping(call)}, stepping(expected), floor)


def large_tree(seqlen: int) -> Workload:
    """Without SGLang, whose kernel is built anew for each length."""
    workload = verify(Step(8, seqlen, dim=4096), is_tree=True)
    return replace(workload, contenders={OURS: workload.contenders[OURS]})


LFM = partial(Step, dim=2048, width=3, bias=False, gated=True)
AGAINST_ENGINES = {
    **{f"decode {batch}": partial(plain, Step(batch)) for batch in (1, 64, 256)},
    "decode 64, fp32 taps and state": partial(
        plain, Step(64, weight_dtype=torch.float32, state_dtype=torch.float32)
    ),
    **{
        f"drafts {batch} x {seqlen}": partial(drafts, batch, seqlen)
        for batch in (8, 128)
        for seqlen in (2, 8)
    },
    "drafts 8 x 4": partial(drafts, 8, 4),
    "drafts 8 x 4, DS": partial(drafts, 8, 4, dim_first=True),
    "drafts 128 x 4, DS": partial(drafts, 128, 4, dim_first=True),
    "chain 8 x 4": partial(verify, Step(8, 4)),
    "chain 8 x 4, DS": partial(verify, Step(8, 4, dim_first=True)),
    "chain 128 x 4": partial(verify, Step(128, 4)),
    "chain 128 x 4, DS": partial(verify, Step(128, 4, dim_first=True)),
    "chain 128 x 4, DS, overlapping": partial(
        verify, Step(128, 4, dim_first=True), overlapping=True
    ),
    "tree 8 x 8": partial(verify, Step(8, 8), is_tree=True),
    "tree 128 x 8": partial(verify, Step(128, 8), is_tree=True),
    "tree 128 x 8, DS": partial(verify, Step(128, 8, dim_first=True), is_tree=True),
    **{
        f"prefill {batch} x {seqlen}": partial(plain, Step(batch, seqlen, "equal"))
        for batch, seqlen in ((1, 128), (64, 16), (16, 512))
    },
}
SUITE = Suite(
    [
        *(Row(name, build, ENGINES) for name, build in AGAINST_ENGINES.items()),
        # These have no baseline, since the gain of a fused gate would flatter the mean.
        Row("LFM decode 64", partial(gated, LFM(64))),
        Row("LFM prefill 8 x 1024", partial(gated, LFM(8, 1024, "equal"))),
        *(Row(f"tree_conv1d {batch} x 64", partial(tree, Step(batch, 64))) for batch in (1, 8)),
        *(Row(f"tree 8 x {n}, dim 4096", partial(large_tree, n)) for n in (64, 65, 1000)),
        Row("drafts 8 x 4, in a layer", partial(in_a_layer, partial(drafts, 8, 4))),
    ],
    mean_share=True,
    title="The calls of vLLM and SGLang in bf16\n"
    "Sizes are sequences x tokens. DS is a pool stored (slots, dim, columns)",
)
