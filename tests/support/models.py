"""Small transformers models with random weights, and what a user would observe of them."""

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

_COMMON = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_LFM2 = {**_ATTENTION, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}

# folder in transformers.models: (prefix of its classes, configuration)
FAMILIES = {
    "mamba": ("Mamba", {"state_size": 4}),
    "mamba2": (
        "Mamba2",
        {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    ),
    "lfm2": ("Lfm2", {**_LFM2, "conv_bias": True, "block_multiple_of": 8}),
    "lfm2_moe": ("Lfm2Moe", {**_LFM2, **_EXPERTS, "num_dense_layers": 3}),
    "qwen3_next": (
        "Qwen3Next",
        {
            **_ATTENTION,
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"],
            "mlp_only_layers": [0, 1],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
    ),
}


def build(family, device, classes=transformers):
    """The same weights at every call. `classes` is the module to take the model's class from."""
    prefix, options = FAMILIES[family]
    config = getattr(transformers, f"{prefix}Config")(
        **{**_COMMON, **_TOKENS, **options}, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model = getattr(classes, f"{prefix}ForCausalLM")(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d) and module.bias is not None:
            torch.nn.init.normal_(module.bias, std=0.3)  # zeros would hide a bias left out
    return model.to(device)


def tokens(model, batch=2, seqlen=13):
    generator = torch.Generator().manual_seed(seqlen)
    return torch.randint(2, 64, (batch, seqlen), generator=generator).to(model.device)


def train(model, **keywords):
    """The loss and the gradients of one step."""
    ids = tokens(model)
    model.train().zero_grad()
    loss = model(ids, labels=ids, **keywords).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters()}}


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
    """Lists the causal ops that ran, with the gate fused or without."""

    def __init__(self, gated=False):
        super().__init__()
        self.gated, self.names = gated, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().startswith("causal_conv::causal_"):
            position = [argument.name for argument in op._schema.arguments].index("gated")
            if args[position] == self.gated:
                self.names.append(op.name().removeprefix("causal_conv::"))
        return op(*args, **(kwargs or {}))
