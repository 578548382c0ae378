"""Published models' architectures at their true sizes, with random weights."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size")
_KEYS += ("num_attention_heads", "num_key_value_heads", "head_dim")
_SIZES = {
    "Qwen2.5-1.5B": ("qwen2", 28, 1536, 8960, 12, 2, 128),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128),
    "Qwen3-4B": ("qwen3", 36, 2560, 9728, 32, 8, 128),
}
_TINY = (2, 64, 64, 4, 2, 16)


def config_of(name: str, tiny: bool = False) -> PretrainedConfig:
    kind, *sizes = _SIZES[name]
    return AutoConfig.for_model(
        kind,
        **dict(zip(_KEYS, _TINY if tiny else sizes, strict=True)),
        vocab_size=256 if tiny else 151_936,
        max_position_embeddings=32_768,
        tie_word_embeddings=True,
    )


def random_model(name: str, tiny: bool, under: Path, device: torch.device) -> Path:
    """Its folder, which is written once. A GPU draws the weights far sooner than a CPU."""
    if not (folder := under / name).exists():
        torch.manual_seed(0)
        with device:
            model = AutoModelForCausalLM.from_config(config_of(name, tiny), dtype=torch.bfloat16)
        # save_pretrained would import DeepSpeed, before the ranks have told it the device.
        model.config.save_pretrained(under / "partial")
        weights = {name: each.detach().cpu() for name, each in model.named_parameters()}
        save_file(weights, under / "partial/model.safetensors", {"format": "pt"})
        (under / "partial").rename(folder)
    return folder
