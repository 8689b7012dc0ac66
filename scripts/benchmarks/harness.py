"""What a workload is, and how it is checked and timed."""

import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from causal_conv._runtime.extension import _C, Trace, trace_kernels

from .results import OURS as OURS
from .results import WITHOUT, Baseline, Result

# The GPU's rows can be built without one, so that tests can check their values anywhere.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROTATION_BYTES = 256 << 20  # five times an H100's L2
SETTLING_RATE = 50e9  # bytes given back for each second of waiting
KEPT_MEMORY = 0.2  # the share of the GPU's memory that may stay cached from row to row
REPEATS = 11
GRAPH_CALLS = 12
# In microseconds. A long call needs no company in its graph, and a slow one few repeats.
LONG_CALL, SLOW_CALL = 700, 2000

Value = TypeVar("Value")
Call = Callable[[], Tensor | Sequence[Tensor]]
# Takes one set of inputs, does whatever is not to be timed, and returns the call that is.
Contender = Callable[..., Call]


@dataclass(frozen=True)
class Bound:
    """How far an element may be from the expected one: the sum of three parts."""

    ulps: float = 0  # in the result's own dtype
    of_element: float = 0
    of_typical: float = 0  # of the tensor's root mean square, since the terms of a sum cancel


# We sum in fp32 and round once, and so does whatever computes the expected result.
ROUNDED_ONCE = Bound(ulps=2, of_typical=2**-9)
# Peers round to 16 bits on the way.
PEER_BOUND = Bound(of_element=0.03, of_typical=0.1)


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
    bound: Bound = ROUNDED_ONCE  # for our results
    most_sets: int = sys.maxsize  # of inputs to rotate over


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[], Workload]
    baseline: Baseline = None
    without: str | None = None  # a family of kernels: if it serves the row, the next is timed too


@dataclass(frozen=True)
class Suite:
    rows: list[Row]
    device: str = "cuda"
    chart: Callable[[list[Result]], Any] | None = None  # draws a figure in place of the bars
    mean_share: bool = False  # the table ends with the mean of our shares
    title: str = ""  # of the chart


def forward(function: Callable[..., Tensor]) -> Contender:
    return lambda *inputs: partial(function, *inputs)


def backward(function: Callable[..., Tensor], *, with_forward: bool = False) -> Contender:
    """Its inputs are the function's, then the incoming gradient, or a list of them."""

    def prepare(*inputs: Any) -> Call:
        *arguments, dy = (
            value.detach().requires_grad_()
            if torch.is_tensor(value) and value.is_floating_point()
            else value
            for value in inputs
        )
        leaves = [value for value in arguments if torch.is_tensor(value) and value.requires_grad]
        dy = dy.detach() if torch.is_tensor(dy) else dy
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


# Each graph takes over the memory of the one before it, whose pool lasts only while a graph has it.
_last_graph: list[torch.cuda.CUDAGraph] = []


def time_graph(calls: Sequence[Call]) -> float:
    """Microseconds a call, in replays of one graph. Results stay alive, so they rotate too."""
    estimate = time_replays(calls[0], 1)
    calls = list(calls) * (1 if estimate > LONG_CALL else math.ceil(GRAPH_CALLS / len(calls)))
    graph = torch.cuda.CUDAGraph()
    previous = _last_graph.pop() if _last_graph else None
    graph.capture_begin(pool=None if previous is None else previous.pool())
    try:
        results = [call() for call in calls]
    finally:
        graph.capture_end()
    microseconds = time_replays(graph.replay, 3 if estimate > SLOW_CALL else REPEATS)
    del results
    _last_graph.append(graph)
    return microseconds / len(calls)


