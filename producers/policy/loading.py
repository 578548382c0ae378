"""Loads the policy that a recipe describes: its chat template and its engine."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rollstream.engines.interface import Engine, EngineSetup
from rollstream.engines.remote import open_servers
from rollstream.events import Notify
from rollstream.images.vision import vision_for
from rollstream.log.run_log import RunLog
from rollstream.producers.policy.own_engine import start_own_engine
from rollstream.roles import engine_of
from rollstream.schemas.recipe import Recipe
from rollstream.text.chat import Chat
from rollstream.text.model_files import ModelFacts, fetch_model, read_facts

if TYPE_CHECKING:
    from rollstream.producers.policy.held_server import HeldServer


@dataclass(frozen=True)
class Policy:
    chat: Chat
    context_length: int
    engine: Engine
    notice: str | None = None
    """Set if the engine had to take a slower path."""
    require_held: Callable[[], Awaitable[None]] | None = None
    """For an engine in another process. It raises if that has died, or lost its version."""


@asynccontextmanager
async def open_policy(
    recipe: Recipe,
    log: RunLog | None = None,
    role: str = "rollout",
    notify: Notify = lambda notice: None,
) -> AsyncIterator[Policy]:
    """Loads the policy. With a log it is that role: it reports, and may take turns on a GPU.

    The run's servers sample for training. The evaluator and a command each hold one of their own.
    """
    remote = log is not None and recipe.rollout.on_servers and role != "evaluator"
    folder = fetch_model(recipe.model.path, weights=not remote)
    facts, chat = read_facts(folder), Chat(folder, recipe.model, vision=vision_for(recipe, folder))
    async with AsyncExitStack() as stack:
        engine: Engine
        notice = None
        if remote and log:
            engine = await stack.enter_async_context(open_servers(recipe, facts, log))
        elif held := await _held_server(recipe, facts, stack, log, notify):
            yield Policy(chat, facts.context_length, held, require_held=held.require_held)
            return
        elif recipe.rollout.engine == "local" or recipe.rollout.on_servers:
            # Only an engine in this process pays for torch.
            from rollstream.producers.policy.local_engine import open_local_engine

            report = partial(log.report, role, "notice") if log else None
            opening = open_local_engine(recipe, folder, facts, report)
            engine, notice = await stack.enter_async_context(opening)
        else:
            engine = await start_own_engine(recipe, _setup_for_own_engine(recipe, folder, facts))
            stack.push_async_callback(engine.close)
        yield Policy(chat, facts.context_length, engine, notice)


async def _held_server(
    recipe: Recipe, facts: ModelFacts, stack: AsyncExitStack, log: RunLog | None, notify: Notify
) -> "HeldServer | None":
    """None if this process samples by itself. With a log, it is the evaluator."""
    if not recipe.rollout.on_servers or (log and engine_of("evaluator", recipe) == "local"):
        return None
    from rollstream.producers.policy import servers  # and with it torch

    try:
        if log:
            return await stack.enter_async_context(servers.evaluators_server(recipe, facts))
        return await stack.enter_async_context(servers.commands_server(recipe, facts, notify))
    except servers.CannotStart as error:
        fallback = f"the local engine samples, with the whole model, since {error}"
        if not log:
            notify(f"warning: {fallback}")
        elif (recipe.gpus.evaluator or 0) > 1:  # so the model does not fit one
            raise
        else:
            await log.report("evaluator", "notice", fallback)
        return None


def _setup_for_own_engine(recipe: Recipe, folder: Path, facts: ModelFacts) -> EngineSetup:
    from rollstream.model.device import pick_device
    from rollstream.model.precision import pick_dtype

    device = pick_device(recipe.model.device)
    return EngineSetup(
        model=folder,
        device=str(device),
        dtype=str(pick_dtype(recipe, device)).removeprefix("torch."),
        vocab_size=facts.vocab_size,
        context_length=facts.context_length,
        end_tokens=facts.end_tokens,
        max_batch=recipe.rollout.max_batch,
        options=recipe.rollout.engine_options,
    )
