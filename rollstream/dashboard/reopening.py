"""Keeping the page's runs open as they end, resume, and change their recipes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

from rollstream.concurrency import first_to_end
from rollstream.dashboard.site import Site
from rollstream.dashboard.view import RunView
from rollstream.log.control import read_control
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.retry import wait_until
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.status import recipe_in_force
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Start
from rollstream.store.run_folder import RunFolder

_POLL_SECONDS = 0.5
Work = Callable[[], Coroutine[Any, Any, None]]
Opened = Callable[[AttachedRun], None]


async def keep_first_open(site: Site, ref: RunRef, opened: Opened) -> NoReturn:
    """Shows the run on the site, and calls `opened` each time that it has."""

    async def show() -> None:
        async with ref.attach(stays=True) as attached:
            while True:
                run, read_to = await _with_newest_recipe(attached)
                async with site.showing(run):
                    opened(run)
                    await _until_resumed(run.log, read_to)

    while True:
        await _while_unchanged(ref.folder, show)


async def keep_compared_open(
    site: Site, number: int, ref: RunRef, brokers: asyncio.Semaphore, opened: Opened
) -> NoReturn:
    """Shows its curves. A finished run's broker runs only while they are read."""
    is_shown = False

    async def show() -> None:
        nonlocal is_shown
        async with AsyncExitStack() as stack:
            if (folder := ref.folder) and _is_embedded(folder) and not folder.is_up():
                await stack.enter_async_context(brokers)
            run, read_to = await _with_newest_recipe(await stack.enter_async_context(ref.attach()))
            view = await stack.enter_async_context(_view_of(run, site, number))
            is_shown = True
            opened(view.run)
            if not run.is_over():
                await _until_resumed(run.log, read_to)
                return
        await asyncio.Future()

    while True:
        try:
            await _while_unchanged(ref.folder, show)
        except (RollstreamError, OSError) as error:
            if not is_shown:
                raise
            ref.notify(f"warning: the curves of {ref.run} are no longer followed: {error}")
            await asyncio.Future()


@asynccontextmanager
async def _view_of(run: AttachedRun, site: Site, number: int) -> AsyncIterator[RunView]:
    """Puts it on the site, where it stays without its log."""
    view = RunView(run)
    try:
        await view.catch_up()
        await site.compare_with(number, view)
        yield view
    finally:
        await view.freeze()


async def _with_newest_recipe(run: AttachedRun) -> tuple[AttachedRun, int]:
    """Also returns the offset on `control` up to which that holds."""
    start, _, end = await read_control(run.log)
    return replace(run, recipe=recipe_in_force(run.recipe, start)), end


async def _until_resumed(log: RunLog, offset: int) -> None:
    while True:
        await asyncio.sleep(2 * _POLL_SECONDS)
        with suppress(RollstreamError):  # the page reports an outage
            ends = await log.ends(Topic.CONTROL)
            if only(Start, [each async for each in log.scan(Topic.CONTROL, {0: offset}, ends)]):
                return
            offset = ends[0]


async def _while_unchanged(folder: RunFolder | None, work: Work) -> None:
    """Does the work until it ends, or until the folder leads to another broker or run."""
    if folder is None:
        await work()
        return
    # An embedded broker comes and goes with `up`, which waits for ours to end.
    is_embedded = _is_embedded(folder)

    def state() -> float | None:
        with suppress(OSError):  # `--fresh` may just be moving it
            return folder.is_up() if is_embedded else (folder.path / "recipe.json").stat().st_mtime
        return None

    before = state()
    await first_to_end(work(), wait_until(lambda: state() not in (before, None), _POLL_SECONDS))


def _is_embedded(folder: RunFolder) -> bool:
    return folder.recipe().kafka.bootstrap is None
