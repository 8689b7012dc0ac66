"""Pretrained front ends give the same outputs after `patch(model, dense=True)`."""

import copy
from pathlib import Path

import pytest
import torch
from support import kernels_run
from support.conv_calls import tf32

import causal_conv

pytestmark = pytest.mark.not_emulated


def download(repository, *files):
    """The folder that holds the files. Only a failure to fetch them skips a test."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=list(files)))
    except OSError as error:
        pytest.skip(f"could not download {repository}: {error}")


def whisper_encoder():
    transformers = pytest.importorskip("transformers")
    folder = download("openai/whisper-tiny", "config.json", "model.safetensors")
    encoder = transformers.WhisperModel.from_pretrained(folder).encoder
    return encoder, torch.randn(2, 80, 3000) / 2, 2


def resnet():
    timm = pytest.importorskip("timm")
    weights = download("timm/resnet18.a1_in1k", "model.safetensors") / "model.safetensors"
    model = timm.create_model("resnet18.a1_in1k", checkpoint_path=weights)
    return model, torch.randn(4, 3, 224, 224), 20


@pytest.fixture(scope="module", params=[whisper_encoder, resnet])
def pretrained(request, gpu):
    """(model, input, its count of convolutions)"""
    model, x, count = request.param()
    return model.eval().to(gpu), x.to(gpu), count


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_patching_changes_only_the_rounding(pretrained, dtype):
    """Against the model in fp64, we are about as far off as PyTorch is in the same dtype."""
    original, x, count = pretrained

    def run(model, dtype):
        with tf32(False):
            result = model.to(dtype)(x.to(dtype))
        return getattr(result, "last_hidden_state", result).double()

    exact = run(copy.deepcopy(original), torch.float64)
    model = copy.deepcopy(original)
    theirs = run(model, dtype) - exact
    assert len(causal_conv.patch(model, dense=True)) == count
    with kernels_run() as kernels:
        ours = run(model, dtype) - exact
    assert sum(name.startswith("gemm") for name in kernels) == count
    print(
        f"relative error {ours.norm() / exact.norm():.1e}, torch {theirs.norm() / exact.norm():.1e}"
    )
    assert ours.norm() <= 3 * theirs.norm()
    assert ours.abs().max() <= 8 * theirs.abs().max()
