"""Compiled inference keeps each dense layer as one op, with the kernels of an eager call."""

import pytest
import torch
from support import assert_same_bits, codecs, kernels_run
from support.dense_calls import Dense
from support.vaes import fresh_pair, round_trip, video

import causal_conv

FUSED_OP = "dense_layer"
LAYERS = {
    "video": Dense(
        (2, 16, 2, 3, 4), 16, (3, 3, 3), padding=(1, 1), prologue="l2 silu affine", residual=True
    ),
    "image": Dense((1, 16, 1, 3, 4), 8, (3, 3, 3), padding=(1, 1), padding_mode="reflect"),
    "audio": Dense((2, 16, 6), 16, (4,), stride=(2,), prologue="snake log", states=True),
    "transposed": Dense((2, 16, 6), 8, (6,), stride=(3,), transposed=True, states=True),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_same_run(compiled, eager):
    compiled()
    with kernels_run() as kernels:
        got = compiled()
    with kernels_run() as expected_kernels:
        expected = eager()
    assert kernels == expected_kernels != []
    for result, exact in zip(got, expected, strict=True):
        assert_same_bits(result, exact)


def layer_of(call, device):
    (x, weight, bias), keywords = call.tensors(device)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return call.function()(x, weight, bias, **keywords, return_final_states=True)

    return Layer(), x


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("call", LAYERS.values(), ids=LAYERS)
def test_a_layer(gpu_kernels, call, dynamic):
    layer, x = layer_of(call, gpu_kernels)
    call.check(gpu_kernels)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    assert_same_run(lambda: compiled(x), lambda: layer(x))


@pytest.mark.parametrize("build", [codecs.mimi, codecs.dac])
@torch.no_grad()
def test_a_codec_keeps_its_epilogues_at_any_length(gpu_kernels, build):
    stack = codecs.decoder_of(build()).to(gpu_kernels, torch.bfloat16)
    causal_conv.patch(stack, strict=True, dense=True)
    graphs = []
    compiled = torch.compile(stack, backend=lambda g, _: graphs.append(g) or g, dynamic=True)
    for tokens in (4, 5, 9):
        x = codecs.input_for(stack, 2, tokens)
        assert_same_run(lambda x=x: [compiled(x)], lambda x=x: [stack(x)])
    assert len(graphs) == 1
    assert FUSED_OP in graphs[0].code
    compiled = torch.compile(stack, fullgraph=True)
    torch.testing.assert_close(compiled(x), stack(x))  # Inductor computes the last tanh itself.


@torch.no_grad()
def test_a_block_of_a_vae_carries_its_states(gpu_kernels):
    models = [fresh_pair("wan", gpu_kernels, dense=True)[1].bfloat16() for _ in range(2)]
    models[0].decoder.up_blocks[1].resnets[0].compile(fullgraph=True)
    x = video("wan", gpu_kernels, 9, latent=(2, 2)).bfloat16()
    assert_same_run(lambda: round_trip(models[0], x), lambda: round_trip(models[1], x))


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_gradients_has_them_later(gpu_kernels, strict):
    layer, x = layer_of(LAYERS["video"], gpu_kernels)
    with torch.no_grad():
        program = torch.export.export(layer, (x,), strict=strict)
    assert FUSED_OP not in program.graph_module.code
    x.requires_grad_()
    got, expected = (torch.autograd.grad(f(x)[0].sum(), x)[0] for f in (program.module(), layer))
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.05 * expected.abs().max().item())


def test_a_compiled_layer_that_needs_gradients_gets_them(gpu_kernels):
    layer, x = layer_of(LAYERS["video"], gpu_kernels)
    compiled = torch.compile(layer, fullgraph=True)
    compiled(x)
    x.requires_grad_()
    got, expected = (torch.autograd.grad(f(x)[0].sum(), x)[0] for f in (compiled, layer))
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.05 * expected.abs().max().item())