def workspace_bytes(call: Call) -> int:
    """The most GPU memory that a call holds beyond its results."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    stats = torch.cuda.memory_stats()
    del results
    return int(stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"])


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


def mismatch(
    got: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor], bound: Bound
) -> str | None:
    """Compares element by element, and describes the first result that is outside the bound."""
    got, expected = ([value] if isinstance(value, Tensor) else value for value in (got, expected))
    for index, (result, exact) in enumerate(zip(got, expected, strict=True)):
        if result.shape != exact.shape:
            return f"result {index} has the wrong shape"
        relative = bound.of_element + bound.ulps * torch.finfo(result.dtype).eps
        result, exact = result.detach().float(), exact.detach().float()
        allowed = exact.abs().mul_(relative).add_(bound.of_typical * exact.square().mean().sqrt())
        worst = (result - exact).abs_().div_(allowed).max().item()
        if not worst <= 1:  # a NaN fails too
            return f"result {index} is wrong, by {worst:.3g} times the bound"
    return None


def without_tf32(call: Callable[[], Value]) -> Value:
    switch: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, switch.fp32_precision = switch.fp32_precision, "ieee"
    try:
        return call()
    finally:
        switch.fp32_precision = before


@contextmanager
def switched_off(family: str | None) -> Iterator[None]:
    _C.switch_off_family(family)
    try:
        yield
    finally:
        _C.switch_off_family(None)


def traced(call: Callable[[], Value]) -> tuple[Value, Trace]:
    """A trace belongs to a thread, so autograd must stay on this one."""
    with torch.autograd.set_multithreading_enabled(False), trace_kernels() as kernels:
        value = call()
    return value, kernels


def release_spare_memory() -> None:
    """Empties the allocator's cache, but only once it is large, because that takes a wait.

    For a while after memory is given back, an H100 runs every kernel an eighth slower.
    """
    held = torch.cuda.memory_reserved()
    if held > KEPT_MEMORY * torch.cuda.get_device_properties().total_memory:
        _last_graph.clear()
        torch.cuda.empty_cache()
        time.sleep((held - torch.cuda.memory_reserved()) / SETTLING_RATE)


@cache
def capture_stream() -> torch.cuda.Stream:
    """Backward runs on the stream of its forward, and the default stream cannot be captured.

    All rows share this one, since the allocator reuses memory only within a stream.
    """
    return torch.cuda.Stream()


def measure(row: Row, device: str, wanted: Callable[[str], bool]) -> Result:
    torch.manual_seed(0)
    if device == "cpu":
        return _measure(row, device, wanted)
    with torch.cuda.stream(capture_stream()):
        result = _measure(row, device, wanted)
    torch.cuda.synchronize()
    release_spare_memory()
    return result


def measure_or_fail(row: Row, device: str, wanted: Callable[[str], bool]) -> Result:
    """A row that raises fails the run, but only after the other rows."""
    try:
        return measure(row, device, wanted)
    except Exception as error:
        traceback.print_exc()
        return Result(row.name, floor=0, failures={OURS: repr(error)[:100]})


def _measure(row: Row, device: str, wanted: Callable[[str], bool]) -> Result:
    workload, sets = row.build(), 1
    floor, timer = workload.floor, time_eager if workload.eager or device == "cpu" else time_graph
    if isinstance(floor, Floor) and timer is time_graph:
        sets = max(2, math.ceil(ROTATION_BYTES / (2 * floor.elements * floor.dtype.itemsize)))
        sets = min(sets, workload.most_sets)

    def time_floor() -> float:
        if not isinstance(floor, Floor):
            return timer([floor])
        like: dict[str, Any] = {"dtype": floor.dtype, "device": device}
        sources = [torch.randn(floor.elements, **like) for _ in range(sets)]
        sources[0].neg()
        return max(timer([source.neg for source in sources]) * floor.passes / 2, floor.at_least)

    result = Result(row.name, time_floor(), host_time=timer is time_eager)

    def checked_inputs() -> tuple[Any, ...]:
        torch.manual_seed(1)  # anew for each contender, because a call may write its inputs
        return workload.make_inputs()

    expected = without_tf32(lambda: workload.expected(*checked_inputs())())
    inputs = [workload.make_inputs() for _ in range(sets)]

    def check_and_time(name: str, contender: Contender, bound: Bound) -> None:
        got, kernels = traced(contender(*checked_inputs()))
        is_ours = name in (OURS, WITHOUT)
        if name == WITHOUT and kernels == result.kernels[OURS]:
            return  # The family has no part in this row.
        if is_ours:
            result.kernels[name] = list(kernels)
        if failure := mismatch(got, expected, bound):
            result.failures[name] = failure
            if not is_ours:  # ours fails the run, but its time helps whoever is tuning
                return
        del got
        calls = [contender(*values) for values in inputs]
        result.microseconds[name] = timer(calls)
        if name == OURS and device != "cpu" and isinstance(floor, Floor):
            result.workspace = workspace_bytes(calls[0]) / floor.elements / floor.dtype.itemsize

    check_and_time(OURS, workload.contenders[OURS], workload.bound)
    if row.without:
        with switched_off(row.without):
            check_and_time(WITHOUT, workload.contenders[OURS], workload.bound)
    for name in filter(wanted, workload.contenders):
        try:
            if name != OURS:
                check_and_time(name, workload.contenders[name], PEER_BOUND)
        except Exception as error:  # a peer may refuse a row in any way it likes
            result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:100]
    # A disturbed floor would flatter everyone.
    result.floor = min(result.floor, time_floor())
    result.compare_with(row.baseline)
    return result
