"""The checks that cost little, so that a bad input stops a command before anything starts."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from rollstream.cli.terminal import note
from rollstream.data import load_tasks
from rollstream.producers.rewards.pool import RewardPool
from rollstream.schemas.events import Task
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import ModelFacts, fetch_model, read_facts, require_chat_template


@dataclass(frozen=True)
class Inputs:
    tasks: list[Task]
    model: Path
    facts: ModelFacts


def read_inputs(recipe: Recipe) -> Inputs:
    """Downloads the model's small files, but not its weights."""
    for warning in recipe.warnings():
        note(f"warning: {warning}")
    tasks = load_tasks(recipe.data) if recipe.data.train else []
    model = fetch_model(recipe.model.path, weights=False)
    if tasks:
        require_chat_template(model)
    return Inputs(tasks, model, read_facts(model))


def check_reward_loads(recipe: Recipe) -> None:
    async def load() -> None:
        pool = RewardPool(recipe.reward)
        try:
            await pool.start()
        finally:
            await pool.close()

    if recipe.reward.function:
        asyncio.run(load())
