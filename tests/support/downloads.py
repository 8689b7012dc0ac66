"""Tiny versions of the checkpoints and the data that the docs' examples load.

`from_pretrained` takes a folder of the given name before it asks the Hub, so the examples run as
they are written.
"""

import json
from pathlib import Path


def _lfm2(folder):
    import tokenizers
    import transformers

    from .models import build

    build("lfm2", "cpu").save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "0", "eos_token": "1"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def _wan(folder):
    import diffusers

    diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1).save_pretrained(f"{folder}/vae")


def _mimi(folder):
    import transformers

    config = transformers.MimiConfig(num_filters=4, num_hidden_layers=1, num_quantizers=2)
    transformers.MimiModel(config).save_pretrained(folder)


CHECKPOINTS = {
    "LiquidAI/LFM2-1.2B": _lfm2,
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _wan,
    "kyutai/mimi": _mimi,
}


def provide(code, monkeypatch):
    """Writes what `code` loads into the working folder, and keeps the libraries off the network."""
    if "from_pretrained" in code:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, write in CHECKPOINTS.items():
        if f'"{name}"' in code:
            write(name)
    if '"train.jsonl"' in code:
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
        lines = [json.dumps({"text": text}) for text in ("5 9 3 7 11", "4 8 21", "6 2 9 30")]
        Path("train.jsonl").write_text("\n".join(lines))
