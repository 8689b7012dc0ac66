"""Which of torch's convolution modules `patch` takes: parametrised ones and subclasses too."""

import copy
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import kernels_run, randn
from support.tools import HAS_TORCHSCRIPT, close
from support.twins import assert_same_on_our_kernels, image, twins
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from causal_conv import patch, unpatch
from causal_conv.nn import DenseConv1d, TransposedConv1d

pytestmark = [
    pytest.mark.usefixtures("without_tf32"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


REWEIGHTINGS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old_weight_norm": nn.utils.weight_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
    "prune": lambda module: prune.l1_unstructured(module, "weight", 0.5),
}


@pytest.mark.parametrize("name", REWEIGHTINGS)
@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_computed_weights(device, name, patched_first, kind):
    def make(is_patched):
        torch.manual_seed(0)
        module = kind(4, 4, 3, groups=4, device=device)
        names = patch(module, dense=True) if is_patched and patched_first else []
        REWEIGHTINGS[name](module)
        assert not is_patched or names + patch(module, dense=True) == [""]
        return module

    plain, patched = make(False), make(True)
    close(patched.state_dict(), plain.state_dict())
    assert_same_on_our_kernels(plain, patched, image(device))
    assert repr(patched) == f"causal_conv.{plain!r}"
    assert unpatch(patched) == [""]
    assert repr(patched) == repr(plain)
    with kernels_run() as kernels:
        close(patched(x := image(device)), plain(x))
    assert not kernels


def test_parametrisations_come_and_go_while_patched(device):
    module = parametrizations.weight_norm(nn.Conv2d(4, 4, 1, device=device))
    kind, x = type(module), image(device)
    expected = module(x)
    patch(module)
    close(copy.deepcopy(module)(x), expected)
    unpatch(module)
    assert type(module) is kind
    patch(module)
    parametrize.register_parametrization(module, "bias", nn.Identity())
    unpatch(module)
    close(module(x), expected)
    patch(module)
    for name in ("weight", "bias"):
        parametrize.remove_parametrizations(module, name)
    assert unpatch(module) == [""]
    assert type(module) is nn.Conv2d
    close(module(x), expected)


class Empty(nn.Conv2d):
    pass


class Cropping(nn.Conv2d):
    def forward(self, x):
        return super().forward(x)[..., :-1]


class Explicit(nn.Conv2d):
    def forward(self, x):
        return nn.Conv2d.forward(self, x) + 1


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self.convolve(x)

    def convolve(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Scaling(Cropping):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


class Functional(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight)


class OwnFormula(Cropping):
    def _conv_forward(self, x, weight, bias):
        return nn.Conv2d._conv_forward(self, x, weight, None)


@pytest.mark.parametrize("kind", [Empty, Cropping, Explicit, Standardised, Scaling])
def test_a_subclass_that_ends_in_torchs_method_is_taken(device, kind):
    plain, patched = twins(kind(4, 4, 1), device)
    x = image(device)
    for module in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert isinstance(module, kind)
        assert repr(module) == f"causal_conv.{plain!r}"
        assert_same_on_our_kernels(plain, module, x)
        close(torch.fx.symbolic_trace(module)(x), plain(x))
        if HAS_TORCHSCRIPT and kind in (Empty, Standardised):
            close(torch.jit.script(module)(x), plain(x))
            vars(module).pop("__overloads__")  # scripting leaves it
        assert patch(module) == []
        assert unpatch(module) == [""]
        assert (type(module), vars(module).keys()) == (kind, vars(plain).keys())


def test_a_subclass_that_keeps_its_kernel_size_as_a_number():
    model = nn.Sequential(Empty(4, 4, 1), Empty(4, 4, 3))
    model[0].kernel_size, model[1].kernel_size = 1, 3
    assert patch(model) == ["0"]


def test_a_depthwise_layer_whose_stride_is_its_size_goes_with_the_dense_ones(caplog):
    stored_as_numbers = Empty(4, 4, 2, groups=4)
    stored_as_numbers.kernel_size = stored_as_numbers.stride = 2
    left = [
        nn.Conv1d(4, 4, 16, 16, groups=4),
        nn.Conv1d(4, 8, 2, 3, groups=4),
        nn.Conv2d(4, 4, (1, 4), (1, 4), groups=4),
        stored_as_numbers,
    ]
    taken = [
        nn.Conv1d(4, 4, 16, 15, groups=4),
        nn.Conv2d(4, 4, (3, 2), 2, groups=4),
        nn.Conv2d(4, 4, 1, groups=4),
        nn.Conv2d(1, 64, 16, 16),  # a bank of filters is a matrix product
    ]
    model = nn.Sequential(*left, *taken)
    caplog.set_level(logging.INFO, "causal_conv")
    assert patch(model) == ["4", "5", "6", "7"]
    assert ["as large as its filter" in line for line in caplog.messages] == [True] * 4
    assert patch(model, dense=True) == ["0", "1", "2", "3"]


class EmptyUpsampler(nn.ConvTranspose2d):
    pass


class CausalUpsampler(nn.ConvTranspose2d):
    def forward(self, x, output_size=None):
        return super().forward(x, output_size)[..., :-1]


class ExplicitUpsampler(nn.ConvTranspose2d):
    def forward(self, x):
        return nn.ConvTranspose2d.forward(self, x)


class FunctionalUpsampler(nn.ConvTranspose2d):
    def forward(self, x):
        return F.conv_transpose2d(x, self.weight)


@pytest.mark.parametrize("kind", [nn.ConvTranspose2d, EmptyUpsampler, CausalUpsampler])
def test_a_transposed_module_is_taken_with_the_dense_ones(device, kind):
    plain, patched = twins(kind(4, 2, 3, 2), device)
    assert patch(plain) == []
    x = image(device)
    for module in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert isinstance(module, kind)
        assert repr(module) == f"causal_conv.{plain!r}"
        assert_same_on_our_kernels(plain, module, x)
        close(module(x, output_size=(10, 11)), plain(x, output_size=(10, 11)))
        assert patch(module, dense=True) == []
        assert unpatch(module) == [""]
        assert (type(module), vars(module).keys()) == (kind, vars(plain).keys())


def test_a_decoder_of_transposed_layers_in_torchs_tools(device):
    layers = parametrizations.weight_norm(nn.ConvTranspose2d(4, 4, 2, 2)), CausalUpsampler(4, 2, 3)
    plain, patched = twins(nn.Sequential(*layers), device)
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    for made in (compiled, torch.fx.symbolic_trace(patched)):
        assert_same_on_our_kernels(plain, made, image(device))


def test_which_transposed_modules_are_left(caplog):
    replaced = nn.ConvTranspose2d(4, 4, 3)
    replaced.forward = F.relu
    left = [
        (nn.ConvTranspose1d(4, 4, 1), "pointwise=False"),
        (nn.LazyConvTranspose2d(4, 3), "lazy"),
        (replaced, "has been replaced"),
        (ExplicitUpsampler(4, 4, 3), "not seen to end in"),
        (FunctionalUpsampler(4, 4, 3), "not seen to end in"),
    ]
    model = nn.Sequential(*(module for module, _ in left), nn.ConvTranspose3d(4, 4, 2))
    caplog.set_level(logging.INFO, "causal_conv")
    assert patch(model, dense=True, pointwise=False) == ["5"]
    for line, (_, reason) in zip(caplog.messages, left, strict=True):
        assert reason in line


def test_subclasses_and_parametrised_layers_compile_into_one_graph(device):
    layers = parametrizations.weight_norm(nn.Conv2d(4, 4, 1)), Scaling(4, 4, 3, groups=4)
    plain, patched = twins(nn.Sequential(*layers).to(memory_format=torch.channels_last), device)
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    assert_same_on_our_kernels(plain, compiled, image(device))


def test_wav2vec2s_positional_convolution_is_taken(device):
    from transformers.models.wav2vec2 import modeling_wav2vec2 as modeling

    config = modeling.Wav2Vec2Config(
        hidden_size=8, num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2
    )
    plain, patched = twins(modeling.Wav2Vec2PositionalConvEmbedding(config), device)
    assert_same_on_our_kernels(plain, patched, randn(2, 7, 8, device=device))


def test_our_own_modules_are_not_said_to_be_left_to_torch(caplog):
    caplog.set_level(logging.INFO, "causal_conv")
    model = nn.Sequential(DenseConv1d(4, 4, 3), TransposedConv1d(4, 4, 4, 2))
    assert patch(model, dense=True) == []
    assert not caplog.messages


def test_each_convolution_that_is_left_is_logged_with_its_reason(caplog):
    replaced = nn.Conv2d(4, 4, 1)
    replaced._conv_forward = F.conv2d
    left = [
        (nn.Conv2d(4, 4, 3), "dense=False"),
        (nn.Conv1d(4, 4, 1), "pointwise=False"),
        (nn.Conv3d(1, 4, 1), "include"),
        (nn.ConvTranspose2d(1, 1, 1), "transposed"),
        (nn.LazyConv2d(4, 1), "lazy"),
        (nn.Conv2d(1, 1, 1, dtype=torch.complex64), "complex64"),
        (replaced, "has been replaced"),
        (Functional(1, 1, 1), "not seen to end in"),
        (OwnFormula(1, 1, 1), "not seen to end in"),
    ]
    model = nn.Sequential(*(module for module, _ in left), nn.Conv2d(1, 1, 1))
    caplog.set_level(logging.INFO, "causal_conv")
    assert patch(model, pointwise=False, include=lambda name, _: name != "2") == ["9"]
    for i, (line, (_, reason)) in enumerate(zip(caplog.messages, left, strict=True)):
        assert f"left '{i}' to torch" in line
        assert reason in line
    model[4](torch.ones(1, 4, 1, 1))
    assert patch(model[4]) == [""]


@pytest.mark.parametrize("tracked", [False, True])
def test_a_module_names_a_bad_argument(device, tracked):
    _, patched = twins(nn.Conv2d(4, 4, 3, padding=(2, 0)), device)
    faults = {
        "input must have 4 channels": randn(2, 3, 5, 5),
        "input must have shape": randn(5, 5),
        "as large as the dilated filter": randn(2, 4, 5, 2),
        "input must be empty only": randn(2, 4, 0, 5),
        "weight must have the dtype of the input": randn(2, 4, 5, 5).double(),
    }
    for message, x in faults.items():
        with torch.set_grad_enabled(tracked), pytest.raises(RuntimeError, match=message):
            patched(x.to(device))
