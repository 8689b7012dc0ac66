"""Small transformers models with random weights, and what a user would observe of them."""

import importlib.util
import io
import itertools
import sys

import pytest
import torch
import transformers
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import hub_kernels

import causal_conv

from .stand_in import importable

_IMPORTS = itertools.count()
_COMMON = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
_EXPERTS = {
    "experts_implementation": "eager",
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 16}
_LFM2 = {**_ATTENTION, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_HYBRID = {**_ATTENTION, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = {
    **_HYBRID,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_LATENT_ATTENTION = {
    **_HYBRID,
    "num_key_value_heads": 2,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    "mlp_layer_types": ["dense", "dense"],
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
_INKLING2 = {
    **_ATTENTION,
    "layer_types": ["hybrid_sliding", "hybrid"],
    "head_dim": 16,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 16,
    "unpadded_vocab_size": 64,
    "experts_implementation": "eager",
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
# The oldest release that we support lacks these.
_RECENT = {"lfm3", "bailing_hybrid", "inkling2", "inkling2_loop", "liquid_codec", "lara_mini"}
_RECENT |= {"qwen4", "qwen4_moe"}

# folder in transformers.models: (prefix of its classes, configuration)
FAMILIES = {
    "mamba": ("Mamba", {"state_size": 4}),
    "mamba2": (
        "Mamba2",
        {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    ),
    "bamba": ("Bamba", {**_ATTENTION, **_MAMBA2, "attn_layer_indices": [1]}),
    "falcon_h1": ("FalconH1", {**_ATTENTION, **_MAMBA2, "mamba_d_ssm": 64}),
    "granitemoehybrid": ("GraniteMoeHybrid", {**_HYBRID, **_MAMBA2, "num_local_experts": 0}),
    "nemotron_h": (
        "NemotronH",
        {
            **_ATTENTION,
            "layers_block_type": ["linear_attention", "full_attention"],
            "head_dim": 16,
            "ssm_state_size": 8,
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "n_groups": 1,
            "chunk_size": 8,
        },
    ),
    "inkling2": ("Inkling2", _INKLING2),
    "inkling2_loop": (
        "Inkling2Loop",
        {
            **_INKLING2,
            "num_hidden_layers": 4,
            "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid"],
            "loop_layer_index_start": 1,
            "loop_layer_index_end": 3,
            "loop_num_passes": 2,
            "n_layers_per_attn_res_block": 1,
        },
    ),
    "lfm2": ("Lfm2", {**_LFM2, "conv_bias": True, "block_multiple_of": 8}),
    "lfm2_moe": ("Lfm2Moe", {**_LFM2, **_EXPERTS, "num_dense_layers": 3}),
    "lfm3": ("Lfm3", {**_LFM2, "head_dim": 16}),
    "qwen3_5": ("Qwen3_5", _DELTA_NET),
    "qwen3_5_moe": ("Qwen3_5Moe", {**_DELTA_NET, **_SHARED_EXPERT}),
    "qwen3_next": ("Qwen3Next", {**_DELTA_NET, "mlp_only_layers": [0, 1]}),
    "qwen4": ("Qwen4", _DELTA_NET),
    "lara_mini": ("LaraMini", {**_DELTA_NET, **_SHARED_EXPERT}),
    "olmo_hybrid": ("OlmoHybrid", _DELTA_NET),
    "kimi_linear": (
        "KimiLinear",
        {**_LATENT_ATTENTION, "linear_num_heads": 2, "linear_head_dim": 8},
    ),
    "bailing_hybrid": ("BailingHybrid", {**_LATENT_ATTENTION, "head_dim": 8}),
    "qwen4_exp": (
        "Qwen4Exp",
        {
            **_DELTA_NET,
            **_SHARED_EXPERT,
            "eos_token_id": 1,
            "hc_count": 2,
            "hc_lowrank": 4,
            "ple_layer_ids": [1],
            "ple_embed_dim": 16,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 50,
            "split_ngram_parts": 1,
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 16,
            "indexer_budget": 64,
            "indexer_compress_ratio": 2,
        },
    ),
    "inkling": (
        "Inkling",
        {
            **_ATTENTION,
            "num_hidden_layers": 1,
            "layer_types": ["hybrid"],
            "mlp_layer_types": ["dense"],
            "num_key_value_heads": 2,
            "head_dim": 16,
            "rel_extent": 32,
            "use_cache": True,
        },
    ),
}


def modeling(family):
    """A family's Python module. One that has gone missing is an error."""
    if family in _RECENT and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this release may be older than the family")
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def import_afresh(family, with_compat):
    """A fresh import of a model's file, since that is when transformers binds its kernels."""
    original = importlib.util.find_spec(f"transformers.models.{family}.modeling_{family}")
    spec = importlib.util.spec_from_file_location(
        f"{original.name}_{next(_IMPORTS)}", original.origin
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with importable(with_compat), pytest.MonkeyPatch.context() as patch:
        # Recent releases send this package only GPU tensors, as the original takes no others.
        devices = getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
        patch.setitem(devices, "causal_conv1d", ("cpu", "cuda"))
        spec.loader.exec_module(module)
    return module


def build(family, device, classes=None, **changes):
    """The same weights at every call. `classes` is the module to take the model's class from."""
    prefix, options = FAMILIES[family]
    model_class = getattr(classes or modeling(family), f"{prefix}ForCausalLM")
    config_class = getattr(transformers, f"{prefix}TextConfig", None) or model_class.config_class
    config = config_class(**{**_COMMON, **_TOKENS, **options, **changes}, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = model_class(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("conv.bias", "conv1d.bias", "conv1d.weight")):
            torch.nn.init.normal_(parameter, std=0.3)  # zeros would hide one that is left out
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -3, -1)  # a slow decay, so that the state matters
    return model.to(device)


def pair(family, device, classes=None, **changes):
    """A model, and its twin after `patch`."""
    plain, patched = (build(family, device, classes, **changes) for _ in range(2))
    assert causal_conv.patch(patched)
    return plain, patched


def first_mixer(model):
    """The first layer that holds a short convolution."""
    return next(
        module
        for module in model.modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    )


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def tokens(model, batch=2, seqlen=13):
    generator = torch.Generator().manual_seed(seqlen)
    return torch.randint(2, 64, (batch, seqlen), generator=generator).to(model.device)


def train(model, **keywords):
    """The loss and the gradients of one step."""
    ids = tokens(model)
    model.train().zero_grad()
    loss = model(ids, labels=ids, **keywords).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def generate(model, seqlen=7, **keywords):
    """The tokens and the logits of cached generation, with one prompt padded on the left."""
    ids = tokens(model, seqlen=seqlen)
    mask = torch.ones_like(ids)
    mask[1, : seqlen // 3] = 0
    result = model.eval().generate(
        ids,
        attention_mask=mask,
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **keywords,
    )
    return {"tokens": result.sequences, "logits": torch.stack(result.logits)}


def assert_agree(got, expected, tolerance=2e-4):
    """Tokens are equal, and floats are close on the scale of their tensor."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        allowed = tolerance * value.abs().max().item() if value.is_floating_point() else 0
        torch.testing.assert_close(
            got[name], value, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}"
        )


class OpsRun(TorchDispatchMode):
    """Lists our causal ops that ran, as `causal_`, `gated_`, `split_` or `heads_` and their job."""

    def __init__(self):
        super().__init__()
        self.names, self.others = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        namespace, _, name = op.name().partition("::")
        result = op(*args, **(kwargs or {}))
        if namespace != "causal_conv":
            self.others.append((name, result))
        elif name.startswith(("causal_", "split_", "heads_")):
            given = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
            self.names.append(name.replace("causal_", "gated_") if given.get("gated") else name)
        return result
