"""Models of four layers with random weights, saved as vLLM loads them."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 512
DRAFTERS = {"lfm2": "ngram", "qwen3_5_text": "mtp", "nemotron_h": "ngram"}


def _config(name: str, hidden: int) -> Any:
    heads = hidden // 128
    own: dict[str, dict[str, Any]] = {
        "lfm2": {
            "layer_types": ["conv", "conv", "full_attention", "conv"],
            "num_hidden_layers": 4,
            "conv_dim": hidden,  # Only vLLM reads this and the next.
            "block_dim": hidden,
        },
        "qwen3_5_text": {
            "layer_types": [*["linear_attention"] * 3, "full_attention"],
            "num_hidden_layers": 4,
            "mtp_num_hidden_layers": 1,
            "head_dim": 128,
            "linear_num_key_heads": heads,
            "linear_num_value_heads": heads,
        },
        "nemotron_h": {
            "hybrid_override_pattern": "M*M-",
            "head_dim": 128,
            "mamba_num_heads": 4 * heads,
            "n_groups": 2,
        },
    }
    return transformers.AutoConfig.for_model(
        name, vocab_size=VOCABULARY, hidden_size=hidden, intermediate_size=2 * hidden,
        num_attention_heads=heads, num_key_value_heads=heads, **own[name],
    )  # fmt: skip


def _mtp_weights(model: Any) -> dict[str, torch.Tensor]:
    """Transformers has no MTP layer, so we make one of the model's attention layer."""
    hidden, layer = model.config.hidden_size, model.model.layers[-1]
    weights = {f"mtp.layers.0.{key}": value for key, value in layer.state_dict().items()}
    weights["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden) / (2 * hidden) ** 0.5
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        weights[f"mtp.{norm}.weight"] = torch.zeros(hidden)  # Qwen's norms add 1 to it.
    return weights


@torch.no_grad()
def save(name: str, hidden: int, folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(_config(name, hidden))
    # At transformers' own scales, a wrong convolution would hardly show in the output.
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.5 if weight.dim() == 3 else weight.shape[1] ** -0.5)
    # Four tokens win nearly always, so that drafts get accepted. The other rows cannot be zero,
    # since LFM2's are its embedding too.
    rows = model.get_output_embeddings().weight
    rows[2:4] = -rows[:2]
    rows[4:] *= 0.05
    model.save_pretrained(folder)
    if DRAFTERS[name] == "mtp":
        save_file(_mtp_weights(model), folder / "mtp.safetensors")
