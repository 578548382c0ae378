"""Serving the dashboard: of runs that are open already, or of runs by their names."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

from rollstream.dashboard.reopening import keep_compared_open, keep_first_open
from rollstream.dashboard.site import Site
from rollstream.dashboard.view import RunView
from rollstream.processes.interrupts import allow_another_interrupt
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.schemas.errors import InputError

MAX_COMPARED = 100
BROKERS_AT_ONCE = 3
"""Of the compared runs that are finished. Each takes over 200 MB while its curves are read."""


@asynccontextmanager
async def serve(runs: Sequence[AttachedRun], host: str, port: int | None) -> AsyncIterator[str]:
    """Serves the first run, with the others' curves laid over it. Yields the URL and its token."""
    async with Site.open(host, port) as site, site.showing(runs[0]):
        for number, run in enumerate(runs[1:], 1):
            await site.compare_with(number, RunView(run))
        yield site.url


async def keep_serving(
    ref: RunRef,
    compare: Sequence[str],
    host: str,
    port: int | None,
    announce: Callable[[AttachedRun, str], None],
) -> NoReturn:
    """Serves the page until it is cancelled. Once all runs are open, `announce` gets its URL."""
    if port is not None and port > 65_535:
        raise InputError("--port takes a number up to 65535, or 0 for any that is free")
    others = [replace(ref, run=each) for each in compare]
    _require_distinct([ref, *others])  # before any broker is started
    runs: dict[int, AttachedRun] = {}

    def opened(number: int, run: AttachedRun) -> None:
        is_new, runs[number] = number not in runs, run
        if is_new and len(runs) > len(others):
            announce(runs[0], site.url)

    async with Site.open(host, port) as site:
        brokers = asyncio.Semaphore(BROKERS_AT_ONCE)
        work = [keep_first_open(site, ref, partial(opened, 0))] + [
            keep_compared_open(site, number, each, brokers, partial(opened, number))
            for number, each in enumerate(others, 1)
        ]
        tasks = list(map(asyncio.create_task, work))
        try:
            failed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            allow_another_interrupt()  # a broker that is lent ends only after its borrowers
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await failed.pop()


@asynccontextmanager
async def serve_in_background(
    ref: RunRef, compare: Sequence[str], host: str, port: int | None
) -> AsyncIterator[str]:
    """Yields the URL of `keep_serving`."""
    url: asyncio.Future[str] = asyncio.Future()
    serving: asyncio.Future[str] = asyncio.create_task(
        keep_serving(ref, compare, host, port, lambda _, address: url.set_result(address))
    )
    try:
        await asyncio.wait([serving, url], return_when=asyncio.FIRST_COMPLETED)
        yield (url if url.done() else serving).result()
    finally:
        serving.cancel()
        await asyncio.wait([serving])


def _require_distinct(refs: list[RunRef]) -> None:
    if len(refs) > MAX_COMPARED + 1:
        raise InputError(f"--compare takes at most {MAX_COMPARED} runs, not {len(refs) - 1}")
    places = [
        each.folder.recipe().run.folder.resolve() if each.folder else each.run for each in refs
    ]
    if places[0] in places[1:]:
        raise InputError("--compare takes another run than the one that is shown")
    for number, place in enumerate(places):
        if place in places[:number]:
            raise InputError(f"--compare names the run {refs[number].run} twice")
