"""Tries a recipe's agent, environment, user and judge before a run starts, and describes them."""

from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import cache
from itertools import chain

from rollstream.data import evaluation_tasks, training_tasks
from rollstream.data.images import FIELD as IMAGES
from rollstream.producers.agents.opening import open_agent
from rollstream.producers.chat_clients.opening import open_chat_client
from rollstream.producers.environments.checks import require_scorable
from rollstream.producers.environments.episode import environment_server
from rollstream.producers.environments.sandbox.sandbox import Sandbox
from rollstream.producers.environments.swe.workspace import find_environment, find_repository
from rollstream.producers.environments.tau2.benchmark import caveat
from rollstream.producers.rewards.review import Review
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task


def require_what_rows_need(recipe: Recipe, tasks: Iterable[Task]) -> None:
    if not (recipe.swe or recipe.environment):
        return
    needs_sandbox = cache(Sandbox(recipe.sandbox).require)
    if recipe.swe:
        needs_sandbox()
    for task in tasks:
        if task.row.get("checker"):
            needs_sandbox()
        try:
            if recipe.model.images and task.row.get(IMAGES):
                raise InputError(
                    "an environment shows the policy no images: use an agent, which sends them "
                    "itself, or a reward function alone"
                )
            if recipe.swe:
                find_repository(recipe.swe.repos, task.row["repo"])
                find_environment(recipe.swe, task.row)
        except InputError as error:
            raise InputError(f"{task.source}: {error}") from None


async def check_agents(recipe: Recipe) -> None:
    """Loads no model, and asks none."""
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(Review.open(recipe.model_copy(update={"judge": None})))
        for block, speaker in recipe.chat_models.items():
            if not speaker.path:
                await stack.enter_async_context(open_chat_client(recipe, block))
        if recipe.agent and recipe.agent.function:
            await stack.enter_async_context(open_agent(recipe))
        if recipe.environment and not recipe.synth:
            forks = await stack.enter_async_context(environment_server(recipe))
            await require_scorable(
                recipe, forks, chain(training_tasks(recipe), evaluation_tasks(recipe))
            )


def describe_agents(recipe: Recipe) -> dict[str, str]:
    if recipe.swe:
        return {"sandbox": recipe.sandbox.type, "reward": "the tests of each task"}
    if (environment := recipe.environment) is None:
        return {}
    tools = [environment.function, environment.mcp and f"the MCP server {environment.mcp}"]
    tools.append(f"τ²-bench in {environment.tau2.python}" if environment.tau2 else None)
    tokens = f"{environment.max_tokens:,} tokens" if environment.max_tokens else "the context"
    plan = {
        "agent": f"the model itself, with the tools of {' and '.join(filter(None, tools))}",
        "user": recipe.user.name if recipe.user else "none: an episode ends with the first answer",
        "limits": f"{environment.max_turns} turns, {environment.max_seconds:g} s and {tokens}; "
        f"past them: {environment.overflow}",
    }
    if not (recipe.scores_replies or recipe.reviews):
        plan["reward"] = "the check of the final state"
    return plan | ({"scores": note} if (note := caveat(recipe)) else {})
