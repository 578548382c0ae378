"""The gateway as a role: the server, and the work that goes on behind it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from rollstream.concurrency import background_tasks
from rollstream.engines.interface import Engine
from rollstream.log.erasure import delete_expired, limit_age
from rollstream.log.image_retention import delete_unused_images
from rollstream.log.run_log import RunLog
from rollstream.producers.gateway.admin_key import admin_key
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.forwarding import provider_key
from rollstream.producers.gateway.journal import Journal, KafkaJournal
from rollstream.producers.gateway.keys import digest_of
from rollstream.producers.gateway.server import serve
from rollstream.producers.gateway.task_board import TaskBoard
from rollstream.producers.gateway.versions import follow_versions
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import MAX_CALLS
from rollstream.text.chat import Chat


async def run_gateway(recipe: Recipe, log: RunLog) -> None:
    from rollstream.producers.policy.loading import open_policy  # the rest needs no torch

    async with open_policy(recipe, log, "gateway") as policy:
        gateway = open_gateway(recipe, log, policy.chat, policy.context_length, policy.engine)
        async with gateway as (_, url):
            await log.report("gateway", "ready", url)
            print(f"the gateway is ready at {url}", flush=True)
            await asyncio.Event().wait()


@asynccontextmanager
async def open_gateway(
    recipe: Recipe, log: RunLog, chat: Chat, context_length: int, engine: Engine
) -> AsyncIterator[tuple[GatewayContext, str]]:
    """Listens once it has the open conversations and the right version, and yields its URL."""
    settings = recipe.gateway
    assert settings is not None
    if settings.forward:
        provider_key(settings.forward)
    chat.render([{"role": "user", "content": "Hello"}])  # or every request would be refused
    if recipe.environment:
        chat.require_tools()
    await limit_age(log, settings.max_age)
    async with KafkaJournal.open(log, settings) as journal:
        desk = GatewayContext(
            recipe, settings, chat, context_length, engine, journal, digest_of(admin_key(recipe))
        )
        board = TaskBoard(desk) if recipe.agent and recipe.agent.remote else None
        settled = asyncio.Event()
        chores: list[Callable[[], Awaitable[object]]] = [
            desk.clerk.run,
            desk.report_unrecorded,
            partial(follow_versions, desk, log, settled.set),
        ]
        if board:
            chores.append(partial(board.follow, log))
        if recipe.model.images:
            chores.append(partial(delete_unused_images, recipe, log, "gateway"))
        if settings.max_age and not log.cluster.security.is_generated:
            chores.append(partial(delete_expired, log, settings.max_age))
        async with background_tasks(*chores):
            await settled.wait()
            async with serve(desk, board) as port:
                yield desk, settings.model_copy(update={"port": port}).address


@asynccontextmanager
async def trial_gateway(
    recipe: Recipe,
    chat: Chat,
    context_length: int,
    engine: Engine,
    admin: str,
    default_max_calls: int = MAX_CALLS,
) -> AsyncIterator[tuple[Journal, str]]:
    """On a free port, with its records in memory."""
    assert recipe.gateway is not None
    local = {"host": "127.0.0.1", "port": 0, "url": None, "forward": None}
    settings = recipe.gateway.model_copy(update=local)
    desk = GatewayContext(
        recipe, settings, chat, context_length, engine, Journal(), digest_of(admin)
    )
    desk.default_max_calls = default_max_calls
    async with serve(desk) as port:
        yield desk.journal, settings.model_copy(update={"port": port}).address
