"""The pretrained kyutai/mimi, on speech from espeak-ng.

A machine with no network can test the decoder from a file that MIMI_DECODER names. Running this
module, with that variable set, writes the file.
"""

import copy
import io
import os
import subprocess
import wave

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.codecs import assert_near, decoder_of, encoder_of
from transformers.models.mimi.modeling_mimi import MimiDecoder

import causal_conv

pytestmark = pytest.mark.not_emulated

SAMPLES_IN_80_MS, LATENTS_IN_80_MS = 1920, 2
DECODER_FILE = os.environ.get("MIMI_DECODER")
needs_hub = pytest.mark.skipif(bool(DECODER_FILE), reason="MIMI_DECODER stands in for the hub")


def speech(text):
    file = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(file)) as sound:
        samples = np.frombuffer(sound.readframes(len(file)), np.int16) / 2**15
        scale = 24_000 / sound.getframerate()
    audio = torch.tensor(samples, dtype=torch.float32)[None, None]
    return F.interpolate(audio, scale_factor=scale, mode="linear")


@torch.no_grad()
def observe(text="Streams do not click."):
    """The model, and all that it makes of some speech before it is patched."""
    model, audio = transformers.MimiModel.from_pretrained("kyutai/mimi").eval(), speech(text)
    latents = []
    with decoder_of(model).register_forward_pre_hook(lambda _, given: latents.append(given[0])):
        codes = model.encode(audio).audio_codes
        decoded = model.decode(codes).audio_values
    return model, audio, codes, latents[0], decoded


@pytest.fixture(scope="module")
def observed():
    return observe()


def streamed(module, x, tokens):
    stream = causal_conv.Stream(module)
    return torch.cat([stream(chunk) for chunk in x.split(tokens, 2)], 2)


@needs_hub
@torch.no_grad()
def test_the_patched_model_gives_the_same_codes_and_audio(observed):
    model, audio, codes, _, decoded = observed
    assert torch.cosine_similarity(decoded[..., : audio.shape[2]], audio, 2) > 0.8
    causal_conv.patch(model, strict=True)
    assert encoder_of(model).is_intact()
    assert decoder_of(model).is_intact()
    assert torch.equal(model.encode(audio).audio_codes, codes)
    assert_near(model.decode(codes).audio_values, decoded)
    causal_conv.unpatch(model)


@needs_hub
@torch.no_grad()
def test_a_stream_in_80_ms_chunks_equals_one_long_call(observed):
    model, audio, _, latents, decoded = observed
    assert_near(streamed(decoder_of(model), latents, LATENTS_IN_80_MS), decoded)
    encoder, audio = encoder_of(model), audio[..., : 6 * SAMPLES_IN_80_MS]
    assert_near(streamed(encoder, audio, SAMPLES_IN_80_MS), encoder(audio))


def decoder_in_bf16(model, latents):
    weights = {name: w.bfloat16() for name, w in decoder_of(model).state_dict().items()}
    return {"weights": weights, "latents": latents.bfloat16()}


@torch.no_grad()
def test_the_decoder_in_bf16_is_no_further_from_the_truth_than_torchs(gpu, request):
    if DECODER_FILE:
        stored = torch.load(DECODER_FILE)
    else:
        model, _, _, latents, _ = request.getfixturevalue("observed")
        stored = decoder_in_bf16(model, latents)
    decoder, x = MimiDecoder(transformers.MimiConfig()), stored["latents"].to(gpu)
    decoder.load_state_dict(stored["weights"])
    exact = copy.deepcopy(decoder).to(gpu, torch.float64)(x.double())
    by_torch = decoder.to(gpu, torch.bfloat16)(x)
    assert causal_conv.patch(decoder, strict=True) == [""]
    for y in (decoder(x), streamed(decoder, x, LATENTS_IN_80_MS)):
        assert (y - exact).norm() <= 1.2 * (by_torch - exact).norm()
        assert_near(y, exact, 0.05)


if __name__ == "__main__":
    model, _, _, latents, _ = observe("A stream of speech should sound just like one long decode.")
    torch.save(decoder_in_bf16(model, latents), os.environ["MIMI_DECODER"])
