"""Patched VAEs on the GPU kernels: their results, and the passes that they make over memory."""

from collections import Counter

import pytest
import torch
from support.vaes import build, fresh_pair, round_trip, video

import causal_conv
from causal_conv._dense import routes
from causal_conv._patch.video import attention, shuffles

pytestmark = pytest.mark.usefixtures("without_tf32")

COPIES = ("cat", "constant_pad_nd", "replication_pad3d", "reflection_pad3d", "clone", "_to_copy")


@pytest.mark.parametrize(
    "name",
    ["wan", "ltx2"]
    + [pytest.param(name, marks=pytest.mark.not_emulated) for name in ("wan22", "hunyuan", "ltx")],
)
@torch.no_grad()
def test_blocks_copy_nothing_and_stay_channels_last(gpu_kernels, name):
    vae, patched = fresh_pair(name, gpu_kernels, dense=True)
    x, ops, calls = video(name, gpu_kernels, 5, latent=(2, 2)), Counter(), []
    for block in patched.modules():
        if hasattr(block, "norm1"):
            block.register_forward_hook(lambda _, inputs, y: calls.append((inputs[0], y)))
            block.forward = torch.profiler.record_function("block")(block.forward)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = round_trip(patched, x)
    torch.testing.assert_close(results, round_trip(vae, x), rtol=0, atol=2e-4)

    events = [event for event in profile.events() if event.name == "block"]
    for event in events:
        ops[event.name.rpartition(":")[2]] += 1
        events += event.cpu_children
    assert ops["dense_layer"] >= 2 * len(calls) > 0
    assert not {*COPIES} & {*ops}
    assert all(t.movedim(1, -1).is_contiguous() for call in calls for t in call)
    assert all(result.is_contiguous() for result in results)


@pytest.mark.parametrize("name", ["wan", "hunyuan"])
@pytest.mark.parametrize("patch_first", [True, False])
@torch.no_grad()
def test_a_decoder_that_runs_its_own_code_gives_a_contiguous_clip(gpu_kernels, name, patch_first):
    vae, patched = (build(name).to(gpu_kernels) for _ in range(2))
    if patch_first:
        causal_conv.patch(patched.decoder)
    patched.decoder.norm_out.register_forward_hook(lambda *_: None)
    causal_conv.patch(patched.decoder)
    z = torch.randn(1, 4, 1, 2, 2, device=gpu_kernels)
    result = patched.decode(z).sample
    torch.testing.assert_close(result, vae.decode(z).sample, rtol=0, atol=2e-4)
    assert result.is_contiguous()


def test_gradients_through_our_product(gpu_kernels):
    def gradients(vae):
        loss = vae.decode(z).sample.sin().mean()
        return torch.autograd.grad(loss, [z, *vae.decoder.parameters()])

    vae, patched = fresh_pair("wan", gpu_kernels, dense=True)
    z = torch.randn(1, 4, 2, 1, 2, device=gpu_kernels, requires_grad=True)
    torch.testing.assert_close(gradients(patched), gradients(vae), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["wan", "ltx2"])
@torch.no_grad()
def test_the_route_of_other_gpus(gpu_kernels, name, monkeypatch):
    monkeypatch.setattr(routes, "has_fast_product", lambda _: False)
    (vae, patched), x = fresh_pair(name, gpu_kernels), video(name, gpu_kernels, 5, latent=(2, 2))
    torch.testing.assert_close(round_trip(patched, x), round_trip(vae, x), rtol=0, atol=2e-4)


@pytest.mark.not_emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("wan", {"base_dim": 96, "dim_mult": [1, 2, 4], "z_dim": 16}),
        ("wan22", {"base_dim": 160, "decoder_base_dim": 256}),
        ("hunyuan", {"block_out_channels": (128, 128, 256, 512), "latent_channels": 32}),
        ("ltx", {"block_out_channels": (128, 256), "decoder_block_out_channels": (128, 256)}),
    ],
)
@torch.no_grad()
def test_real_widths_on_tensor_cores(gpu, name, changes, dtype, monkeypatch):
    vae, patched = (vae.type(dtype) for vae in fresh_pair(name, gpu, changes))
    x = video(name, gpu, latent=(5, 7)).to(dtype)
    exact = round_trip(vae.float(), x.float())[1]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    theirs, ours = ((round_trip(v.type(dtype), x)[1] - exact).norm() for v in (vae, patched))
    # cuDNN may keep all of fp32's bits where TF32 is allowed.
    assert ours <= (0.01 * exact.norm() if dtype is torch.float32 else theirs)


