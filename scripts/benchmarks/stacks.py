"""Whole calls of models that are stacks of causal convolutions, by the host's clock.

Compiling takes minutes and timing takes seconds. So each compiled model has a process of its own,
and all of them compile at once. One that is ready is timed while the others are suspended.
"""

import gc
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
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
_SETTLE_SECONDS = 2  # for the kernels and compilers that suspended processes have started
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
    wait_for: Path | None


class Job(NamedTuple):
    variant: str
    cases: list[Case]


Result = tuple[Case, str, Measurement]


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _prepare(case: Case, variant: str, options: Options) -> Measurement:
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
    return {"stack": stack, "sample": result[places].tolist(), "setup_seconds": _clock() - start}


def _is_enough(times: Sequence[float]) -> bool:
    if len(times) < _FEWEST_CALLS:
        return min(times, default=0) > _SLOW_SECONDS
    return len(times) >= _MOST_CALLS or sum(times) >= _ENOUGH_SECONDS


def _time(stack: Stack) -> Measurement:
    on_gpu, times = stack.call().is_cuda, list[float]()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    while not _is_enough(times):
        start = _clock()
        stack.call()
        times.append(_clock() - start)
    peak = torch.cuda.max_memory_allocated() - resident if on_gpu else None
    return {"ms": statistics.median(times) * 1e3, "peak_bytes": peak}


def _profile(stack: Stack) -> Measurement:
    with torch.profiler.profile() as profile:
        stack.call()
        _clock()
    events = profile.key_averages()
    kernels = [e for e in events if e.device_type.name != "CPU"]
    rows = [(e.device_time_total, e.count, e.key) for e in kernels]
    rows = sorted(rows or [(e.self_cpu_time_total, e.count, e.key) for e in events], reverse=True)
    total = sum(row[0] for row in rows), sum(row[1] for row in rows), "in all"
    shown = [total, *rows[:_TOP_KERNELS]]
    lines = [f"{us / 1e3:9.2f} ms {count:5} x {name[:130]}" for us, count, name in shown]
    return {"profile": "\n".join(lines)}


def _attempt(step: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return step(*arguments)
    except Exception as error:  # the other cases are still of use
        return {"failure": repr(error)[:500]}
    finally:
        gc.collect()
        torch.cuda.empty_cache()  # other processes need the memory meanwhile


def _is_profiled(variant: str, options: Options) -> bool:
    return options.profile and variant == PATCHED


def _work(parent: Connection, job: Job, options: Options) -> None:
    """Sends None once it is ready, and a measurement for each case once it is told to.

    Profiles come last, since the profiler's hooks stay and would slow every later call.
    """
    torch.set_grad_enabled(False)
    if options.device != "cpu":
        torch.set_num_threads(1)  # The proofs of `patch` run on cores that the compilers keep busy.
    if job.variant == TORCH_PRODUCT:
        routes.has_fast_product = lambda x: False
    prepared = [_attempt(_prepare, case, job.variant, options) for case in job.cases]
    gc.freeze()  # or each collection would search all the libraries, while the GPU waits
    parent.send(None)
    parent.recv()
    stacks = [measurement.pop("stack", None) for measurement in prepared]
    for stack, measurement in zip(stacks, prepared, strict=True):
        parent.send(measurement | (_attempt(_time, stack) if stack else {}))
    for stack in stacks * _is_profiled(job.variant, options):
        parent.send(_attempt(_profile, stack))


def _receive(child: Connection) -> Measurement | None:
    try:
        return child.recv()  # type: ignore[no-any-return]
    except (EOFError, ConnectionError):
        return {"failure": "its process died"}


def _take_turn(child: Connection, job: Job, options: Options) -> Iterator[Result]:
    if _receive(child) is None:
        child.send(None)
    for case in job.cases:
        yield case, job.variant, _receive(child) or {}
    for case in job.cases * _is_profiled(job.variant, options):
        report = _receive(child) or {}
        yield case, job.variant, {"profile": report.get("profile") or report["failure"]}


def _measurements(jobs: Sequence[Job], options: Options) -> Iterator[Result]:
    threads = max(2, 4 * (os.cpu_count() or 1) // max(len(jobs), 1))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    deadline = time.monotonic() + options.compile_seconds
    context, waiting = multiprocessing.get_context("spawn"), dict[Any, tuple[Any, Job]]()

    def send(number: int, children: Iterable[Connection]) -> None:
        for process, _ in map(waiting.__getitem__, children):
            if process.is_alive():
                os.kill(process.pid, number)

    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, job, options))
            process.start()
            theirs.close()
            waiting[ours] = process, job
        while options.wait_for and not options.wait_for.exists():
            time.sleep(0.1)
        is_quiet = False
        while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            child = next(child for child in waiting if child in ready)
            process, job = waiting[child]
            if not is_quiet:
                send(signal.SIGSTOP, waiting)
                time.sleep(_SETTLE_SECONDS * (len(ready) < len(waiting)))
            send(signal.SIGCONT, [child])
            yield from _take_turn(child, job, options)
            process.kill()
            process.join()
            del waiting[child]
            if not (is_quiet := bool(wait(waiting, 0))):
                send(signal.SIGCONT, waiting)
        for _, job in waiting.values():
            yield from ((case, job.variant, {"failure": "not ready in time"}) for case in job.cases)
    finally:
        send(signal.SIGKILL, waiting)


def plan(chosen: Mapping[str, Sequence[Case]]) -> list[Job]:
    """The processes, for the cases that were chosen for each variant."""
    jobs = []
    for variant in VARIANTS:
        cases = [case for case in chosen.get(variant, ()) if variant in case.variants]
        groups = [cases] if variant in UNCOMPILED else [[case] for case in cases]
        jobs += [Job(variant, group) for group in groups if group]
    return jobs


def run(jobs: Sequence[Job], options: Options) -> Iterator[Result]:
    """Yields measurements as they come, with their relative distance from eager's if that has."""
    expected: dict[str, Tensor] = {}
    for case, variant, measurement in _measurements(jobs, options):
        if "sample" in measurement:
            sample = torch.tensor(measurement.pop("sample"))
            if variant == EAGER:
                expected[case.name] = sample
            elif (eager := expected.get(case.name)) is not None:
                measurement["distance"] = ((sample - eager).norm() / eager.norm()).item()
        yield case, variant, measurement
