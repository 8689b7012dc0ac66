"""Patched VAEs of diffusers against their unpatched selves."""

import copy
import json
import pickle

import diffusers
import pytest
import torch
from support.vaes import VAES, build, fresh_pair, pair, round_trip, video

import causal_conv
from causal_conv._patch.adapter import Adapter

pytestmark = [pytest.mark.not_emulated, pytest.mark.usefixtures("without_tf32")]

every_vae = pytest.mark.parametrize("name", VAES)
each_family = pytest.mark.parametrize("name", ["wan", "hunyuan", "ltx2"])


def assert_close(results, expected, share=2e-4):
    for mine, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=share * theirs.abs().max().item())


@torch.no_grad()
def assert_same(vae, patched, x):
    results = round_trip(patched, x)
    assert_close(results, round_trip(vae, x))
    return results


def fused_names(vae):
    return [name for name, module in vae.named_modules() if isinstance(module, Adapter)]


@every_vae
@pytest.mark.parametrize(("frames", "batch", "latent"), [(9, 1, (2, 3)), (1, 2, (3, 5))])
def test_clips_and_images(device, name, frames, batch, latent):
    batch = 1 if name == "hunyuan" else batch  # diffusers' mask fits one sample only
    results = assert_same(*pair(name, device), video(name, device, frames, batch, latent))
    assert all(result.is_contiguous() for result in results)


@every_vae
def test_the_samples_of_a_batch_stay_apart(device, name):
    (vae, patched), x = pair(name, device), video(name, device, 5, batch=2)
    with torch.no_grad():
        samples = [round_trip(vae, sample) for sample in x.split(1)]
        assert_close(round_trip(patched, x), map(torch.cat, zip(*samples, strict=True)))


@pytest.mark.parametrize("name", ["wan", "qwen-image"])
def test_sizes_that_the_strides_do_not_divide(device, name):
    assert_same(*pair(name, device), torch.randn(1, 3, 7, 13, 11, device=device))


@every_vae
def test_no_convolution_of_several_taps_is_left_to_its_module(name):
    _, patched = pair(name, "cpu")
    called = []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m))
    with hook, torch.no_grad():
        round_trip(patched, video(name, "cpu", 5))
    convs = [m for m in called if isinstance(m, (torch.nn.Conv2d, torch.nn.Conv3d))]
    assert any(isinstance(module, Adapter) for module in called)
    assert all(max(conv.kernel_size) == 1 for conv in convs)


@pytest.mark.parametrize("name", ["wan", "wan22", "qwen-image", "hunyuan", "ltx", "ltx2"])
def test_tiling_and_slicing(device, name):
    vaes, unit = fresh_pair(name, device), VAES[name][2]
    tiles = dict.fromkeys(("tile_sample_min_height", "tile_sample_min_width"), 4 * unit)
    if name == "hunyuan":
        tiles |= dict.fromkeys(("tile_latent_min_height", "tile_latent_min_width"), 4)
    else:
        tiles |= dict.fromkeys(("tile_sample_stride_height", "tile_sample_stride_width"), 3 * unit)
    for vae in vaes:
        vae.enable_slicing()
        vae.enable_tiling(**tiles)
    assert_same(*vaes, video(name, device, 5, batch=2, latent=(2, 5)))


@every_vae
def test_gradients(device, name):
    def gradients(vae):
        loss = sum(result.sin().sum() for result in round_trip(vae, x))
        # Softmax cancels the keys' bias, so its gradient is rounding noise.
        weights = [p for key, p in vae.named_parameters() if not key.endswith("to_k.bias")]
        return torch.autograd.grad(loss, [x, *weights], materialize_grads=True)

    (vae, patched), x = pair(name, device), video(name, device, 5).requires_grad_()
    assert_close(gradients(patched), gradients(vae), share=2e-3)


@pytest.mark.parametrize("name", ["hunyuan", "ltx2"])
def test_checkpointing_still_saves_memory(device, name):
    def step():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(0) or t, lambda t: t):
            loss = round_trip(patched, x)[1].sum()
        return torch.autograd.grad(loss, x), len(saved)

    patched, x = build(name).to(device), video(name, device, 5).requires_grad_()
    patched.enable_gradient_checkpointing()
    causal_conv.patch(patched, strict=True)
    gradient, few = step()
    patched.disable_gradient_checkpointing()
    expected, many = step()
    assert_close(gradient, expected)
    assert few < many / 2


def test_dropout_applies_in_training(device):
    # A GPU draws its mask in the order of memory, so only this rate suits two layouts.
    vaes = [vae.train() for vae in fresh_pair("wan", device, {"dropout": 1.0})]
    assert_same(*vaes, video("wan", device))


@each_family
def test_weights_may_change_after_patch(device, name):
    (vae, patched), x = fresh_pair(name, device), video(name, device, 5)
    before = assert_same(vae, patched, x)
    for weight in vae.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.02)
    patched.load_state_dict(vae.state_dict())
    assert not torch.allclose(assert_same(vae, patched, x)[1], before[1], atol=1e-3)


def test_a_block_may_run_its_own_code_for_some_chunks(device):
    (vae, patched), x = fresh_pair("wan", device), video("wan", device, 13)
    leaves = [module for module in patched.decoder.modules() if not [*module.children()]]
    hooks, seen = [], []

    def toggle(*_):
        if hooks:
            while hooks:
                hooks.pop().remove()
        else:
            hooks.extend(leaf.register_forward_hook(lambda *_: seen.append(0)) for leaf in leaves)

    patched.decoder.register_forward_pre_hook(toggle)
    assert assert_same(vae, patched, x)[1].is_contiguous()
    assert seen


