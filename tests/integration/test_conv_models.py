"""Pretrained front ends give the same outputs after `patch(model, dense=True)`, in ONNX too."""

import copy
from pathlib import Path

import pytest
import torch
from support import kernels_run
from support.conv_calls import tf32

import causal_conv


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


def resnet_of_transformers():
    transformers = pytest.importorskip("transformers")
    folder = download("microsoft/resnet-50", "config.json", "model.safetensors")
    return transformers.ResNetModel.from_pretrained(folder), torch.randn(1, 3, 64, 64), 53


@pytest.fixture(scope="module", params=[whisper_encoder, resnet])
def pretrained(request, gpu):
    """(model, input, its count of convolutions)"""
    model, x, count = request.param()
    return model.eval().to(gpu), x.to(gpu), count


@pytest.mark.not_emulated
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


class HiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).last_hidden_state


@pytest.mark.parametrize("load", [whisper_encoder, resnet_of_transformers])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_onnxruntime_runs_the_patched_model(gpu_kernels, load, exporter, tmp_path):
    """On the CPU a patched convolution is torch's own, which would export in any case."""
    onnx, onnxruntime, _ = map(pytest.importorskip, ["onnx", "onnxruntime", "onnxscript"])
    model, x, count = load()
    model, x = HiddenState(model).eval(), x[:1]
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        theirs = model(x) - exact
    assert len(causal_conv.patch(model.to(gpu_kernels), dense=True)) == count

    path = tmp_path / "model.onnx"
    example = torch.zeros_like(x, device=gpu_kernels)
    torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=exporter == "dynamo")
    nodes = onnx.load(path, load_external_data=False).graph.node
    assert {node.domain for node in nodes} == {""}
    assert sum(node.op_type == "Conv" for node in nodes) == count

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ours = torch.from_numpy(session.run(None, {"x": x.numpy()})[0]) - exact
    print(f"largest error {ours.abs().max():.1e}, torch {theirs.abs().max():.1e}")
    assert ours.norm() <= 3 * theirs.norm()
    assert ours.abs().max() <= 8 * theirs.abs().max()
