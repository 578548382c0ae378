"""Validates a recipe as `up` would, and describes the run without starting it."""

from collections.abc import Iterator
from pathlib import Path

from rollstream.events import Notify
from rollstream.planning.checks.cluster import check_cluster
from rollstream.planning.checks.drivers import require_usable_gpus
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.planning.checks.preflight import check_synthesis, read_inputs
from rollstream.planning.checks.prompts import describe_prompts
from rollstream.planning.checks.user_code import check_user_code
from rollstream.planning.memory.fitting import fit, longest_rollout
from rollstream.planning.memory.machine import Machine
from rollstream.planning.summary import describe_synthesis, describe_training
from rollstream.roles import local_roles
from rollstream.runtime.launcher import Launcher
from rollstream.runtime.resume import with_begun_defaults
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import fetch_model


def check_recipe(recipe: Recipe, notify: Notify) -> Iterator[tuple[str, str]]:
    """Yields each label and text of the plan once it is known, since a later check may raise."""
    recipe = with_begun_defaults(recipe)
    if recipe.synth:
        check_synthesis(recipe, notify)
        yield from describe_synthesis(recipe, recipe.synth).items()
    else:
        yield from _check_training(recipe, notify)
    yield from check_cluster(recipe, notify)


def _check_training(recipe: Recipe, notify: Notify) -> Iterator[tuple[str, str]]:
    inputs = read_inputs(recipe, notify)
    recipe = complete_lora(recipe, inputs.tasks)
    check_user_code(recipe)
    for model in recipe.model_paths:
        if Path(model).is_dir():
            fetch_model(model)
    require_usable_gpus(recipe, local_roles(recipe))
    from rollstream.planning.checks.models import require_loadable  # imports torch

    require_loadable(recipe)
    plan = describe_training(recipe, inputs)
    prompts, longest = describe_prompts(recipe, inputs)
    yield from (plan | prompts).items()
    found = fit(recipe, longest_rollout(recipe, inputs, longest), Machine.here(recipe))
    yield from (("memory", line) for line in found.lines)
    if found.chosen:
        yield "chosen", found.chosen
    for warning in found.warnings:
        notify(f"warning: {warning}")
    found.require_room()
    yield from (("placement", line) for line in Launcher(found.recipe).placement())
