"""Writes the file beside it: patched language models, as commit 420e131 pickled them.

It comes from a build of that commit, with torch 2.11 and transformers 5.17. Never write it again
with a later build.

    PYTHONPATH=RELEASE:RELEASE/tests python tests/released/420e131/generate.py
"""

from pathlib import Path

import torch
from support.models import build, first_mixer

import causal_conv

SMALL = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16}
BATCH = {
    "input_ids": torch.tensor([[5, 9, 3, 7, 4, 8, 6]]),
    "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2]]),
    "use_cache": False,
}


@torch.no_grad()
def main():
    """Stores name: (module, keywords, result)."""
    stored = {}
    for family in ("lfm2", "qwen3_5", "inkling"):
        model = build(family, "cpu", **SMALL).eval()
        assert causal_conv.patch(model)
        stored[family] = model, BATCH, model(**BATCH).logits
    for family in ("qwen3_next", "olmo_hybrid", "kimi_linear"):
        layer, hidden = first_mixer(build(family, "cpu", **SMALL)), torch.randn(2, 5, 8)
        assert causal_conv.patch(layer)
        stored[family] = layer, {"hidden_states": hidden}, layer(hidden)
    torch.save(stored, Path(__file__).with_name("language_models.pt"))


if __name__ == "__main__":
    main()
