"""What a workload is, and how it is checked and timed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

OURS = "causal_conv"
ROTATION_BYTES = 256 << 20  # five times an H100's L2
SETTLING_RATE = 50e9  # bytes given back for each second of waiting
REPEATS = 11
GRAPH_CALLS = 12
# In microseconds. A long call needs no company in its graph, and a slow one few repeats.
LONG_CALL, SLOW_CALL = 700, 2000

Call = Callable[[], Tensor | Sequence[Tensor]]
# Takes one set of inputs, does whatever is not to be timed, and returns the call that is.
Contender = Callable[..., Call]


@dataclass(frozen=True)
class Floor:
    """The least traffic: `passes` over a tensor, at the rate at which torch.neg makes two."""

    elements: int
    dtype: torch.dtype
    passes: float
    at_least: float = 0  # microseconds of arithmetic, for a row that it bounds


@dataclass(frozen=True)
class Workload:
    make_inputs: Callable[[], tuple[Any, ...]]
    contenders: dict[str, Contender]
    expected: Contender
    floor: Floor | Call  # a call is timed as it is
    eager: bool = False  # time plain calls by the host's clock, as the CPU always is


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[], Workload]
    target: float | None = None  # a share of the floor
    baseline: str | None = None  # the contender that our speed-up is reported against


@dataclass
class Result:
    name: str
    target: float | None
    floor: float
    microseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    speedup: float | None = None
    workspace: float = 0  # ours, as a share of the tensor that the floor is counted in

    def share(self, contender: str = OURS) -> float:
        return self.floor / self.microseconds[contender]


@dataclass(frozen=True)
class Suite:
    rows: list[Row]
    device: str = "cuda"
    chart: Callable[[list[Result]], Any] | None = None  # draws a figure in place of the bars


def forward(function: Callable[..., Tensor]) -> Contender:
    return lambda *inputs: partial(function, *inputs)


def backward(function: Callable[..., Tensor], *, with_forward: bool = False) -> Contender:
    """Its inputs are the function's, then the incoming gradient."""

    def prepare(*inputs: Any) -> Call:
        *arguments, dy = (
            value.detach().requires_grad_()
            if torch.is_tensor(value) and value.is_floating_point()
            else value
            for value in inputs
        )
        leaves = [value for value in arguments if torch.is_tensor(value) and value.requires_grad]
        dy = dy.detach()
        if with_forward:
            return lambda: torch.autograd.grad(function(*arguments), leaves, dy)
        return partial(torch.autograd.grad, function(*arguments), leaves, dy, retain_graph=True)

    return prepare


def time_replays(replay: Callable[[], object], count: int) -> float:
    """The median, in microseconds. An untimed run comes first, and keeps the GPU busy."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) * 1e3)


def time_graph(calls: Sequence[Call]) -> float:
    """Microseconds a call, in replays of one graph. Results stay alive, so they rotate too."""
    estimate = time_replays(calls[0], 1)
    calls = list(calls) * (1 if estimate > LONG_CALL else math.ceil(GRAPH_CALLS / len(calls)))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        results = [call() for call in calls]
    finally:
        graph.capture_end()
    microseconds = time_replays(graph.replay, 3 if estimate > SLOW_CALL else REPEATS)
    del results
    return microseconds / len(calls)


def workspace_bytes(call: Call) -> int:
    """The most GPU memory that a call holds beyond its results."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return workspace


def time_eager(calls: Sequence[Call], seconds: float = 0.02) -> float:
    """Microseconds of the host's clock a call."""

    def run(count: int) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        call = calls[0]
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    count = min(math.ceil(seconds / run(2)), 500)  # few enough never to fill a GPU's queue
    return statistics.median(run(count) for _ in range(REPEATS)) * 1e6


def mismatch(got: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor]) -> str | None:
    """Element by element. Peers round to 16 bits on the way, so the bound is loose."""
    got, expected = ([value] if isinstance(value, Tensor) else value for value in (got, expected))
    for index, (ours, exact) in enumerate(zip(got, expected, strict=True)):
        ours, exact = ours.detach().float(), exact.detach().float()
        typical = exact.square().mean().sqrt().item()
        if ours.shape != exact.shape or not torch.allclose(
            ours, exact, rtol=0.03, atol=0.1 * typical
        ):
            return f"result {index} is wrong"
    return None


def release_memory() -> None:
    """For a while after memory is given back, an H100 runs every kernel an eighth slower."""
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((held - torch.cuda.memory_reserved()) / SETTLING_RATE)


def measure(row: Row, device: str, wanted: Callable[[str], bool]) -> Result:
    torch.manual_seed(0)
    if device == "cpu":
        return _measure(row, device, wanted)
    release_memory()
    # Backward runs on the stream of its forward, and the default stream cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream()):
        result = _measure(row, device, wanted)
    torch.cuda.synchronize()
    return result


def _measure(row: Row, device: str, wanted: Callable[[str], bool]) -> Result:
    workload, sets = row.build(), 1
    floor, timer = workload.floor, time_eager if workload.eager or device == "cpu" else time_graph
    if isinstance(floor, Floor) and timer is time_graph:
        sets = max(2, math.ceil(ROTATION_BYTES / (2 * floor.elements * floor.dtype.itemsize)))

    def time_floor() -> float:
        if not isinstance(floor, Floor):
            return timer([floor])
        like: dict[str, Any] = {"dtype": floor.dtype, "device": device}
        sources = [torch.randn(floor.elements, **like) for _ in range(sets)]
        sources[0].neg()
        return max(timer([source.neg for source in sources]) * floor.passes / 2, floor.at_least)

    result = Result(row.name, row.target, time_floor())

    def checked_inputs() -> tuple[Any, ...]:
        torch.manual_seed(1)  # anew for each contender, because a call may write its inputs
        return workload.make_inputs()

    expected = workload.expected(*checked_inputs())()
    inputs = [workload.make_inputs() for _ in range(sets)]
    for name, contender in workload.contenders.items():
        if not wanted(name):
            continue
        try:
            if failure := mismatch(contender(*checked_inputs())(), expected):
                result.failures[name] = failure
                continue
            calls = [contender(*values) for values in inputs]
            result.microseconds[name] = timer(calls)
            if name == OURS and device != "cpu" and isinstance(floor, Floor):
                result.workspace = workspace_bytes(calls[0]) / floor.elements / floor.dtype.itemsize
        except Exception as error:  # a peer may refuse a row in any way it likes
            if name == OURS:
                raise
            result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:100]
    # A disturbed floor would flatter everyone.
    result.floor = min(result.floor, time_floor())
    if row.baseline in result.microseconds and OURS in result.microseconds:
        result.speedup = result.microseconds[row.baseline] / result.microseconds[OURS]
    return result
