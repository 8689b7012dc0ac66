"""Looks for speed cliffs among the options of the update."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import causal_conv

from .harness import OURS, Contender, Row, Suite, Workload
from .steps import Step, stepping


def workload(step: Step, others: dict[str, Contender] | None = None) -> Workload:
    """Our update, unless `others` has a call of ours too."""
    name, options = "gated_conv1d_update" if step.gated else "causal_conv1d_update", step.options()
    contenders = {OURS: stepping(getattr(causal_conv, name), **options), **(others or {})}
    expected = stepping(getattr(causal_conv.reference, name), **options)
    return Workload(step.make_inputs, contenders, expected, step.floor())


def against_pytorch(step: Step) -> Workload:
    slots = step.options()["conv_state_indices"].long()

    def plain(x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        line = torch.cat([pool[slots], torch.atleast_3d(x)], 2)
        pool[slots] = line[..., -step.history :]
        y = F.conv1d(line, weight[:, None], bias, dilation=step.dilation, groups=step.dim)
        return F.silu(y).view_as(x)

    return workload(step, {"torch": stepping(plain)})


STEPS = {
    "128 x 1, DS, flags": Step(128, dim_first=True, flags=True),
    "128 x 1, DS, fp32 taps": Step(128, dim_first=True, weight_dtype=torch.float32),
    "128 x 1, ring of 16": Step(128, spare=13, ring=True),
    "128 x 1, dilation 2": Step(128, dilation=2),
    "128 x 1, dilation 3": Step(128, dilation=3),
    "128 x 1, 11 columns": Step(128, spare=8),
    "96 x 1 to 5, rollback, 7 columns": Step(96, 5, "ragged", spare=4, rollback=True),
    "48 x 4, write slots": Step(48, 4, write_slots=True),
    "64 x 1 to 64, gated, flags, width 3, dim 2048": Step(
        64, 64, "ragged", dim=2048, width=3, bias=False, gated=True, flags=True
    ),
    "200 x 1, fp32 state": Step(200, state_dtype=torch.float32),
    "200 x 1, fp32 state, DS": Step(200, state_dtype=torch.float32, dim_first=True),
    "512 x 1, width 2": Step(512, width=2),
    "64 x 1 to 16, width 7": Step(64, 16, "ragged", width=7),
    "32 x 1 to 256, fp16, flags": Step(32, 256, "ragged", dtype=torch.float16, flags=True),
    "64 x 3, fp32": Step(64, 3, dtype=torch.float32),
    "4096 x 1 to 4, dim 2048": Step(4096, 4, "ragged", dim=2048),
    "64 x 4, CF, DS": Step(64, 4, channel_first=True, dim_first=True),
    "16 x 64, CF, DS": Step(16, 64, channel_first=True, dim_first=True),
    "2 x 2048, CF, DS": Step(2, 2048, channel_first=True, dim_first=True),
    "256 x 2, dim 1536": Step(256, 2, dim=1536),
}
WAVENET = partial(Step, dim=512, width=3)
ROWS_ALONG_TIME = partial(WAVENET, channel_first=True, dim_first=True)
DILATED = {
    "WaveNet 1 x 4096, dilation 64, CF, DS": ROWS_ALONG_TIME(1, 4096, dilation=64),
    "WaveNet 1 x 4096, dilation 512, CF, DS": ROWS_ALONG_TIME(1, 4096, dilation=512),
    "WaveNet 1 x 4096, dilation 512": WAVENET(1, 4096, dilation=512),
    "WaveNet 8 x 256, dilation 8": WAVENET(8, 256, dilation=8),
    "WaveNet 8 x 160, dilation 128, CF, DS": ROWS_ALONG_TIME(8, 160, dilation=128),
    "WaveNet 4 x 1, dilation 512, DS": WAVENET(4, dilation=512, dim_first=True),
    "WaveNet 256 x 1, dilation 32": WAVENET(256, dilation=32),
}
SUITE = Suite(
    [
        *(Row(name, partial(workload, step)) for name, step in STEPS.items()),
        *(Row(name, partial(against_pytorch, step)) for name, step in DILATED.items()),
    ],
    mean_share=True,
)
