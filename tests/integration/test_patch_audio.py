"""`patch` on transformers' audio codecs, against the unpatched models in fp64."""

import copy
import pickle
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import codecs, kernels_run
from support.codecs import assert_near, decoder_of, encoder_of, input_for, needs_pocket_tts
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import causal_conv
from causal_conv._dense import routes

pytestmark = pytest.mark.usefixtures("without_tf32")
not_emulated = pytest.mark.not_emulated

CODECS = [
    pytest.param(codecs.mimi, id="mimi"),
    pytest.param(
        partial(codecs.mimi, pad_mode="replicate", num_residual_layers=2, trim_right_ratio=0.5),
        id="mimi-replicate",
    ),
    pytest.param(codecs.pocket_tts, id="pocket", marks=needs_pocket_tts),
    pytest.param(codecs.encodec, id="encodec"),
    pytest.param(
        partial(
            codecs.encodec, norm_type="time_group_norm", use_causal_conv=False, audio_channels=2
        ),
        id="encodec-48khz",
    ),
    pytest.param(codecs.dac, id="dac"),
    pytest.param(codecs.vocoder, id="qwen"),
]


def with_original(model, device="cpu", **options):
    original = copy.deepcopy(model).double()
    assert causal_conv.patch(model.to(device), strict=True, **options)
    return model, original


def needs_dense(build, device):
    """Without TF32 or Hopper, the vocoder would otherwise run transformers' code on a GPU."""
    return build is codecs.vocoder and device != "cpu"


def stacks_of(model):
    return [decoder_of(model), *([encoder_of(model)] if hasattr(model, "encoder") else [])]


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*arguments, **keywords or {})


@not_emulated
@pytest.mark.parametrize("build", CODECS)
def test_any_length_gives_the_originals_values(build, device):
    model, original = with_original(build(), device, dense=device != "cpu")
    for ours, theirs in zip(stacks_of(model), stacks_of(original), strict=True):
        for tokens in (1, 2, 3, 5, 6, 7, 12, 13, 71):
            x = input_for(ours, 2, tokens)
            with torch.no_grad():
                try:
                    expected = theirs(x.cpu().double())
                except RuntimeError:
                    assert tokens < 6  # DAC's encoder and the vocoder have a least length
                    with pytest.raises(RuntimeError, match="long enough"):
                        ours(x)
                    continue
                y = ours(x)
            assert y.is_contiguous()
            assert_near(y, expected)


@not_emulated
@pytest.mark.parametrize("build", [codecs.mimi, codecs.encodec, codecs.dac, codecs.vocoder])
def test_gradients(build, device):
    model, original = with_original(build().train(), device, dense=needs_dense(build, device))
    x = input_for(decoder_of(model), 2, 5)
    gradients = []
    for stack in (decoder_of(model), decoder_of(original)):
        leaves = [x.to(next(stack.parameters())).requires_grad_(), *stack.parameters()]
        gradients.append(torch.autograd.grad(stack(leaves[0]).square().sum(), leaves))
    for got, expected in zip(*gradients, strict=True):
        assert_near(got, expected, 2e-4)


@not_emulated
@torch.no_grad()
def test_whole_models():
    audio = torch.randn(2, 1, 50)
    for build in (codecs.mimi, codecs.encodec, codecs.dac):
        model, original = with_original(build())
        got, expected = model(audio), original.float()(audio)
        assert torch.equal(got.audio_codes, expected.audio_codes)
        assert_near(got.audio_values, expected.audio_values)
    model, original = with_original(codecs.vocoder())
    codes = torch.randint(16, (2, 2, 5))
    assert_near(model(codes), original.float()(codes))


@not_emulated
@torch.no_grad()
def test_each_part_alone():
    seen = set()
    for build in (codecs.mimi, codecs.encodec, codecs.dac, codecs.vocoder):
        for part in (m for stack in stacks_of(build()) for m in stack.modules()):
            kind = type(part)
            if kind in seen or "transformers" not in kind.__module__ or "LSTM" in kind.__name__:
                continue
            seen.add(kind)
            part = copy.deepcopy(part)
            is_snake = hasattr(part, "alpha")
            x = torch.randn(2, part.alpha.numel(), 9) if is_snake else input_for(part, 2, 13)
            expected = part(x)
            assert causal_conv.patch(part, strict=True)[0] == "", kind
            assert_near(part(x), expected)
            assert causal_conv.unpatch(part)
            assert type(part) is kind
    assert len(seen) == 21


