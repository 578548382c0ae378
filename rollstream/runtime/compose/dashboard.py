"""Serves the dashboard of whichever run is current, until it is stopped."""

import asyncio
from typing import NoReturn

from rollstream.dashboard.server import USUAL_PORT, serve
from rollstream.events import Notify
from rollstream.log.health import HEARTBEAT_SECONDS
from rollstream.log.health_file import show_health
from rollstream.producers.gateway.keys import store_admin_key
from rollstream.runs.attach import AttachedRun
from rollstream.runtime.compose.current import current_folder, open_log, prepared_at


async def serve_current(notify: Notify) -> NoReturn:
    while True:
        prepared, recipe = prepared_at(), current_folder().recipe()
        key = store_admin_key(recipe)
        # Other containers reach this address too, so it asks for the key.
        async with (
            open_log(recipe) as log,
            serve([AttachedRun(log, recipe)], "0.0.0.0", USUAL_PORT),
        ):
            notify(f"the dashboard of {log.name} is up; its key: docker compose exec cli cat {key}")
            while prepared_at() == prepared:
                show_health()
                await asyncio.sleep(HEARTBEAT_SECONDS / 3)
