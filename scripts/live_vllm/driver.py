"""Gives two engines the same job, with the plugin off and on, each in a process of its own."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from . import models

Prompts = list[list[int]]
Result = dict[str, Any]  # It is what engine.py writes.

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The profiler sees only its own process.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # Autotuning would make two runs differ.
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # One run must not load what the other compiled.
    # These two take long to compile, and the models need neither.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    # Nothing may leave the machine, or listen beyond it.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_ARGUMENTS = {
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "disable_log_stats": False,  # They count the accepted drafts.
    "gpu_memory_utilization": 0.03,  # It must be free, though the cache has its own size.
    # Triton's kernels run on any GPU, and its attention takes fp32.
    "attention_backend": "TRITON_ATTN",
    "additional_config": {"gdn_prefill_backend": "triton"},
    "kernel_config": dict.fromkeys(
        ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune"), False
    ),
}


def prompts(lengths: list[int], seed: int) -> Prompts:
    draw = random.Random(seed).choices
    return [draw(range(models.VOCABULARY), k=length) for length in lengths]


def mixed_rounds() -> list[Prompts]:
    """Prompts around a filter's width, and a prefix that the second round finds cached."""
    (prefix,) = prompts([900], seed=0)
    first = prompts([7, 1, 2, 3, 4, 5, 33, 161, 400, 64], seed=1)
    # No prompt here is a single token, which vLLM 0.35 itself got wrong in Nemotron-H with drafts.
    second = prompts([1, 90, 2, 3, 17, 200, 5, 129, 48, 4], seed=2)
    return [[prefix + first[0], *first[1:]], [*(prefix + p for p in second[:2]), *second[2:]]]


def serve(
    name: str, hidden: int, drafts: int, rounds: list[Prompts], new_tokens: int, **arguments: Any
) -> tuple[Result, Result]:
    """The results with the plugin off and on. `arguments` are for vLLM's `LLM`."""
    if drafts:
        speculation = {"method": models.DRAFTERS[name], "num_speculative_tokens": drafts}
        if models.DRAFTERS[name] == "mtp":
            speculation["attention_backend"] = "TRITON_ATTN"
        else:
            speculation |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
        arguments["speculative_config"] = speculation
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(path)}
    with tempfile.TemporaryDirectory() as folder:
        model, job, result = (Path(folder, part) for part in ("model", "job", "result"))
        models.save(name, hidden, model)
        arguments = {**_ARGUMENTS, **arguments, "model": str(model)}
        work = {"arguments": arguments, "rounds": rounds, "new_tokens": new_tokens}
        job.write_text(json.dumps(work))

        def run(switch: str) -> Result:
            subprocess.run(
                [sys.executable, "-m", f"{__package__}.engine", job, result],
                env=environment | {"CAUSAL_CONV_ENGINES": switch}, stdout=2, check=True,
            )  # fmt: skip
            return dict(json.loads(result.read_text()))

        return run("0"), run("1")
