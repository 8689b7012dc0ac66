"""Whole calls of models that are stacks of causal convolutions, by the host's clock.

Compiling takes minutes and timing takes seconds. So each compiled model has a process of its own,
all of them compile at once, and then the processes take turns on an otherwise idle GPU.
"""

import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import causal_conv
from causal_conv._dense import routes

EAGER, COMPILED, PATCHED = "eager", "compiled", "patched"
TORCH_PRODUCT, PATCHED_COMPILED = "patched-torch", "patched-compiled"
VARIANTS = (EAGER, COMPILED, PATCHED, TORCH_PRODUCT, PATCHED_COMPILED)
UNCOMPILED = (EAGER, PATCHED, TORCH_PRODUCT)

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SAMPLE = 4096  # elements of a result that are compared with eager's
_FEWEST_CALLS, _MOST_CALLS = 3, 200
_ENOUGH_SECONDS = 0.3  # for all the calls of a case
_SLOW_SECONDS = 1  # a longer call is not repeated
_TOP_KERNELS = 14

Measurement = dict[str, Any]


class Stack(NamedTuple):
    model: nn.Module  # what `patch` is given
    compiled: Sequence[nn.Module]  # the parts that `torch.compile` is given
    call: Callable[[], Tensor]  # runs without gradients, unless it enables them


@dataclass(frozen=True)
class Case:
    name: str  # for the command line
    title: str  # for the table
    # Takes the dtype and whether to be tiny. The default device and the seed are set.
    build: Callable[[torch.dtype, bool], Stack]
    dtype: torch.dtype = torch.bfloat16
    variants: Sequence[str] = VARIANTS


class Options(NamedTuple):
    device: str
    tiny: bool
    profile: bool
    compile_seconds: float


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _prepare(case: Case, variant: str, options: Options) -> tuple[Stack, Measurement]:
    """Builds a variant and calls it once."""
    torch.manual_seed(0)
    with torch.device(options.device):
        stack = case.build(torch.float32 if options.device == "cpu" else case.dtype, options.tiny)
    start = _clock()
    if variant.startswith(PATCHED) and not causal_conv.patch(stack.model, strict=True):
        raise RuntimeError("patch changed nothing")
    if variant not in UNCOMPILED:
        for part in stack.compiled:
            for weight in part.parameters():
                if layout := _CHANNELS_LAST.get(weight.dim()):
                    weight.data = weight.data.contiguous(memory_format=layout)
            part.compile(dynamic=False)
    result = stack.call().flatten()
    places = torch.randint(len(result), (_SAMPLE,), generator=torch.Generator().manual_seed(0))
    return stack, {"sample": result[places].tolist(), "setup_seconds": _clock() - start}


def _is_enough(times: Sequence[float]) -> bool:
    if len(times) < _FEWEST_CALLS:
        return min(times, default=0) > _SLOW_SECONDS
    return len(times) >= _MOST_CALLS or sum(times) >= _ENOUGH_SECONDS


def _time(stack: Stack, options: Options) -> Measurement:
    on_gpu, times = options.device != "cpu", list[float]()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    while not _is_enough(times):
        start = _clock()
        stack.call()
        times.append(_clock() - start)
    peak = torch.cuda.max_memory_allocated() - resident if on_gpu else None
    return {"ms": statistics.median(times) * 1e3, "peak_bytes": peak, "resident_bytes": resident}


def _profile(stack: Stack) -> str:
    with torch.profiler.profile() as profile:
        stack.call()
        _clock()
    events = profile.key_averages()
    kernels = [e for e in events if e.device_type.name != "CPU"]
    rows = [(e.device_time_total, e.count, e.key) for e in kernels]
    rows = sorted(rows or [(e.self_cpu_time_total, e.count, e.key) for e in events], reverse=True)
    total = sum(row[0] for row in rows), sum(row[1] for row in rows), "in all"
    shown = [total, *rows[:_TOP_KERNELS]]
    return "\n".join(f"{us / 1e3:9.2f} ms {count:5} x {name[:130]}" for us, count, name in shown)


