"""Starting the local engine that a recipe describes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from rollstream.engines.interface import Engine
from rollstream.engines.local import LocalEngine
from rollstream.model.adapters import load_policy
from rollstream.model.device import pick_device
from rollstream.model.precision import pick_dtype
from rollstream.model.turns import Turns, take_turns
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import ModelFacts


@asynccontextmanager
async def open_local_engine(
    recipe: Recipe, folder: Path, facts: ModelFacts, report: Callable[[str], Awaitable[None]] | None
) -> AsyncIterator[tuple[Engine, str | None]]:
    """Starts the engine, and yields it with its notice if it has to take a slower path.

    Only a role of a run has a `report`, and only such an engine takes turns.
    """
    device = pick_device(recipe.model.device)
    dtype = pick_dtype(recipe, device)

    def start(turns: Turns) -> LocalEngine:
        return LocalEngine(
            load_policy(recipe, folder, device, dtype),
            end_tokens=facts.end_tokens,
            context_length=facts.context_length,
            max_batch=recipe.rollout.max_batch,
            tokenizer=folder,
            shares_cores=device.type == "cpu",
            routes=recipe.moe.routing_replay,
            report=report,
            turns=turns,
        )

    async with AsyncExitStack() as closing, AsyncExitStack() as sharing:
        turns = await sharing.enter_async_context(take_turns(recipe, device)) if report else Turns()
        async with turns.holding():
            engine = await asyncio.to_thread(start, turns)
            closing.push_async_callback(engine.close)
        if report and engine.notice:
            await report(engine.notice)
        yield engine, engine.notice
