"""Refusing a model that a role could not load, without reading its weights. It imports torch."""

import torch

from rollstream.model.adapters import add_adapters, head_of
from rollstream.model.loading import Head, check_files, require_whole
from rollstream.model.quantization import require_bitsandbytes
from rollstream.model.saved_adapter import add_saved_adapter
from rollstream.model.skeleton import skeleton
from rollstream.planning.checks.preflight import model_paths
from rollstream.schemas.recipe import Recipe
from rollstream.text.adapter_folder import adapter_in
from rollstream.text.model_files import fetch_model, stored_quantization
from rollstream.text.model_folder import what_is_missing


def require_loadable(recipe: Recipe) -> None:
    """Builds each of the run's models from its config, with its adapters."""
    scalar = (recipe.reward.model, recipe.critic and recipe.critic.path)
    for path in model_paths(recipe):
        is_policy, folder = path == recipe.model.path, fetch_model(path, weights=False)
        head: Head = "scalar or new" if path in scalar else "tokens"
        head = head_of(recipe) if is_policy else head
        images = recipe.model.images and (is_policy or path in recipe.frozen_paths.values())
        if stored_quantization(folder) == "4-bit":
            require_bitsandbytes(f"the 4-bit model {path}")
        model = skeleton(folder, torch.float32, head, images, recipe.model.trust_remote_code)
        require_whole(model, folder, head, set(), set(), set())
        if not what_is_missing(folder, weights=True):
            check_files(folder)
        if adapter := adapter_in(folder):
            add_saved_adapter(model, adapter)
        elif is_policy and recipe.lora:
            add_adapters(model, recipe, head, folder)
