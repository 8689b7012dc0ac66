"""What each tuned family of GPU kernels gains over the next in line, on a row that it serves."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import cliffs, decode, delta, general, light, neighbours, serving, short
from .harness import Row, Suite
from .results import OURS, WITHOUT, Result
from .steps import Step

GPU_SOURCES = Path(__file__).parents[2] / "csrc" / "gpu"
TORCH_PEERS = ("PyTorch", "F.conv1d")


@dataclass(frozen=True)
class Family:
    name: str  # its `kName`
    files: str  # patterns under csrc/gpu, for the files that are mostly its own
    callers: str
    rows: list[Row]

    def lines(self) -> int:
        paths = [path for pattern in self.files.split() for path in GPU_SOURCES.glob(pattern)]
        return sum(len(path.read_text().splitlines()) for path in paths)


def _rows(suite: Suite, *names: str) -> list[Row]:
    by_name = {row.name: row for row in suite.rows}
    return [by_name[name] for name in names]


def _both_ways(suite: Suite, name: str) -> list[Row]:
    return _rows(suite, f"{name} forward", f"{name} backward")


def _layer(name: str, layer: general.Layer) -> list[Row]:
    build = partial(general.workload, layer)
    return [
        Row(f"{name} {layout} {way}", partial(build, layout == "CL", way == "backward"))
        for layout in ("CF", "CL")
        for way in ("forward", "backward")
    ]


_MOBILENET = general.Layer((128, 384, 14, 14), (384, 1, 3, 3), 1, 1, 384, has_bias=False)
_WIDE_CHUNKS = Step(64, 512, dim=512, width=31)

FAMILIES = [
    Family(
        "decode",
        "short/serving/decode.*",
        "every decode step",
        _rows(decode.SUITE, "batch 1", "batch 64"),
    ),
    Family(
        "update",
        "short/serving/update* short/serving/[cil]*",
        "vLLM and SGLang: drafts and prefill",
        _rows(serving.SUITE, "drafts 128 x 2", "prefill 64 x 16"),
    ),
    Family(
        "tree", "short/serving/tree.cu", "SGLang's drafts", _rows(serving.SUITE, "tree 128 x 8")
    ),
    Family(
        "usual",
        "short/serving/plans.cuh",
        "the same engines, at their usual width and dtype",
        _rows(serving.SUITE, "drafts 8 x 4", "drafts 128 x 2", "prefill 64 x 16", "tree 128 x 8"),
    ),
    Family(
        "channel_last",
        "short/channels/*",
        "Mamba-2, delta nets, LFM2",
        _both_ways(short.SUITE, "prefill512"),
    ),
    Family(
        "channel_first",
        "short/rows/r*.cuh short/rows/forward.cu short/rows/backward.cu",
        "Mamba-1",
        _both_ways(short.SUITE, "mamba1"),
    ),
    Family(
        "channel_first_flat",
        "short/rows/flat_*",
        "Vision Mamba",
        _rows(short.SUITE, "vision197 forward") + _rows(neighbours.SWEEP, "CF length 63 forward"),
    ),
    Family(
        "channel_first_phases",
        "short/rows/phases_*",
        "Conv-TasNet",
        _rows(cliffs.SUITE, "dilation 64, CF backward", "dilation 256, CF backward"),
    ),
    Family(
        "channel_first_any",
        "short/rows/any_*",
        "Conv-TasNet; any padded `nn.Conv1d`",
        _rows(cliffs.SUITE, "dilation 64, CF forward"),
    ),
    Family(
        "split",
        "short/split/*ward.cu short/split/heads.cuh",
        "Qwen3.5, Kimi Linear: training",
        _both_ways(delta.SUITE, "qwen3.5"),
    ),
    Family("split_decode", "", "the same: decode", _rows(delta.SUITE, "decode 64, split")),
    Family(
        "split_update",
        "short/split/update.cu",
        "the same: prefill",
        _rows(delta.SUITE, "prefill 16 x 1 to 1024, split"),
    ),
    Family(
        "wide",
        "wide/*.cuh wide/*ward.cu wide/documents.cu wide/timeline.cu",
        "Conformers, such as Parakeet",
        _both_ways(cliffs.SUITE, "dim 324, width 31"),
    ),
    Family(
        "wide_step",
        "wide/steps.cu",
        "streaming Conformers",
        _rows(cliffs.SUITE, "step, width 31", "chunks of 16, width 31"),
    ),
    Family(
        "wide_states",
        "",
        "the same: long chunks",
        [Row("chunks of 512, width 31", partial(cliffs.update, _WIDE_CHUNKS))],
    ),
    Family(
        "banded_dynamic",
        "dynamic/banded.* dynamic/[cprt]*",
        "fairseq's DynamicConv, Inkling 2",
        _both_ways(light.DYNAMIC, "48x256 width 7"),
    ),
    Family(
        "banded_light",
        "",
        "fairseq's LightweightConv",
        _both_ways(light.LIGHT, "48x256 width 31"),
    ),
    Family(
        "strided_dynamic",
        "dynamic/strided.cu",
        "dynamic filters in fp32, or on narrow heads",
        _rows(light.DYNAMIC, "a head a channel forward"),
    ),
    Family(
        "strips",
        "strips/*",
        "MobileNetV2, EfficientNet, ConvNeXt",
        _layer("convnext 7x7", general.LAYERS["convnext 7x7"])
        + _layer("mobilenet 3x3", _MOBILENET),
    ),
    Family(
        "direct",
        "direct/*",
        "the first layers of Parakeet and wav2vec2; X3D",
        _rows(general.UNUSUAL_KINDS, "depthwise 3x3x3 CF forward"),
    ),
    Family(
        "gemm",
        "gemm/*",
        "every dense layer",
        _rows(general.UNUSUAL_KINDS, "unet 3x3 CL forward"),
    ),
]
SUITE = Suite(
    [
        replace(row, name=f"{family.name}: {row.name}", baseline=WITHOUT, without=family.name)
        for family in FAMILIES
        for row in family.rows
    ]
)


def table(results: list[Result]) -> str:
    def figures(result: Result | None) -> list[str]:
        if result is None or WITHOUT not in result.microseconds:
            return ["not timed", "", "", "", ""]
        times = result.microseconds
        ours, without = times[OURS], times[WITHOUT]
        torch = "".join(f"{times[peer]:.0f}" for peer in TORCH_PEERS if peer in times)
        own_kernels = set(result.kernels[OURS])
        others = dict.fromkeys(name for name in result.kernels[WITHOUT] if name not in own_kernels)
        next_in_line = ", ".join(f"`{name}`" for name in others)
        return [f"{ours:.1f}", f"{without:.1f}", torch, f"{without / ours:.2f}x", next_in_line]

    by_name = {result.name: result for result in results}
    lines = [
        "| Family | Lines | Who makes its calls | Case | With | Without | PyTorch | Gain "
        "| Next in line |",
        "| --- | ---: | --- | --- | ---: | ---: | ---: | ---: | --- |",
    ]
    for family in FAMILIES:
        heading = [f"`{family.name}`", str(family.lines() or ""), family.callers]
        for row in family.rows:
            cells = [*heading, row.name, *figures(by_name.get(f"{family.name}: {row.name}"))]
            lines.append(f"| {' | '.join(cells)} |")
            heading = [""] * len(heading)
    return "\n".join(lines)
