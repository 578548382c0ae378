"""The containers that follow whichever run is current: its progress, and its dashboard."""

import asyncio
from typing import NoReturn

from rollstream.concurrency import first_to_end
from rollstream.dashboard.site import USUAL_PORT, Site
from rollstream.events import Listener, Notify
from rollstream.log.control import wait_for_stop
from rollstream.log.health import HEARTBEAT_SECONDS
from rollstream.log.health_file import show_health
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.keys import store_admin_key
from rollstream.runs.attach import AttachedRun
from rollstream.runs.progress import LogFeed, Reporter
from rollstream.runs.status import resume_hint
from rollstream.runtime.compose.current import current_folder, open_log, prepared_at
from rollstream.runtime.sinks_process import sinks_beside
from rollstream.runtime.up_log import UpLog


async def watch_current(listener: Listener) -> NoReturn:
    while True:
        begun, folder = _begun_at(), current_folder()
        recipe = folder.recipe()
        progress = Reporter(recipe, up_log := UpLog(listener))
        up_log.open(recipe)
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
        progress.notice(resume_hint())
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
    # Other containers reach this address too, so it asks for the key.
    async with Site.open("0.0.0.0", USUAL_PORT) as site:
        while True:
            await _serve_until_prepared_again(site, notify)


async def _serve_until_prepared_again(site: Site, notify: Notify) -> None:
    prepared, recipe = prepared_at(), current_folder().recipe()
    key = store_admin_key(recipe)
    async with open_log(recipe) as log, site.showing(AttachedRun(log, recipe)):
        notify(f"the dashboard of {log.name} is up; its key: docker compose exec cli cat {key}")
        while prepared_at() == prepared:
            show_health()
            await asyncio.sleep(HEARTBEAT_SECONDS / 3)
