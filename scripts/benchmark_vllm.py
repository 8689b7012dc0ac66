"""The GPU's time for a step of a live vLLM, with the plugin off and on. It needs vLLM and a GPU.

The time is that in which any kernel or copy runs, so waits for the host are left out. Each figure
is the median of the repeats, with their range. The models have four layers, in bf16.
"""

import argparse
import statistics
import sys
from importlib import metadata, util

import torch
from live_vllm import compare, driver, models

_PROMPT_TOKENS, _NEW_TOKENS = 64, 32
_CACHE_BYTES = 3 << 10  # This holds one state of a sequence, for each unit of the hidden size.


def cell(result: driver.Result, rounds: slice, phase: str) -> str:
    phases = [r["phases"][phase] for r in result["rounds"][rounds]]
    if not all(p["steps"] for p in phases):
        return "no such step"  # A request ended before the last one had begun.
    times = [p["busy_us"] / p["steps"] for p in phases]
    return f"{statistics.median(times):.0f} ({min(times):.0f} to {max(times):.0f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=models.DRAFTERS, default=list(models.DRAFTERS))
    add("--drafts", nargs="+", type=int, default=[0, 3], help="draft tokens a step")
    add("--batches", nargs="+", type=int, default=[1, 32, 128])
    add("--hidden", type=int, choices=(256, 512, 1024, 2048, 4096), default=2048)
    add("--repeats", type=int, default=3)
    options = parser.parse_args()
    if util.find_spec("vllm") is None or not torch.cuda.is_available():
        sys.exit("This needs vLLM and a GPU.")
    rounds, timed = driver.mixed_rounds(), {}  # The first rounds are compared, but not timed.
    for batch in options.batches:
        timed[batch] = slice(len(rounds), len(rounds) + options.repeats)
        for _ in range(options.repeats):
            rounds.append(driver.prompts([_PROMPT_TOKENS] * batch, seed=len(rounds) + 1))
    print(f"vLLM {metadata.version('vllm')}, {torch.cuda.get_device_name()}\n")
    print("| Model | Drafts | Batch | Step | Off, us | On, us |\n" + "| --- " * 6 + "|")
    faults = []
    for name in options.models:
        for drafts in options.drafts:
            states = (drafts + 2) * max(32, *options.batches)  # The prefix cache takes one.
            off, on = driver.serve(
                name, options.hidden, drafts, rounds, _NEW_TOKENS, dtype="bfloat16",
                max_num_seqs=max(options.batches), max_num_batched_tokens=2048,
                kv_cache_memory_bytes=_CACHE_BYTES * options.hidden * states,
                async_scheduling=False,  # Otherwise a step's kernels may fall into the next phase.
            )  # fmt: skip
            for batch, span in timed.items():
                for phase in ("prefill", "decode"):
                    times = " | ".join(cell(result, span, phase) for result in (off, on))
                    print(f"| {name} | {drafts} | {batch} | {phase} | {times} |", flush=True)
            faults += [f"{name}, {drafts} drafts: {f}" for f in compare.faults(off, on, "bfloat16")]
    print("", *faults or ["The outputs agree, and our kernels ran only when on."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
