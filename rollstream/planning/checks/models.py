"""Refuses a model, a layout or adapters that a run could not load, train or serve.

It builds the models from their configs, and reads no weights. Importing it imports torch.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from transformers import PreTrainedModel

from rollstream.engines.sglang import lora as sglang_lora
from rollstream.engines.vllm import lora as vllm_lora
from rollstream.model.adapters import add_adapters, head_of
from rollstream.model.loading import Head, check_files, require_whole
from rollstream.model.precision import choose_dtype
from rollstream.model.quantization import require_bitsandbytes, require_quantizable
from rollstream.model.saved_adapter import add_saved_adapter
from rollstream.model.skeleton import require_shareable, skeleton
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.training import ParallelSettings
from rollstream.text.adapter_folder import adapter_in
from rollstream.text.model_files import fetch_model, stored_quantization
from rollstream.text.model_folder import what_is_missing

_cached_skeleton = cache(skeleton)


def skeleton_of(
    path: str, head: Head = "tokens", images: bool = False, trusted: bool = False
) -> PreTrainedModel:
    return _cached_skeleton(fetch_model(path, weights=False), torch.bfloat16, head, images, trusted)


def trained_models(recipe: Recipe) -> dict[str, PreTrainedModel]:
    trusted = recipe.model.trust_remote_code
    models = {
        "policy": skeleton_of(recipe.model.path, head_of(recipe), recipe.model.images, trusted)
    }
    if recipe.critic:
        path = recipe.critic.path or recipe.model.path
        models["critic"] = skeleton_of(path, head_of(recipe, critic=True), trusted=trusted)
    return models


def sharded_models(recipe: Recipe) -> dict[str, PreTrainedModel]:
    """The frozen models on the trainer's ranks, by job. One that has both jobs is held once."""
    jobs = {path: f.removesuffix("_logprobs") for f, path in recipe.frozen_in_trainer.items()}
    images, trusted = recipe.model.images, recipe.model.trust_remote_code
    return {job: skeleton_of(path, images=images, trusted=trusted) for path, job in jobs.items()}


def faults(recipe: Recipe, parallel: ParallelSettings) -> Iterator[str]:
    """Why the recipe's models cannot be split among ranks in that way."""
    from rollstream.trainer.backends.mesh.rules import (  # slow to import
        layout_faults,
        routing_faults,
    )

    models = trained_models(recipe) | sharded_models(recipe)
    yield from routing_faults(models["policy"], recipe)
    for job, model in models.items():
        for fault in layout_faults(model, parallel):
            yield fault if job == "policy" else f"{fault} (it is the {job})"


def require_layout(recipe: Recipe) -> None:
    for fault in faults(recipe, recipe.train.parallel):
        raise InputError(fault)
    on_mesh = [*recipe.frozen_in_trainer.values()]
    if recipe.train.parallel.in_use:
        on_mesh += filter(None, [recipe.model.path, recipe.critic.path if recipe.critic else None])
    for path in on_mesh:
        require_shareable(fetch_model(path, weights=False))


def require_adapters(recipe: Recipe, model: Path) -> None:
    """Refuses LoRA settings that the model cannot take, or that its servers could not serve."""
    if recipe.lora and recipe.lora.quantize:
        for each in trained_models(recipe).values():
            require_quantizable(each)
    # An attached server is asked what it can do, by its follower.
    if recipe.rollout.on_servers and not (recipe.servers.urls or recipe.offline):
        on_cpu = _samples_on_cpu(recipe)
        lora = vllm_lora if recipe.rollout.engine == "vllm" else sglang_lora
        lora.server_flags(recipe, model, choose_dtype(recipe, on_cpu=on_cpu), on_cpu=on_cpu)


def _samples_on_cpu(recipe: Recipe) -> bool:
    # A scheduler's hosts are taken to have GPUs, whatever this one has.
    if recipe.model.device == "auto" and recipe.scheduler.type == "local":
        return not torch.accelerator.is_available()
    return recipe.model.device == "cpu"


def require_loadable(recipe: Recipe) -> None:
    """Builds each of the run's models from its config, with its adapters."""
    scalar = (recipe.reward.model, recipe.critic and recipe.critic.path)
    for path in recipe.model_paths:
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
