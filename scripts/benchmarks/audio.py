"""Transformers' audio codecs, in their default configurations and with random weights."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import causal_conv

from .stacks import PATCHED, UNCOMPILED, Case, Stack

TITLE = "Audio codecs"


class Codec(NamedTuple):
    folder: str  # in transformers.models
    name: str  # of the class
    sample_rate: int
    latent_rate: float  # tokens a second, where the convolutional decoder starts
    frame_rate: float  # of the codes
    codebooks: int
    tiny: dict[str, Any]

    def build(self, dtype: torch.dtype, tiny: bool) -> Any:
        file = importlib.import_module(f"transformers.models.{self.folder}.modeling_{self.folder}")
        config = getattr(file, f"{self.name.removesuffix('Model')}Config")
        model = getattr(file, self.name)(config(**self.tiny if tiny else {}))
        for name, codebook in model.named_buffers():
            if name.endswith(("embed", "embed_sum")):
                codebook.normal_()
        return model.to(dtype).eval()


_TINY = {"hidden_size": 16, "codebook_size": 16}
_TINY_LAYERS = _TINY | {"num_hidden_layers": 1, "intermediate_size": 16}
_TINY_HEADS = _TINY_LAYERS | {"num_attention_heads": 2, "num_key_value_heads": 2}
_TINY_MIMI = _TINY_HEADS | {"num_filters": 2, "upsample_groups": 16}
_TINY_DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "codebook_size": 16}
_TINY_QWEN = _TINY_HEADS | {"decoder_dim": 16}
QWEN = Codec("qwen3_omni_moe", "Qwen3OmniMoeCode2Wav", 24_000, 50, 12.5, 16, _TINY_QWEN)
MIMI = Codec("mimi", "MimiModel", 24_000, 25, 12.5, 32, _TINY_MIMI)
DAC = Codec("dac", "DacModel", 16_000, 31.25, 31.25, 9, _TINY_DAC)
ENCODEC = Codec("encodec", "EncodecModel", 24_000, 75, 75, 8, _TINY | {"num_filters": 2})

Size = tuple[int, float]  # the batch, and seconds


def _random(size: Size, channels: int, rate: float, dtype: torch.dtype, tiny: bool) -> Tensor:
    batch, seconds = (1, min(size[1], 0.16)) if tiny else size
    return torch.randn(batch, channels, round(seconds * rate), dtype=dtype)


def _decoder_and_input(codec: Codec, size: Size, dtype: torch.dtype, tiny: bool) -> Any:
    part = codec.build(dtype, tiny).decoder
    part = nn.Sequential(*part) if codec == QWEN else getattr(part, "decoder_seanet", part)
    channels = next(m.in_channels for m in part.modules() if isinstance(m, nn.Conv1d))
    return part, _random(size, channels, codec.latent_rate, dtype, tiny)


def decoder(codec: Codec, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    part, x = _decoder_and_input(codec, size, dtype, tiny)
    return Stack(part, [part], lambda: part(x))


def encoder(codec: Codec, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    part, audio = codec.build(dtype, tiny).encoder, _random(size, 1, codec.sample_rate, dtype, tiny)
    part = getattr(part, "encoder_seanet", part)
    return Stack(part, [part], lambda: part(audio))


def decode(codec: Codec, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    model, like = (
        codec.build(dtype, tiny),
        _random(size, codec.codebooks, codec.frame_rate, dtype, tiny),
    )
    codes = torch.randint(model.config.codebook_size, like.shape)
    if codec == QWEN:
        return Stack(model, [], lambda: model(codes))
    if codec == ENCODEC:
        return Stack(model, [], lambda: model.decode(codes[None], [None]).audio_values)
    return Stack(model, [], lambda: model.decode(audio_codes=codes).audio_values)


def encode(codec: Codec, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    model, audio = codec.build(dtype, tiny), _random(size, 1, codec.sample_rate, dtype, tiny)
    return Stack(model, [], lambda: model.encode(audio).audio_codes.float())


def _captured(call: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    @cache
    def capture() -> tuple[torch.cuda.CUDAGraph, Tensor]:
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, call()

    def replay() -> Tensor:
        graph, y = capture()
        graph.replay()
        return y

    return replay if device.type == "cuda" else call


def step(codec: Codec, size: Size, dtype: torch.dtype, tiny: bool, captured: bool = False) -> Stack:
    part, x = _decoder_and_input(codec, size, dtype, tiny)
    call = partial(causal_conv.Stream(part, len(x)), x, torch.randperm(len(x)))
    return Stack(part, [], _captured(call, x.device) if captured else call)


def convolutions(codec: Codec, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    """What would be left of a captured step if all else were free."""
    part, x = _decoder_and_input(codec, size, dtype, tiny)
    calls: list[Callable[[], Tensor]] = []

    def note(conv: Any, given: tuple[Tensor]) -> None:
        ours: Any = causal_conv.conv_transpose1d if conv.transposed else causal_conv.conv1d
        tensors = given[0].mT.contiguous().mT, conv.weight, conv.bias
        calls.append(partial(ours, *tensors, conv.stride, dilation=conv.dilation))

    hooks = [m.register_forward_pre_hook(note) for m in part.modules() if hasattr(m, "transposed")]
    part(x)
    for hook in hooks:
        hook.remove()
    return Stack(part, [], _captured(lambda: [call() for call in calls][-1], x.device))


def _case(name: str, title: str, call: Any, codec: Codec, size: Size, **options: Any) -> Case:
    length = f"{size[1]} s" if size[1] >= 1 else f"{size[1] * 1000:.0f} ms"
    return Case(name, f"{title}, {size[0]} x {length}", partial(call, codec, size), **options)


_whole = partial(_case, variants=UNCOMPILED)
_ours_alone = partial(_case, variants=[PATCHED])
_STEPS = {
    "step": ("`Stream` step", step),
    "graph": ("`Stream` step, captured", partial(step, captured=True)),
}
CASES = [
    _case("qwen", "Qwen3-Omni's decoder", decoder, QWEN, (8, 10)),
    _whole("qwen-fp32", "Qwen3-Omni's decoder", decoder, QWEN, (8, 10), dtype=torch.float32),
    _whole("qwen-whole", "Qwen3-Omni's whole vocoder", decode, QWEN, (8, 10)),
    _case("qwen-short", "Qwen3-Omni's decoder", decoder, QWEN, (1, 2)),
    _case("mimi", "Mimi's decoder", decoder, MIMI, (16, 10)),
    _case("mimi-fp32", "Mimi's decoder", decoder, MIMI, (16, 10), dtype=torch.float32),
    _whole("mimi-whole", "Mimi's whole `decode`", decode, MIMI, (16, 10)),
    _case("mimi-short", "Mimi's decoder", decoder, MIMI, (64, 0.08)),
    _case("mimi-encoder", "Mimi's encoder", encoder, MIMI, (16, 10)),
    _whole("mimi-encode", "Mimi's whole `encode`", encode, MIMI, (16, 10)),
    _case("dac", "DAC's decoder", decoder, DAC, (8, 10)),
    _whole("dac-whole", "DAC's whole `decode`", decode, DAC, (8, 10)),
    _whole(
        "encodec-whole", "EnCodec's whole `decode`", decode, ENCODEC, (16, 10), dtype=torch.float32
    ),
    *(
        _ours_alone(f"{name}-{kind}-{slots}", f"{owner} {title}", call, codec, (slots, 0.08))
        for name, owner, codec in (("mimi", "Mimi's", MIMI), ("qwen", "Qwen3-Omni's", QWEN))
        for slots in (1, 16, 64, 256)
        for kind, (title, call) in _STEPS.items()
    ),
    _ours_alone(
        "mimi-convs", "Mimi's convolutions alone, captured", convolutions, MIMI, (64, 0.08)
    ),
]