@not_emulated
@pytest.mark.parametrize("build", CODECS[:3])
@torch.no_grad()
def test_the_padding_cache_can_pass_between_ours_and_theirs(build, device):
    model, original = with_original(build(), device)
    original.float().to(device)
    hop = 24
    audio = torch.randn(2, 1, 5 * hop, device=device)
    caches = [
        m.encode(audio[..., :hop], use_streaming=True).padding_cache for m in (model, original)
    ]
    for x in audio[..., hop:].split([hop, hop + 1, 2 * hop - 1], 2):
        y = encoder_of(model)(x, padding_cache=caches[0])
        assert_near(y, encoder_of(original)(x, padding_cache=caches[1]))
        for got, expected in zip(*(cache.padding_cache for cache in caches), strict=True):
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        caches.reverse()


@not_emulated
@torch.no_grad()
def test_no_convolution_reads_a_tensor_on_the_host():
    model, original = with_original(codecs.mimi())
    audio = torch.randn(1, 1, 24)
    cache = model.encode(audio, use_streaming=True).padding_cache
    with Ops() as ours:
        decoder_of(model)(encoder_of(model)(audio))
        encoder_of(model)(audio, padding_cache=cache)
    with Ops() as theirs:
        encoder_of(original)(audio.double())
    assert "_local_scalar_dense" in theirs.names - ours.names


@not_emulated
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("build", [codecs.mimi, codecs.dac])
def test_weight_norm_follows_its_parameters(build, norm):
    stack = decoder_of(build())
    original = copy.deepcopy(stack)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for module in (*stack.modules(), *original.modules()):
            if isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):
                norm(module)
    assert causal_conv.patch(stack, strict=True) == [""]
    x = input_for(stack, 2, 5)
    for _ in range(2):
        assert stack.is_intact()
        assert_near(stack(x), original(x))
        for module in (stack, original):
            module.zero_grad()
            module(x).square().mean().backward()
            torch.optim.SGD(module.parameters(), lr=0.01).step()


@not_emulated
@torch.no_grad()
def test_changes_after_patch_take_effect():
    model, original = with_original(codecs.dac())
    x = input_for(model.decoder, 1, 90)
    for each in (model, original):  # as Xcodec does, and programs that decode in chunks
        each.decoder.block[0].conv_t1.output_padding = (1,)
        each.decoder.block[1].res_unit2.conv1.padding = (0,)
    assert_near(model.decoder(x), original.decoder(x.double()))
    for each in (model, original):
        each.decoder.block[1].snake1.register_forward_hook(lambda _, __, y: -y)
    assert_near(model.decoder(x), original.decoder(x.double()))


@not_emulated
@pytest.mark.parametrize(
    ("build", "path"),
    [(codecs.mimi, "layers"), (codecs.mimi, "layers.3.block"), (codecs.dac, "block")],
)
@torch.no_grad()
def test_a_hook_runs_on_a_layer_that_was_added_after_patch(build, path):
    stack, original = with_original(decoder_of(build()))
    for each in (stack, original):
        each.get_submodule(path).append(nn.ELU())
        each.get_submodule(path)[-1].register_forward_hook(lambda _, __, y: -y)
    x = input_for(stack, 1, 4)
    assert_near(stack(x), original(x.double()))


@not_emulated
@torch.no_grad()
def test_pickle_compile_and_autocast(device):
    stack = decoder_of(codecs.mimi()).to(device)
    x = input_for(stack, 2, 4)
    expected = stack(x)
    causal_conv.patch(stack)
    loaded = pickle.loads(pickle.dumps(stack))
    assert loaded.is_intact()
    assert_near(loaded(x), expected)
    assert_near(torch.compile(stack, backend="eager", fullgraph=True)(x), expected)
    with torch.autocast(device, torch.bfloat16):
        y = stack(x)
    assert y.dtype is torch.bfloat16
    assert_near(y, expected, 0.05)


@not_emulated
@torch.no_grad()
def test_one_compiled_graph_serves_every_length():
    stack, original = with_original(encoder_of(codecs.mimi()))
    graphs = []
    compiled = torch.compile(stack, backend=lambda g, _: graphs.append(g) or g, dynamic=True)
    for tokens in (50, 51, 64):
        x = input_for(stack, 1, tokens)
        assert_near(compiled(x), original(x.double()))
    assert len(graphs) == 1
    assert "sym_max" not in graphs[0].code


