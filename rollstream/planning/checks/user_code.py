"""Tries the user's functions, agent, environment and chat models before a run starts."""

import os
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import cache
from itertools import chain

from rollstream.concurrency import run_blocking
from rollstream.data import evaluation_tasks, training_tasks
from rollstream.data.media import FIELD as IMAGES
from rollstream.data.reasoning_gym import library
from rollstream.data.reasoning_gym.rows import levels_of
from rollstream.producers.agents.opening import open_agent
from rollstream.producers.chat_clients.opening import open_chat_client
from rollstream.producers.environments.checks import require_scorable
from rollstream.producers.environments.servers import environment_server
from rollstream.producers.environments.swe.workspace import find_environment, find_repository
from rollstream.producers.gateway.forwarding import provider_key
from rollstream.producers.policy.own_engine import ENGINE
from rollstream.producers.rewards.review import Review
from rollstream.producers.rewards.runners import open_reward
from rollstream.producers.sandbox.sandbox import Sandbox, export_settings
from rollstream.producers.user_code.functions import REDACTION
from rollstream.producers.user_code.pool import CallPool
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.user_functions import Contract
from rollstream.trainer.plugins import named_in


def require_what_rows_need(recipe: Recipe, tasks: Iterable[Task]) -> None:
    """Refuses rows whose sandbox, repository or environment is missing here."""
    _require_what_scorers_need(recipe)
    if not (recipe.swe or recipe.environment):
        return
    needs_sandbox = cache(Sandbox(recipe.sandbox).require)
    if recipe.swe:
        needs_sandbox()
    for task in tasks:
        if task.row.get("checker"):
            needs_sandbox()
        try:
            if recipe.model.images and task.row.get(IMAGES) and (recipe.swe or recipe.tau2):
                raise InputError("a coding task or a task of τ²-bench can have no images")
            if recipe.swe:
                find_repository(recipe.swe.repos, task.row["repo"])
                find_environment(recipe.swe, task.row)
        except InputError as error:
            raise InputError(f"{task.source}: {error}") from None


def _require_what_scorers_need(recipe: Recipe) -> None:
    for each in recipe.data.generators if recipe.library_reward else ():
        if library.traits_of(levels_of(each)[0]).evaluates:
            try:
                Sandbox(recipe.sandbox).require()
            except InputError as error:
                raise InputError(f"the scorer of {each.name} evaluates replies: {error}") from None


def check_user_code(recipe: Recipe) -> None:
    """Loads each of the recipe's functions in a child process, as the run will."""
    export_settings(recipe.sandbox)
    run_blocking(_load_functions(recipe))
    if recipe.gateway and recipe.gateway.forward:
        provider_key(recipe.gateway.forward)


async def _load_functions(recipe: Recipe) -> None:
    async def load(pool: CallPool) -> None:
        try:
            await pool.start()
        finally:
            await pool.close()

    def in_a_role(name: str, contract: Contract) -> CallPool:
        # These run inside a role's process, and so with all of its variables.
        return CallPool(name, contract, 1, 1, dict(os.environ))

    without_model = recipe.reward.model_copy(update={"model": None})
    async with open_reward(recipe.model_copy(update={"reward": without_model})):
        pass
    for name, contract in named_in(recipe):
        await load(in_a_role(name, contract))
    await check_agents(recipe)
    if recipe.gateway and recipe.gateway.redact:
        await load(in_a_role(recipe.gateway.redact, REDACTION))
    if ":" in recipe.rollout.engine:
        await load(in_a_role(recipe.rollout.engine, ENGINE))


async def check_agents(recipe: Recipe) -> None:
    """Opens the agent, the environment and the chat clients. It loads no model, and asks none."""
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(Review.open(recipe.model_copy(update={"judge": None})))
        for block, chat_model in recipe.chat_models.items():
            if not chat_model.path:
                await stack.enter_async_context(open_chat_client(recipe, block))
        if recipe.agent and recipe.agent.function:
            await stack.enter_async_context(open_agent(recipe))
        if recipe.environment and not recipe.synth:
            forks = await stack.enter_async_context(environment_server(recipe))
            await require_scorable(
                recipe, forks, chain(training_tasks(recipe), evaluation_tasks(recipe))
            )
