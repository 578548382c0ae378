"""The dashboard by itself, without an `up` that serves it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import NoReturn
from urllib.parse import urlsplit

from rollstream.dashboard.server import new_token, serve
from rollstream.processes.interrupts import allow_another_interrupt
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.schemas.errors import InputError


async def keep_serving(
    ref: RunRef,
    compare: str | None,
    host: str,
    port: int | None,
    announce: Callable[[AttachedRun, str], None],
) -> NoReturn:
    """Serves the page until it is cancelled. `announce` is called once, with its URL."""
    if port is not None and port > 65_535:
        raise InputError("--port takes a number up to 65535, or 0 for any that is free")
    refs = [ref, replace(ref, run=compare)] if compare else [ref]
    # Before any broker is started.
    folders = [each.folder.recipe().run.folder.resolve() for each in refs if each.folder]
    if len(set(folders)) < len(folders):
        raise InputError("--compare takes another run than the one that is shown")
    announced, token = False, new_token()
    while True:  # an embedded broker comes and goes with `up`, so the runs are then opened again
        async with _attach_all(refs) as runs, serve(runs, host, port, token) as url:
            if not announced:
                announce(runs[0], url)
            announced, port = True, urlsplit(url).port
            # One that is over has a broker of ours, which an `up` that has just begun waits for.
            were_up = [each.is_up() and not each.is_over() for each in runs]
            while [each.is_up() for each in runs] == were_up:
                await asyncio.sleep(0.5)


@asynccontextmanager
async def serve_in_background(
    ref: RunRef, compare: str | None, host: str, port: int | None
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


@asynccontextmanager
async def _attach_all(refs: list[RunRef]) -> AsyncIterator[list[AttachedRun]]:
    """Opens the runs. It closes them side by side, so a borrower holds up only its own run."""
    stacks = [AsyncExitStack() for _ in refs]
    runs: list[AttachedRun] = []
    try:
        for ref, stack in zip(refs, stacks, strict=True):
            runs.append(await stack.enter_async_context(ref.attach(stays=True)))
        yield runs
    finally:
        allow_another_interrupt()
        closed = await asyncio.gather(*(each.aclose() for each in stacks), return_exceptions=True)
        for error in filter(None, closed):
            raise error
