"""One engine's process: serves the rounds of a job, under the profiler. See driver.py."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch


def busy_time(spans: Iterable[tuple[float, float]]) -> float:
    """A kernel that launches early overlaps the one before it, so a sum would count that twice."""
    busy = reached = 0.0
    for start, end in sorted(spans):
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return busy


def _profile(step: Callable[[], None], is_over: Callable[[], bool]) -> dict[str, float]:
    steps = 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        while not is_over():
            step()
            steps += 1
        torch.cuda.synchronize()
    events = profile.events()
    on_gpu = [e for e in events if e.device_type.name == "CUDA"]
    return {
        "steps": steps,
        "busy_us": busy_time((e.time_range.start, e.time_range.end) for e in on_gpu),
        "our_kernels": sum("causal_conv::" in e.name for e in on_gpu),
        "their_kernels": sum(e.name.startswith("_causal_conv1d_") for e in on_gpu),
        "graph_launches": sum("GraphLaunch" in e.name for e in events),
    }


def _serve(engine: Any, prompts: list[list[int]], sampling: Any) -> dict[str, Any]:
    latest: dict[int, Any] = {}

    def step() -> None:
        latest.update((int(output.request_id), output) for output in engine.step())

    inputs = engine.renderer.render_cmpl([{"prompt_token_ids": prompt} for prompt in prompts])
    for number, prompt in enumerate(inputs):
        engine.add_request(str(number), prompt, sampling)
    phases = {
        "prefill": _profile(step, lambda: len(latest) == len(prompts)),
        "decode": _profile(step, lambda: any(output.finished for output in latest.values())),
        "drain": _profile(step, lambda: not engine.has_unfinished_requests()),
    }
    answers = []
    for _, output in sorted(latest.items()):
        answer, choices = output.outputs[0], []
        for token, top in zip(answer.token_ids, answer.logprobs, strict=True):
            runner_up = max(entry.logprob for other, entry in top.items() if other != token)
            choices.append((token, top[token].logprob, runner_up))
        answers.append(choices)
    cached = sum(output.num_cached_tokens for output in latest.values())
    return {"answers": answers, "phases": phases, "cached_tokens": cached}


def main(job_file: str, result_file: str) -> None:
    import vllm

    job = json.loads(Path(job_file).read_text())
    llm = vllm.LLM(**job["arguments"])
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=job["new_tokens"], ignore_eos=True, logprobs=2, detokenize=False
    )
    rounds = [_serve(llm.llm_engine, prompts, sampling) for prompts in job["rounds"]]
    counter = "vllm:spec_decode_num_accepted_tokens"
    accepted = sum(metric.value for metric in llm.get_metrics() if metric.name == counter)
    Path(result_file).write_text(json.dumps({"rounds": rounds, "accepted_drafts": accepted}))


if __name__ == "__main__":
    main(*sys.argv[1:])
