"""Refusing adapters that a run could not train or serve, from configs alone. It imports torch."""

from pathlib import Path

import torch

from rollstream.engines.sglang.lora import server_flags
from rollstream.model.precision import choose_dtype
from rollstream.model.quantization import require_quantizable
from rollstream.planning.checks.layout import trained_models
from rollstream.schemas.recipe import Recipe


def require_adapters(recipe: Recipe, model: Path) -> None:
    if recipe.lora and recipe.lora.quantize:
        for each in trained_models(recipe).values():
            require_quantizable(each)
    # An attached server is asked what it can do, by its follower.
    if recipe.rollout.engine == "sglang" and not (recipe.sglang.urls or recipe.offline):
        on_cpu = _samples_on_cpu(recipe)
        server_flags(recipe, model, choose_dtype(recipe, on_cpu=on_cpu), on_cpu=on_cpu)


def _samples_on_cpu(recipe: Recipe) -> bool:
    """A scheduler's hosts are taken to have GPUs, whatever this one has."""
    if recipe.model.device == "auto" and recipe.scheduler.type == "local":
        return not torch.accelerator.is_available()
    return recipe.model.device == "cpu"
