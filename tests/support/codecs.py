"""Tiny audio codecs of transformers, with weights that let every layer show in the result."""

from contextlib import ExitStack

import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as qwen

needs_pocket_tts = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="Pocket TTS is in transformers 5.27"
)
_SEANET = {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [3, 2], "codebook_size": 16}
_TRANSFORMER = {
    "num_hidden_layers": 1,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_MIMI = {**_SEANET, **_TRANSFORMER, "upsample_groups": 16}


def _built(name, **options):
    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options))


def mimi(**options):
    codes = {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 2}
    return randomised(_built("Mimi", **_MIMI | codes | options))


def pocket_tts(**options):
    sizes = {k: v for k, v in _MIMI.items() if k != "codebook_size"}
    latents = {"latent_stride": 4, "latent_dim": 8}
    return randomised(_built("PocketTTSAudioTokenizer", **sizes | latents | options))


def encodec(**options):
    return randomised(_built("Encodec", **_SEANET | {"target_bandwidths": [32.0]} | options))


def dac():
    sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "codebook_size": 16}
    return randomised(_built("Dac", **sizes, downsampling_ratios=[2, 3], n_codebooks=2))


def vocoder(**options):
    sizes = {"hidden_size": 16, "decoder_dim": 32, "codebook_size": 16, "num_quantizers": 2}
    rates = {"upsample_rates": (3, 2), "upsampling_ratios": (2,)}
    config = qwen.Qwen3OmniMoeCode2WavConfig(**sizes | rates | _TRANSFORMER | options)
    return randomised(qwen.Qwen3OmniMoeCode2Wav(config))


@torch.no_grad()
def randomised(model):
    for name, weight in model.named_parameters():
        if name.endswith(("alpha", "beta", "gamma", "original0")):
            weight.uniform_(0.3, 1)
        elif name.endswith("bias"):
            weight.normal_(0, 0.2)
        elif weight.dim() == 3:
            weight.normal_(0, 0.7 * weight[0].numel() ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("embed", "embed_sum")):
            buffer.normal_()
    return model.eval()


def encoder_of(model):
    """The convolutions alone. Later releases keep them in one module with the transformer."""
    return getattr(model.encoder, "encoder_seanet", model.encoder)


def decoder_of(model):
    if isinstance(model.decoder, nn.ModuleList):
        return nn.Sequential(*model.decoder)
    return getattr(model.decoder, "decoder_seanet", model.decoder)


def first_conv(module):
    return next(m for m in module.modules() if isinstance(m, (nn.Conv1d, nn.ConvTranspose1d)))


def input_for(module, batch, tokens):
    conv = first_conv(module)
    return torch.randn(batch, conv.in_channels, tokens).to(conv.bias)


def assert_near(got, expected, share=1e-4):
    """Each element is within a share of the largest."""
    allowed = share * expected.abs().max().item()
    torch.testing.assert_close(got.double().cpu(), expected.double().cpu(), rtol=0, atol=allowed)


def forbid_waiting():
    """A context in which torch raises if anything waits for the GPU."""
    undo = ExitStack()
    undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
    torch.cuda.set_sync_debug_mode("error")
    return undo
