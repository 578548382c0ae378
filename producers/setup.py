"""Building the policy that a recipe describes, and the workflow around it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from rollstream.engines.local import LocalEngine
from rollstream.model.device import pick_device, pick_dtype
from rollstream.model.loading import load_model
from rollstream.producers.rewards.function import RewardRunner
from rollstream.producers.workflow import SingleTurn
from rollstream.schemas.recipe import Recipe
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_facts


@dataclass(frozen=True)
class Policy:
    chat: Chat
    context_length: int
    engine: LocalEngine


@asynccontextmanager
async def open_policy(recipe: Recipe) -> AsyncIterator[Policy]:
    folder = fetch_model(recipe.model.path)
    facts = read_facts(folder)
    device = pick_device(recipe.model.device)

    def start_engine() -> LocalEngine:
        return LocalEngine(
            load_model(folder, device, pick_dtype(recipe.model.dtype, device)),
            end_tokens=facts.end_tokens,
            context_length=facts.context_length,
            max_batch=recipe.rollout.max_batch,
            tokenizer=folder,
        )

    chat = Chat(folder, recipe.model)
    engine = await asyncio.to_thread(start_engine)
    try:
        yield Policy(chat, facts.context_length, engine)
    finally:
        await engine.close()


@asynccontextmanager
async def open_workflow(
    recipe: Recipe, reward: RewardRunner
) -> AsyncIterator[tuple[SingleTurn, str | None]]:
    """Yields the workflow, and the engine's notice if it had to take a slower path."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback(reward.close)
        await reward.start()
        policy = await stack.enter_async_context(open_policy(recipe))
        workflow = SingleTurn(recipe, policy.chat, policy.context_length, policy.engine, reward)
        yield workflow, policy.engine.notice