def offload(vae, kind, device):
    if kind == "sequential":
        return pytest.importorskip("accelerate").cpu_offload(vae, device)
    if kind == "model":
        return pytest.importorskip("accelerate").cpu_offload_with_hook(vae, device)
    options = {"offload_type": kind, "num_blocks_per_group": 1}
    return diffusers.hooks.apply_group_offloading(vae, torch.device(device), **options)


@pytest.mark.parametrize("name", ["wan", "hunyuan"])
@pytest.mark.parametrize("kind", ["model", "sequential", "block_level", "leaf_level"])
@pytest.mark.parametrize("patch_first", [True, False])
def test_offloading(device, name, kind, patch_first):
    patched = build(name)
    if patch_first:
        causal_conv.patch(patched)
    offload(patched, kind, device)
    causal_conv.patch(patched)
    x = video(name, device, 5)
    with torch.no_grad():
        result = patched(x).sample
        assert_close([result], [pair(name, device)[0](x).sample])
    assert result.is_contiguous()
    assert fused_names(patched) or kind in ("sequential", "leaf_level")


@each_family
def test_compiling(device, name):
    torch.compiler.reset()
    vae, patched = fresh_pair(name, device)
    # The flags of Hunyuan's upsamplers are numpy's, which break diffusers' own graph too.
    part = patched.decoder.mid_block if name == "hunyuan" else patched.decoder
    part.compile(backend="eager", fullgraph=True)
    assert_same(vae, patched, video(name, device, 1))


def test_a_block_under_inductor(gpu):
    vae, patched = fresh_pair("wan", gpu)
    patched.decoder.up_blocks[1].resnets[0].compile(fullgraph=True)
    assert_same(vae, patched, video("wan", gpu, 5))


@each_family
def test_pickling_and_unpatch(device, name):
    (vae, patched), x = pair(name, device), video(name, device, 5)
    loaded = pickle.loads(pickle.dumps(patched))
    assert fused_names(loaded) == fused_names(patched)
    assert_same(vae, loaded, x)
    causal_conv.unpatch(loaded)
    assert [*map(type, loaded.modules())] == [*map(type, vae.modules())]
    assert_same(vae, loaded, x)


def test_a_pipeline_gives_the_same_frames(device):
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8}
    transformer = diffusers.WanTransformer3DModel(
        **sizes, in_channels=4, out_channels=4, num_layers=1
    )
    vae = build("wan", latents_mean=[0.1] * 4, latents_std=[2.0] * 4)
    parts = {"tokenizer": None, "text_encoder": None, "transformer": transformer, "vae": vae}
    pipe = diffusers.WanPipeline(**parts, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    request = {"height": 16, "width": 16, "num_frames": 9, "num_inference_steps": 1}
    request |= {"prompt_embeds": torch.randn(1, 2, 8, device=device), "guidance_scale": 1}

    def frames():
        return pipe(**request, generator=torch.Generator().manual_seed(0), output_type="pt").frames

    pipe.to(device)
    expected = frames()
    assert "decoder" in causal_conv.patch(pipe.vae)
    assert_close([frames()], [expected])


def test_a_saved_model_is_diffusers_own(tmp_path):
    vae, patched = pair("wan", "cpu")
    patched.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == "AutoencoderKLWan"
    assert_same(vae, type(vae).from_pretrained(tmp_path), video("wan", "cpu", 1))


@pytest.mark.parametrize("name", ["wan", "wan22", "hunyuan", "ltx", "ltx2"])
def test_bfloat16_is_no_further_from_fp32_than_unpatched(device, name):
    vaes = [vae.bfloat16() for vae in fresh_pair(name, device)]
    x = video(name, device, 5, latent=(3, 4) if device == "cpu" else (12, 16)).bfloat16()
    with torch.no_grad():
        exact = round_trip(copy.deepcopy(vaes[0]).float(), x.float())[1]
        theirs, ours = ((round_trip(vae, x)[1] - exact).abs().mean() for vae in vaes)
    assert ours <= theirs


@each_family
def test_autocast(device, name):
    (vae, patched), x = pair(name, device), video(name, device, 5)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert_close(round_trip(patched, x), round_trip(vae, x), share=0.2)


@torch.no_grad()
def test_a_seed_gives_the_same_noise_under_autocast(device):
    """The block's input is in fp32, and its convolutions' results are not."""
    blocks = [vae.decoder.mid_block.resnets[0] for vae in pair("ltx-0.9.5", device)]
    channels = len(blocks[0].per_channel_scale2)
    x, temb = torch.randn(1, channels, 2, 6, 6), torch.randn(1, 4 * channels, 1, 1, 1)
    results = []
    for block in blocks:
        generator = torch.Generator(device).manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            results.append(block(x.to(device), temb.to(device), generator))
    torch.testing.assert_close(*results, rtol=0, atol=0.1)


@pytest.mark.parametrize("kind", ["Wan", "QwenImage", "HunyuanVideo15", "LTXVideo"])
def test_the_released_sizes_are_fused_whole(kind):
    with torch.device("meta"):
        vae = getattr(diffusers, f"AutoencoderKL{kind}")()
    changed = causal_conv.patch(vae, strict=True)
    blocks = [name for name, module in vae.named_modules() if hasattr(module, "norm1")]
    assert {"decoder", *blocks} <= set(changed)


def test_a_vae_with_group_norms_is_none_of_ours():
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLHunyuanVideo()
    causal_conv.patch(vae, strict=True)
    assert not fused_names(vae)
