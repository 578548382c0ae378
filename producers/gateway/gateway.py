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
from rollstream.producers.policy.loading import open_policy
from rollstream.schemas.errors import StoreUnreachable, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import MAX_CALLS
from rollstream.schemas.records import StoredVersion
from rollstream.text.chat import Chat


async def run_gateway(recipe: Recipe, log: RunLog) -> None:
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
        digest = digest_of(admin_key(recipe))
        gateway = GatewayContext(recipe, settings, chat, context_length, engine, turn_log, digest)
        task_queue = TaskQueue(gateway) if recipe.agent and recipe.agent.remote else None
        settled = asyncio.Event()
        work: list[Callable[[], Awaitable[object]]] = [
            gateway.finalizer.run,
            gateway.report_unrecorded,
            partial(follow_versions, gateway, log, settled),
        ]
        if task_queue:
            work.append(partial(task_queue.follow, log))
        if recipe.model.images:
            work.append(partial(delete_unused_images, recipe, log, "gateway"))
        if settings.max_age and not log.cluster.security.is_generated:
            work.append(partial(delete_expired, log, settings.max_age))
        async with background_tasks(*work):
            await settled.wait()
            async with serve(gateway, task_queue) as url:
                yield gateway, url


@asynccontextmanager
async def trial_gateway(
    recipe: Recipe,
    chat: Chat,
    context_length: int,
    engine: Engine,
    admin: str,
    default_max_calls: int = MAX_CALLS,
) -> AsyncIterator[tuple[TurnLog, str]]:
    """Serves on a free port, with its records in memory. Yields those and its URL."""
    assert recipe.gateway is not None
    local = {"host": "127.0.0.1", "port": 0, "url": None, "forward": None}
    settings = recipe.gateway.model_copy(update=local)
    digest = digest_of(admin)
    gateway = GatewayContext(recipe, settings, chat, context_length, engine, TurnLog(), digest)
    gateway.default_max_calls = default_max_calls
    async with serve(gateway) as url:
        yield gateway.turn_log, url


async def follow_versions(gateway: GatewayContext, log: RunLog, settled: asyncio.Event) -> NoReturn:
    """Keeps the engine on the version that it should serve, and sets `settled` once it has that."""
    recipe, reads_files = gateway.recipe, gateway.recipe.rollout.engine_reads_files

    async def load(stored: StoredVersion) -> None:
        await gateway.engine.load(stored)
        gateway.version = stored.version

    try:
        if gateway.settings.serve == "promoted":
            async with ControlState.open(log) as control:
                while True:
                    if (served := control.served) and served.version != gateway.version:
                        await load(await fetch_promoted(recipe, served) if reads_files else served)
                        await log.report("gateway", "notice", f"serving version {served.version}")
                    settled.set()
                    await control.poll(1.0)
        async with Follower.open(log, recipe, files=reads_files) as follower:
            follower.loaded = gateway.version
            while True:
                await follower.load_newest(load)
                settled.set()
                await follower.wait_for_newer()
    except (WeightsUnreadable, StoreUnreachable) as error:
        gateway.announce(f"{error}: it goes on serving version {gateway.version}")
        settled.set()
        raise
