"""Diffusers' video and image VAEs, in their default configurations and with random weights."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .stacks import UNCOMPILED, Case, Stack

TITLE = "Video and image VAEs"

Size = tuple[int, int, int]  # frames, height and width


class Vae(NamedTuple):
    name: str  # of the class in diffusers
    latent: tuple[int, int, int]  # its channels, and the compression of time and of space
    tiny: dict[str, Any]
    config: dict[str, Any] | None = None

    def build(self, dtype: torch.dtype, tiny: bool) -> Any:
        import diffusers

        config = (self.config or {}) | (self.tiny if tiny else {})
        return getattr(diffusers, self.name)(**config).type(dtype).eval()

    def size(self, size: Size, tiny: bool) -> Size:
        _, time, space = self.latent
        return (min(size[0], 1 + time), 2 * space, 2 * space) if tiny else size


_TINY_WAN = {"base_dim": 4, "num_res_blocks": 1}
WAN = Vae("AutoencoderKLWan", (16, 4, 8), _TINY_WAN)
QWEN_IMAGE = Vae("AutoencoderKLQwenImage", (16, 4, 8), _TINY_WAN)
WAN_22 = Vae(
    "AutoencoderKLWan",
    (48, 4, 16),
    _TINY_WAN | {"decoder_base_dim": 4},
    {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
    | {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
)
HUNYUAN = Vae(
    "AutoencoderKLHunyuanVideo15",
    (32, 4, 16),
    {"block_out_channels": (8, 16, 32, 64, 64), "layers_per_block": 1},
)
LTX = Vae(
    "AutoencoderKLLTXVideo",
    (128, 8, 32),
    dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8, 16, 32, 32)),
)
LTX_2 = Vae(
    "AutoencoderKLLTX2Video",
    (128, 8, 32),
    {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (8, 16, 32)},
)


def decode(vae: Vae, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    model, (frames, height, width) = vae.build(dtype, tiny), vae.size(size, tiny)
    channels, time, space = vae.latent
    z = torch.randn(1, channels, 1 + frames // time, height // space, width // space, dtype=dtype)
    return Stack(model, [model.decoder], lambda: model.decode(z).sample)


def encode(vae: Vae, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    model, video = vae.build(dtype, tiny), torch.randn(1, 3, *vae.size(size, tiny), dtype=dtype)
    return Stack(model, [model.encoder], lambda: model.encode(video).latent_dist.mean)


def train(vae: Vae, size: Size, dtype: torch.dtype, tiny: bool) -> Stack:
    model, video = vae.build(dtype, tiny), torch.randn(1, 3, *vae.size(size, tiny), dtype=dtype)

    @torch.enable_grad()
    def step() -> Tensor:
        loss = (model(video).sample - video).square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))[0]

    return Stack(model.train(), [model.encoder, model.decoder], step)


def _case(name: str, title: str, call: Any, vae: Vae, size: Size, **options: Any) -> Case:
    shown = " x ".join(map(str, size[size[0] == 1 :]))
    return Case(name, f"{title}, {shown}", partial(call, vae, size), **options)


_480P, _720P = (17, 480, 832), (81, 720, 1280)
CASES = [
    _case("wan", "Wan 2.1 decode", decode, WAN, _480P),
    _case("wan-fp32", "Wan 2.1 decode", decode, WAN, _480P, dtype=torch.float32),
    _case("wan-720p", "Wan 2.1 decode", decode, WAN, _720P),
    _case("wan-encode", "Wan 2.1 encode", encode, WAN, _480P),
    _case("wan-train", "Wan 2.1 training step", train, WAN, (9, 256, 256), variants=UNCOMPILED),
    _case("qwen-image", "Qwen-Image decode", decode, QWEN_IMAGE, (1, 1328, 1328)),
    _case("wan22", "Wan 2.2 decode", decode, WAN_22, _480P),
    _case("hunyuan", "HunyuanVideo 1.5 decode", decode, HUNYUAN, (17, 256, 448)),
    _case("ltx", "LTX decode", decode, LTX, (41, 512, 768)),
    _case("ltx2", "LTX-2 decode", decode, LTX_2, (41, 512, 768)),
]
