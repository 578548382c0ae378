"""`rollstream dashboard`: serves the page until it is interrupted."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NoReturn
from urllib.parse import urlsplit

from rollstream.dashboard.server import new_token, serve
from rollstream.processes.exposure import close_output
from rollstream.processes.interrupts import allow_another_interrupt, run_until_interrupted
from rollstream.producers.gateway.keys import ADMIN_KEY_FILE, ADMIN_KEY_VARIABLE
from rollstream.runs.attach import AttachedRun, attach, find_folder
from rollstream.schemas.errors import InputError
from rollstream.terminal import say


def command(
    run: str, bootstrap: str | None, host: str, port: int | None, compare: str | None
) -> None:
    if port is not None and port > 65_535:
        raise InputError("--port takes a number up to 65535, or 0 for any that is free")
    if compare and bootstrap is None:  # before any broker is started
        shown, other = (find_folder(name).recipe().run.folder.resolve() for name in (run, compare))
        if shown == other:
            raise InputError("--compare takes another run than the one that is shown")
    logging.disable()
    run_until_interrupted(_show([run, *filter(None, [compare])], bootstrap, host, port))


async def _show(names: list[str], bootstrap: str | None, host: str, port: int | None) -> NoReturn:
    """An embedded broker comes and goes with `up`, so the runs are then opened again."""
    announced, token = False, new_token()
    while True:
        async with AsyncExitStack() as stack:
            runs = await stack.enter_async_context(_attach_all(names, bootstrap))
            url = await stack.enter_async_context(serve(runs, host, port, token))
            if not announced:
                _announce(runs[0], url)
            announced, port = True, urlsplit(url).port
            # One that is over has a broker of ours, which an `up` that has just begun waits for.
            were_up = [each.is_up() and not each.is_over() for each in runs]
            while [each.is_up() for each in runs] == were_up:
                await asyncio.sleep(0.5)


@asynccontextmanager
async def _attach_all(names: list[str], bootstrap: str | None) -> AsyncIterator[list[AttachedRun]]:
    """Lets go of them side by side, so that one run's borrower holds up no other's `up`."""
    stacks = [AsyncExitStack() for _ in names]
    runs: list[AttachedRun] = []
    try:
        for name, stack in zip(names, stacks, strict=True):
            runs.append(await stack.enter_async_context(attach(name, bootstrap, stays=True)))
        yield runs
    finally:
        allow_another_interrupt()
        closed = await asyncio.gather(*(each.aclose() for each in stacks), return_exceptions=True)
        for error in filter(None, closed):
            raise error


def _announce(run: AttachedRun, url: str) -> None:
    close_output()
    say(f"the dashboard of {run.log.name} is at {url}")
    if run.recipe.online:
        file = run.recipe.run.folder / ADMIN_KEY_FILE
        say(f"rating needs the key in {ADMIN_KEY_VARIABLE}, or if that is unset in {file}")
