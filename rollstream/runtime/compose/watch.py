"""The containers that follow whichever run is current: its progress, and its dashboard."""

import asyncio
from typing import NoReturn

from rollstream.concurrency import first_to_end
from rollstream.dashboard.server import USUAL_PORT, serve
from rollstream.events import Listener, Notify
from rollstream.log.control import wait_for_stop
from rollstream.log.health import HEARTBEAT_SECONDS
from rollstream.log.health_file import show_health
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.keys import store_admin_key
from rollstream.runs.attach import AttachedRun
from rollstream.runs.progress import LogFeed, Reporter
from rollstream.runtime.compose.current import current_folder, open_log, prepared_at
from rollstream.runtime.sinks_process import sinks_beside


async def watch_current(listener: Listener) -> NoReturn:
    while True:
        begun, folder = _begun_at(), current_folder()
        recipe = folder.recipe()
        progress = Reporter(recipe, listener)
        async with (
            open_log(recipe) as log,
            LogFeed.open(log) as watch,
            sinks_beside(recipe, folder, progress.notice),
        ):
            watch.report_to(progress)
            await first_to_end(_narrate(log, watch, progress), _until_begun_again(log, begun))


async def _narrate(log: RunLog, watch: LogFeed, progress: Reporter) -> NoReturn:
    stop = await first_to_end(wait_for_stop(log), watch.follow())
    await watch.drain()
    progress.emit("finished", f"the run is over ({stop.outcome}): {stop.message}")
    if stop.outcome == "failed":
        progress.notice("`docker compose up` goes on from here")
    else:
        export = f"docker compose exec cli rollstream export {log.name} FOLDER"
        progress.notice(f"save the model with: {export}")
    await watch.follow()


def _begun_at() -> int:
    return (current_folder().path / "recipe.json").stat().st_mtime_ns


async def _until_begun_again(log: RunLog, begun: int) -> None:
    while _begun_at() == begun:
        await log.ends(Topic.CONTROL)  # healthy means that the broker answers
        show_health()
        await asyncio.sleep(HEARTBEAT_SECONDS / 3)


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