@not_emulated
def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        stack = encoder_of(codecs.mimi(use_causal_conv=False))
    assert causal_conv.patch(stack, strict=True) == [""]


@not_emulated
@pytest.mark.parametrize(
    ("build", "dense", "is_fused"),
    [(codecs.vocoder, False, False), (codecs.vocoder, True, True), (codecs.dac, False, True)],
    ids=["qwen", "qwen-dense", "dac"],
)
@torch.no_grad()
def test_the_vocoder_is_not_fused_around_torchs_product(build, dense, is_fused, monkeypatch):
    stack, original = with_original(decoder_of(build()), dense=dense)
    x, launches = input_for(stack, 2, 6), []
    monkeypatch.setattr(routes, "lacks_fast_product", lambda _: True)
    for name in ("convolve", "activate"):
        route = getattr(routes, name)
        monkeypatch.setattr(
            routes, name, lambda *a, route=route, **k: launches.append(route) or route(*a, **k)
        )
    assert_near(stack(x), original(x.double()))
    assert bool(launches) == is_fused


@not_emulated
@torch.no_grad()
def test_the_vocoder_streams_where_it_is_not_fused(monkeypatch):
    stack, original = with_original(decoder_of(codecs.vocoder()))
    monkeypatch.setattr(routes, "lacks_fast_product", lambda _: True)
    stream, x = causal_conv.Stream(stack, slots=2), input_for(stack, 2, 6)
    y = torch.cat([stream(chunk) for chunk in x.split([1, 3, 2], 2)], 2)
    assert_near(y[:, :, stream.lead_in :], original(x.double()))


@not_emulated
@pytest.mark.parametrize(
    ("is_cuda", "is_hopper", "dtype", "lacks"),
    [
        (False, False, torch.bfloat16, False),
        (True, False, torch.bfloat16, True),
        (True, True, torch.bfloat16, False),
        (True, True, torch.float32, True),  # TF32 is off in this file
    ],
)
def test_which_devices_lack_a_fast_product(is_cuda, is_hopper, dtype, lacks, monkeypatch):
    monkeypatch.setattr(routes, "_has_hopper_kernels", lambda _: is_hopper)
    x = SimpleNamespace(is_cuda=is_cuda, dtype=dtype, get_device=lambda: 0)
    assert routes.lacks_fast_product(x) == lacks


# ---- On the GPU's kernels ----


@pytest.mark.parametrize(
    ("build", "prologues"),
    # Only where a residual needs the raw input, or the layer before is in another module.
    [
        (partial(codecs.mimi, num_filters=16, upsampling_ratios=[2]), 1),
        (partial(codecs.vocoder, upsample_rates=(2,)), 1),
    ],
    ids=["mimi", "qwen"],
)
@torch.no_grad()
def test_a_layer_is_one_op(build, prologues, gpu_kernels, monkeypatch):
    stack, original = with_original(decoder_of(build()), gpu_kernels, dense=True)
    x = input_for(stack, 1, 4).bfloat16()
    original.bfloat16().double()
    stack.bfloat16()
    layers, run_layer = [], causal_conv._dense.ops.run_layer
    monkeypatch.setattr(
        causal_conv._dense.ops, "run_layer", lambda a: layers.append(a) or run_layer(a)
    )
    with kernels_run() as kernels:
        y = stack(x)
    assert kernels
    assert len(layers) == sum(hasattr(m, "transposed") for m in stack.modules())
    assert sum(a.prologue is not None for a in layers) == prologues
    assert_near(y, original(x.cpu().double()), 0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("build", [codecs.mimi, codecs.encodec, codecs.dac, codecs.vocoder])
@torch.no_grad()
def test_no_convolution_waits_for_the_gpu(build, dtype, gpu):
    model, original = with_original(build().to(dtype).float(), gpu, dense=needs_dense(build, gpu))
    for ours, theirs in zip(stacks_of(model.to(dtype)), stacks_of(original), strict=True):
        x = input_for(ours, 2, 25)
        ours(x)
        with codecs.forbid_waiting():
            y = ours(x)
        assert_near(y, theirs(x.cpu().double()), 0.1 if dtype is torch.bfloat16 else 1e-4)
