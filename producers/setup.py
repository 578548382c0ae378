"""Building the policy that a recipe describes, and the workflow around it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rollstream.engines.interface import Engine, EngineSetup
from rollstream.engines.sglang.engine import open_sglang
from rollstream.images.vision import vision_for
from rollstream.log.run_log import RunLog
from rollstream.producers.own_engine import start_own_engine
from rollstream.producers.rewards.function import RewardRunner
from rollstream.producers.rewards.review import Review
from rollstream.producers.workflow import SingleTurn
from rollstream.schemas.recipe import Recipe
from rollstream.text.chat import Chat
from rollstream.text.model_files import ModelFacts, fetch_model, read_facts


@dataclass(frozen=True)
class Policy:
    chat: Chat
    context_length: int
    engine: Engine
    notice: str | None = None
    """Set if the engine had to take a slower path."""


@asynccontextmanager
async def open_policy(recipe: Recipe, log: RunLog | None = None) -> AsyncIterator[Policy]:
    """SGLang's servers belong to the run, so without its log the local engine stands in."""
    remote = log is not None and recipe.rollout.engine == "sglang"
    folder = fetch_model(recipe.model.path, weights=not remote)
    facts, chat = read_facts(folder), Chat(folder, recipe.model, vision=vision_for(recipe, folder))
    if remote and log:
        async with open_sglang(recipe, facts, log) as servers:
            yield Policy(chat, facts.context_length, servers)
        return
    engine, notice = await _start_engine(recipe, folder, facts)
    try:
        yield Policy(chat, facts.context_length, engine, notice)
    finally:
        await engine.close()


async def _start_engine(
    recipe: Recipe, folder: Path, facts: ModelFacts
) -> tuple[Engine, str | None]:
    # Only an engine in this process pays for torch.
    from rollstream.engines.local import LocalEngine
    from rollstream.model.adapters import load_policy
    from rollstream.model.device import pick_device
    from rollstream.model.precision import pick_dtype

    rollout, device = recipe.rollout, pick_device(recipe.model.device)
    dtype = pick_dtype(recipe, device)
    if rollout.engine not in ("local", "sglang"):
        setup = EngineSetup(
            model=folder,
            device=str(device),
            dtype=str(dtype).removeprefix("torch."),
            vocab_size=facts.vocab_size,
            context_length=facts.context_length,
            end_tokens=facts.end_tokens,
            max_batch=rollout.max_batch,
            options=rollout.engine_options,
        )
        return await start_own_engine(recipe, setup), None

    def start() -> LocalEngine:
        return LocalEngine(
            load_policy(recipe, folder, device, dtype),
            end_tokens=facts.end_tokens,
            context_length=facts.context_length,
            max_batch=rollout.max_batch,
            tokenizer=folder,
            shares_cores=device.type == "cpu",
            routes=recipe.moe.routing_replay,
        )

    engine = await asyncio.to_thread(start)
    return engine, engine.notice


@asynccontextmanager
async def open_workflow(
    recipe: Recipe, reward: RewardRunner, log: RunLog | None = None
) -> AsyncIterator[tuple[SingleTurn, str | None]]:
    """Yields the workflow, and the engine's notice if it had to take a slower path."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback(reward.close)
        await reward.start()
        policy = await stack.enter_async_context(open_policy(recipe, log))
        review = await stack.enter_async_context(Review.open(recipe))
        chat, context = policy.chat, policy.context_length
        workflow = SingleTurn(recipe, chat, context, policy.engine, reward, review)
        yield workflow, policy.notice
