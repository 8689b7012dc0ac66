"""Diffusers' real VAEs, in tiny configurations."""

import copy
import functools

import diffusers
import torch

import causal_conv

_WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
_WAN |= {"temperal_downsample": [True, True]}
_WAN_22 = _WAN | {"dim_mult": [1, 2, 2, 2], "temperal_downsample": [False, True, True]}
_WAN_22 |= {"decoder_base_dim": 8, "is_residual": True, "patch_size": 2}
_WAN_22 |= {"in_channels": 12, "out_channels": 12}
_HUNYUAN = {"latent_channels": 4, "block_out_channels": (8, 8, 16, 16), "layers_per_block": 1}
_HUNYUAN |= {"spatial_compression_ratio": 8}


def _ltx(channels, decoder_channels, **others):
    levels = len(decoder_channels)
    return {
        "latent_channels": 8,
        "patch_size": 2,
        "block_out_channels": channels,
        "decoder_block_out_channels": decoder_channels,
        "layers_per_block": (1,) * (len(channels) + 1),
        "decoder_layers_per_block": (1,) * (levels + 1),
        "decoder_spatio_temporal_scaling": (True,) * levels,
        "decoder_inject_noise": (False,) * (levels + 1),
        "upsample_residual": (True,) * levels,
        "upsample_factor": (2,) * levels,
    } | others


_KINDS = {"downsample_type": ("spatial", "temporal", "spatiotemporal")}
_KINDS |= {"spatio_temporal_scaling": (True,) * 3}
_LTX = _ltx((8, 16), (8, 16), upsample_residual=(False, False), upsample_factor=(1, 1))
_LTX |= {"spatio_temporal_scaling": (True, True)}
_LTX_095 = _ltx((8, 16, 16, 32), (16, 32), **_KINDS, timestep_conditioning=True)
_LTX_095 |= {"down_block_types": ("LTXVideo095DownBlock3D",) * 4, "decoder_causal": True}
_LTX_095 |= {"decoder_inject_noise": (True, False, True), "spatial_compression_ratio": 8}
_LTX_2 = _ltx((16, 16, 32), (16, 32), **_KINDS, spatial_compression_ratio=8)

# name: (the end of its class's name, its configuration, its compression of space)
VAES = {
    "wan": ("Wan", _WAN | {"scale_factor_spatial": 4}, 4),
    "wan22": ("Wan", _WAN_22 | {"scale_factor_spatial": 16}, 16),
    "qwen-image": ("QwenImage", _WAN, 4),
    "hunyuan": ("HunyuanVideo15", _HUNYUAN, 8),
    "refiner": ("HunyuanImageRefiner", _HUNYUAN, 8),
    "ltx": ("LTXVideo", _LTX, 8),
    "ltx-0.9.5": ("LTXVideo", _LTX_095, 8),
    "ltx2": ("LTX2Video", _LTX_2, 8),
}


def build(name, **changes):
    """Norms and noise start as ones and zeros, which would hide faults, so they are made random."""
    kind, config, _ = VAES[name]
    torch.manual_seed(0)
    vae = getattr(diffusers, f"AutoencoderKL{kind}")(**config | changes).eval()
    for key, weight in vae.named_parameters():
        if "gamma" in key or "per_channel_scale" in key or "norm3" in key:
            weight.data.uniform_(0.5, 1.5)
    return vae


@functools.cache
def _pair(name):
    vae = build(name)
    patched = copy.deepcopy(vae)
    causal_conv.patch(patched, strict=True)
    return vae, patched


def pair(name, device):
    """A VAE and its patched self. Tests share them, so they must not be changed."""
    return [vae.to(device) for vae in _pair(name)]


def fresh_pair(name, device, changes=None, **options):
    vae, patched = (build(name, **changes or {}).to(device) for _ in range(2))
    causal_conv.patch(patched, strict=True, **options)
    return vae, patched


def video(name, device, frames=9, batch=1, latent=(2, 3)):
    height, width = (n * VAES[name][2] for n in latent)
    return torch.randn(batch, 3, frames, height, width).to(device)


def round_trip(vae, x):
    """The latents' distribution, and the decoded clip."""
    torch.manual_seed(1)  # LTX's decoder may add noise
    distribution = vae.encode(x).latent_dist
    timesteps = [x.new_full([len(x)], 0.05)] if vae.config.get("timestep_conditioning") else []
    return distribution.parameters, vae.decode(distribution.mean, *timesteps).sample
