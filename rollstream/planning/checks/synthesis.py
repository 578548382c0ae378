"""Tries a recipe that writes tasks, and describes it."""

import asyncio
from pathlib import Path

from rollstream.data import evaluation_tasks
from rollstream.planning.checks.agents import check_agents
from rollstream.producers.environments.sandbox.sandbox import Sandbox, export_settings
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.environments import SynthSettings
from rollstream.store.run_folder import RunFolder
from rollstream.terminal import note
from rollstream.text.model_files import fetch_model


def check_synthesis(recipe: Recipe) -> None:
    """Downloads no weights, and asks no model."""
    if recipe.synth is None:
        raise InputError("the recipe has no synth block: set synth.writer.url, path or script")
    for warning in recipe.warnings():
        note(f"warning: {warning}")
    if not recipe.data.has_eval:
        note("warning: without data.eval, no task is removed for being like a held-out one")
    if recipe.synth.checker == "code":
        Sandbox(recipe.sandbox).require()
    if recipe.synth.steer:
        RunFolder(Path(recipe.synth.steer)).recipe()
    for speaker in recipe.chat_models.values():
        if speaker.path:
            fetch_model(speaker.path, weights=False)
    evaluation_tasks(recipe)
    export_settings(recipe.sandbox)
    asyncio.run(check_agents(recipe))


def describe_synthesis(recipe: Recipe, settings: SynthSettings) -> dict[str, str]:
    return {
        "run": f"{recipe.run.name} in {recipe.run.folder}, for `rollstream synth`",
        "models": ", ".join(f"{key} is {each.name}" for key, each in recipe.chat_models.items()),
        "rounds": f"{settings.rounds} of {settings.plans} plans x {settings.tasks_per_plan} tasks",
    }
