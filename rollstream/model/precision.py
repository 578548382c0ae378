"""Which number type a model computes in."""

from functools import cache
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM

from rollstream.model.accelerator import allow_tf32, has_bfloat16
from rollstream.model.loading import loading, read_config
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import fetch_model

MOST_FOR_FLOAT32 = 500_000_000
"""In parameters. Up to here 16 bits should save little time, and can lose updates or overflow."""

# Their activations pass 65,504, the largest number of float16.
_OVERFLOWING = ("gemma", "glm4", "plamo", "gpt_oss")


def choose_dtype(recipe: Recipe, *, on_cpu: bool, path: str | None = None) -> torch.dtype:
    """Resolves `model.dtype` for the policy, or for the model at `path`. It asks no device."""
    if recipe.model.dtype != "auto":
        named: torch.dtype = getattr(torch, recipe.model.dtype)
        return named
    if on_cpu:
        return torch.float32
    parameters, architecture = _survey(path or recipe.model.path, recipe.model.trust_remote_code)
    # Servers' attention kernels for a GPU take 16 bits only.
    if parameters <= MOST_FOR_FLOAT32 and not recipe.rollout.on_servers:
        return torch.float32
    return torch.bfloat16 if architecture.startswith(_OVERFLOWING) else torch.float16


def pick_dtype(recipe: Recipe, device: torch.device, path: str | None = None) -> torch.dtype:
    """Resolves `model.dtype` for a device that is at hand, which must have that type.

    Where `auto` comes to float32 on a GPU, this turns TF32 on. A recipe that names float32 gets all
    of its bits.
    """
    dtype = choose_dtype(recipe, on_cpu=device.type == "cpu", path=path)
    if dtype == torch.bfloat16 and not has_bfloat16(device):
        needs = "" if recipe.model.dtype != "auto" else ", and this model overflows in float16"
        other = "float32" if needs else "float16"
        raise InputError(f"this GPU has no bfloat16{needs}: set model.dtype={other}")
    if recipe.model.dtype == "auto" and dtype == torch.float32 and device.type != "cpu":
        allow_tf32()
    return dtype


@cache
def _survey(path: str, trusted: bool) -> tuple[int, str]:
    """How many parameters it has, and its architecture."""
    folder = fetch_model(path, weights=False)
    with loading(folder), torch.device("meta"):
        config = read_config(folder, trusted)
        own = trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        kind: Any = AutoModelForCausalLM if own else AutoModel
        model = kind.from_config(config, trust_remote_code=trusted)
    return sum(each.numel() for each in model.parameters()), model.config.model_type