def _measure(case: Case, variant: str, options: Options, wait: Callable[[], None]) -> Measurement:
    stack, measurement = _prepare(case, variant, options)
    if variant not in UNCOMPILED:
        torch.cuda.empty_cache()  # others need the memory meanwhile
        wait()
        stack.call()
    return measurement | _time(stack, options)


def _profiled(cases: list[Case], variant: str, options: Options) -> list[Case]:
    return cases if options.profile and variant == PATCHED else []


def _work(parent: Connection, cases: list[Case], variant: str, options: Options) -> None:
    """Sends None once it is ready, and a measurement for each case once it is told to.

    Profiles come last, since the profiler's hooks stay and would slow every later call.
    """

    def wait() -> None:
        parent.send(None)
        parent.recv()

    torch.set_grad_enabled(False)
    if variant == TORCH_PRODUCT:
        routes.has_fast_product = lambda x: False
    if variant in UNCOMPILED:
        cases[0].build(torch.float32, True)  # imports the library while the others start
        torch.zeros(1, device=options.device)
        wait()
    for case in cases:
        try:
            parent.send(_measure(case, variant, options, wait))
        except Exception as error:  # the other cases are still of use
            parent.send({"failure": repr(error)[:500]})
        gc.collect()
    for case in _profiled(cases, variant, options):
        try:
            parent.send({"profile": _profile(_prepare(case, variant, options)[0])})
        except Exception as error:
            parent.send({"profile": repr(error)[:500]})
        gc.collect()


def _receive(child: Connection, seconds: float | None = None) -> Measurement | None:
    try:
        return child.recv() if child.poll(seconds) else {"failure": "not ready in time"}
    except (EOFError, ConnectionError):
        return {"failure": "its process died"}


def _measurements(
    cases: Sequence[Case], variants: Sequence[str], options: Options
) -> Iterator[tuple[Case, str, Measurement]]:
    jobs = []
    for variant in (v for v in VARIANTS if v in variants):
        chosen = [case for case in cases if variant in case.variants]
        groups = [chosen] if variant in UNCOMPILED else [[case] for case in chosen]
        jobs += [(group, variant) for group in groups if group]
    threads = max(2, 2 * (os.cpu_count() or 1) // max(len(jobs), 1))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    context, workers = multiprocessing.get_context("spawn"), []
    try:
        for group, variant in jobs:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, group, variant, options))
            process.start()
            theirs.close()
            workers.append((process, ours))
        deadline, failures = time.monotonic() + options.compile_seconds, []
        for process, child in workers:
            failures.append(_receive(child, max(deadline - time.monotonic(), 0)))
            if failures[-1]:
                process.kill()
        for (group, variant), (_, child), failure in zip(jobs, workers, failures, strict=True):
            if not failure:
                child.send(None)
            for case in group:
                yield case, variant, dict(failure or _receive(child) or {})
            for case in _profiled(group, variant, options):
                report = failure or _receive(child) or {}
                yield case, variant, {"profile": report.get("profile") or report["failure"]}
    finally:
        for process, _ in workers:
            process.kill()


def run(
    cases: Sequence[Case], variants: Sequence[str], options: Options
) -> Iterator[tuple[Case, str, Measurement]]:
    """Yields measurements as they come, with their relative distance from eager's if that ran."""
    expected: dict[str, Tensor] = {}
    for case, variant, measurement in _measurements(cases, variants, options):
        if "sample" in measurement:
            sample = torch.tensor(measurement.pop("sample"))
            if variant == EAGER:
                expected[case.name] = sample
            elif (eager := expected.get(case.name)) is not None:
                measurement["distance"] = ((sample - eager).norm() / eager.norm()).item()
        yield case, variant, measurement
