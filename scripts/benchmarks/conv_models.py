"""transformers' convolutional models, and the layers that they call."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .general import Layer


class Model(NamedTuple):
    """Its sizes are transformers' defaults, which are a released model's."""

    class_name: str
    sample: tuple[int, ...]
    batch: int  # of a training step

    def build(self) -> Any:
        kind = getattr(transformers, self.class_name)
        return kind(kind.config_class())


IMAGE = (3, 224, 224)
MODELS = {
    "ResNet-50": Model("ResNetModel", IMAGE, 128),
    "MobileNetV2": Model("MobileNetV2Model", IMAGE, 128),
    "ConvNeXt": Model("ConvNextModel", IMAGE, 128),
    "wav2vec2": Model("Wav2Vec2Model", (160_000,), 8),
    "Parakeet": Model("ParakeetEncoder", (1000, 80), 8),
    "EfficientNet-B7": Model("EfficientNetModel", (3, 600, 600), 8),
    "ViT": Model("ViTModel", IMAGE, 128),
    "SegFormer": Model("SegformerModel", (3, 512, 512), 16),
    "VideoMAE": Model("VideoMAEModel", (16, *IMAGE), 8),
    "Janus-VQVAE": Model("JanusVQVAE", (3, 512, 512), 2),  # the blocks of a diffusion UNet
    "Whisper": Model("WhisperForAudioClassification", (80, 3000), 16),
    "DAC": Model("DacModel", (1, 32_000), 16),
}


class Recorder(TorchFunctionMode):
    """Notes the functions' calls, since a model may pad or convolve outside any module."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def note(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        shapes = tuple(input.shape), tuple(weight.shape)
        self.layers.append(Layer(*shapes, stride, padding, groups, dilation, bias is not None))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (F.conv1d, F.conv2d, F.conv3d):
            self.note(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def distinct_layers(model: Model, batch: int) -> list[Layer]:
    """Runs the model on the meta device, which takes no memory and no arithmetic."""
    with torch.device("meta"), torch.no_grad():
        network, x = model.build().eval(), torch.empty(batch, *model.sample)
        with Recorder() as recorder:
            network(x)
    return list(dict.fromkeys(recorder.layers))
