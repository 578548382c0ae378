"""Keeping the gateway's engine on the version that it should serve."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.log.orders import Orders
from rollstream.log.run_log import RunLog
from rollstream.producers.gateway.context import GatewayContext
from rollstream.schemas.errors import StoreUnreachable, WeightsUnreadable
from rollstream.schemas.records import StoredVersion


async def follow_versions(
    desk: GatewayContext, log: RunLog, settled: Callable[[], None]
) -> NoReturn:
    """`settled` is called whenever the engine has the version that it should."""
    try:
        if desk.settings.serve == "promoted":
            await _follow_promotions(desk, log, settled)
        await _follow_newest(desk, log, settled)
    except (WeightsUnreadable, StoreUnreachable) as error:
        desk.announce(f"{error}: it goes on serving version {desk.version}")
        settled()
        raise


async def _follow_newest(
    desk: GatewayContext, log: RunLog, settled: Callable[[], None]
) -> NoReturn:
    async with Follower.open(
        log, desk.recipe, files=desk.recipe.rollout.engine_reads_files
    ) as follower:
        follower.loaded = desk.version
        while True:
            await follower.load_newest(partial(_load, desk))
            settled()
            await follower.wait_for_newer()


async def _follow_promotions(
    desk: GatewayContext, log: RunLog, settled: Callable[[], None]
) -> NoReturn:
    recipe = desk.recipe
    async with Orders.open(log) as orders:
        while True:
            if (served := orders.served) and served.version != desk.version:
                reads_files = recipe.rollout.engine_reads_files
                await _load(desk, await fetch_promoted(recipe, served) if reads_files else served)
                await log.report("gateway", "notice", f"serving version {served.version}")
            settled()
            await orders.poll(1.0)


async def _load(desk: GatewayContext, stored: StoredVersion) -> None:
    await desk.engine.load(stored)
    desk.version = stored.version
