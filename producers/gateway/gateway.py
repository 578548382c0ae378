"""The gateway as a role: it starts the server, and keeps its engine on the right version."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn

from rollstream.concurrency import background_tasks
from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.engines.interface import Engine
from rollstream.log.control import ControlState
from rollstream.log.erasure import delete_expired, limit_age
from rollstream.log.image_retention import delete_unused_images
from rollstream.log.run_log import RunLog
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.forwarding import provider_key
from rollstream.producers.gateway.keys import admin_key, digest_of
from rollstream.producers.gateway.server import serve
from rollstream.producers.gateway.task_queue import TaskQueue
from rollstream.producers.gateway.turn_log import KafkaTurnLog, TurnLog
from rollstream.schemas.errors import StoreUnreachable, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import MAX_CALLS
from rollstream.schemas.records import StoredVersion
from rollstream.text.chat import Chat


async def run_gateway(recipe: Recipe, log: RunLog) -> None:
    from rollstream.producers.policy.loading import open_policy  # the rest needs no torch

    async with open_policy(recipe, log, "gateway") as policy:
        opening = open_gateway(recipe, log, policy.chat, policy.context_length, policy.engine)
        async with opening as (_, url):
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
    async with KafkaTurnLog.open(log, settings) as turn_log:
        gateway = GatewayContext(
            recipe, settings, chat, context_length, engine, turn_log, digest_of(admin_key(recipe))
        )
        task_queue = TaskQueue(gateway) if recipe.agent and recipe.agent.remote else None
        settled = asyncio.Event()
        work: list[Callable[[], Awaitable[object]]] = [
            gateway.finalizer.run,
            gateway.report_unrecorded,
            partial(follow_versions, gateway, log, settled.set),
        ]
        if task_queue:
            work.append(partial(task_queue.follow, log))
        if recipe.model.images:
            work.append(partial(delete_unused_images, recipe, log, "gateway"))
        if settings.max_age and not log.cluster.security.is_generated:
            work.append(partial(delete_expired, log, settings.max_age))
        async with background_tasks(*work):
            await settled.wait()
            async with serve(gateway, task_queue) as port:
                yield gateway, settings.model_copy(update={"port": port}).address


@asynccontextmanager
async def trial_gateway(
    recipe: Recipe,
    chat: Chat,
    context_length: int,
    engine: Engine,
    admin: str,
    default_max_calls: int = MAX_CALLS,
) -> AsyncIterator[tuple[TurnLog, str]]:
    """On a free port, with its records in memory."""
    assert recipe.gateway is not None
    local = {"host": "127.0.0.1", "port": 0, "url": None, "forward": None}
    settings = recipe.gateway.model_copy(update=local)
    gateway = GatewayContext(
        recipe, settings, chat, context_length, engine, TurnLog(), digest_of(admin)
    )
    gateway.default_max_calls = default_max_calls
    async with serve(gateway) as port:
        yield gateway.turn_log, settings.model_copy(update={"port": port}).address


async def follow_versions(
    gateway: GatewayContext, log: RunLog, settled: Callable[[], None]
) -> NoReturn:
    """`settled` is called whenever the engine has the version that it should."""
    try:
        if gateway.settings.serve == "promoted":
            await _follow_promotions(gateway, log, settled)
        await _follow_newest(gateway, log, settled)
    except (WeightsUnreadable, StoreUnreachable) as error:
        gateway.announce(f"{error}: it goes on serving version {gateway.version}")
        settled()
        raise


async def _follow_newest(
    gateway: GatewayContext, log: RunLog, settled: Callable[[], None]
) -> NoReturn:
    async with Follower.open(
        log, gateway.recipe, files=gateway.recipe.rollout.engine_reads_files
    ) as follower:
        follower.loaded = gateway.version
        while True:
            await follower.load_newest(partial(_load, gateway))
            settled()
            await follower.wait_for_newer()


async def _follow_promotions(
    gateway: GatewayContext, log: RunLog, settled: Callable[[], None]
) -> NoReturn:
    recipe = gateway.recipe
    async with ControlState.open(log) as orders:
        while True:
            if (served := orders.served) and served.version != gateway.version:
                reads_files = recipe.rollout.engine_reads_files
                await _load(
                    gateway, await fetch_promoted(recipe, served) if reads_files else served
                )
                await log.report("gateway", "notice", f"serving version {served.version}")
            settled()
            await orders.poll(1.0)


async def _load(gateway: GatewayContext, stored: StoredVersion) -> None:
    await gateway.engine.load(stored)
    gateway.version = stored.version
