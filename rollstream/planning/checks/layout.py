"""Refusing a layout that a model cannot take, from its config alone. It imports torch."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from transformers import PreTrainedModel

from rollstream.model.adapters import head_of
from rollstream.model.loading import Head
from rollstream.model.skeleton import require_shareable, skeleton
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.training import ParallelSettings
from rollstream.text.model_files import fetch_model


def skeleton_of(
    path: str, head: Head = "tokens", images: bool = False, trusted: bool = False
) -> PreTrainedModel:
    return _skeleton(fetch_model(path, weights=False), head, images, trusted)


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
    """The frozen ones on the trainer's ranks. One that has both jobs is held once."""
    jobs = {path: f.removesuffix("_logprobs") for f, path in recipe.frozen_in_trainer.items()}
    images, trusted = recipe.model.images, recipe.model.trust_remote_code
    return {job: skeleton_of(path, images=images, trusted=trusted) for path, job in jobs.items()}


def faults(recipe: Recipe, parallel: ParallelSettings) -> Iterator[str]:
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


@cache
def _skeleton(folder: Path, head: Head, images: bool, trusted: bool) -> PreTrainedModel:
    return skeleton(folder, torch.bfloat16, head, images, trusted)