@pytest.mark.not_emulated
@pytest.mark.parametrize("keys", [64, 301])
def test_attention_by_products(device, keys, monkeypatch):
    if device == "cpu":  # torch has `out_dtype` on GPUs only
        bmm = torch.bmm
        monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype=None: bmm(a.float(), b.float()))
    elif not routes.has_fast_product(torch.ones(1, device=device).bfloat16()):
        pytest.skip("only Hopper takes this route")
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 1)
    q, k, v = torch.randn(2, keys, 3 * 384, device=device).bfloat16().chunk(3, 2)
    expected = (q.double() @ k.double().mT / 384**0.5).softmax(-1) @ v.double()
    result = attention.attend_by_products(q, k, v)
    torch.testing.assert_close(result.double(), expected, rtol=0.01, atol=0.01)


@pytest.mark.not_emulated
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("stride", [(2, 2, 2), (1, 2, 2)])
@torch.no_grad()
def test_a_large_upsampler_of_ltx_reorders_its_filters(device, stride, residual, monkeypatch):
    from diffusers.models.autoencoders.autoencoder_kl_ltx import LTXVideoUpsampler3d

    layer = LTXVideoUpsampler3d(16, stride, residual=residual, upscale_factor=2).double()
    x, copies, copy = torch.randn(2, 16, 3, 12, 13), [], shuffles.copy
    expected = layer(x.double())
    assert causal_conv.patch(layer.to(device, torch.float32), strict=True)
    monkeypatch.setattr(shuffles, "copy", lambda *pair: copies.append(pair[1]) or copy(*pair))
    torch.testing.assert_close(layer(x.to(device)).cpu().double(), expected, rtol=0, atol=1e-4)
    assert [source.stride(-1) < source.stride(-2) for source in copies] == [True]


@pytest.mark.not_emulated
@pytest.mark.parametrize(("first", "count"), [(0, 16), (8, 8), (4, 8), (0, 12)])
@torch.no_grad()
def test_a_shuffles_copy_keeps_every_bit_at_any_alignment(device, first, count):
    bits = torch.randint(-(2**15), 2**15, (50, 60, 24), dtype=torch.int16, device=device)
    bits[::2, :, 3::4] = 0x7FF1  # the top of a signalling NaN of 64 bits
    part = bits.transpose(0, 1)[..., first : first + count]
    target = torch.empty(part.shape, dtype=torch.bfloat16, device=device)
    assert torch.equal(shuffles.copy(target, part.view(torch.bfloat16)).view(torch.int16), part)


@pytest.mark.not_emulated
@pytest.mark.parametrize("factors", [(1, 2, 2), (2, 2, 2)])
@pytest.mark.parametrize(("before", "after"), [(4, 4), (4, 8), (4, 16), (6, 8), (8, 2)])
def test_shortcuts_of_any_ratio_are_those_of_wan(factors, before, after):
    from diffusers.models.autoencoders.autoencoder_kl_wan import AvgDown3D, DupUp3D

    x = torch.randn(2, before, 2, 4, 6)
    down, up = AvgDown3D(before, after, *factors[:2]), DupUp3D(after, before, *factors[:2])
    means = shuffles.gather_means(shuffles.to_pixels(x), factors, down.group_size)
    torch.testing.assert_close(shuffles.from_pixels(means), down(x))
    expected = shuffles.split(shuffles.to_pixels(up(down(x))), factors)
    torch.testing.assert_close(
        shuffles.spread_repeats(means, factors, up.repeats).expand_as(expected), expected
    )
