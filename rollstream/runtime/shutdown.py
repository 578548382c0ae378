"""Waiting for a trainer that saves a checkpoint as it stops."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from rollstream.events import Notify
from rollstream.processes.children import Child
from rollstream.retry import wait_until
from rollstream.roles import SAVE_SECONDS

SAVING = "saving a checkpoint; Ctrl-C again skips this, and nothing is lost"


async def wait_for_save(ranks: Sequence[Child], notify: Notify, quiet_seconds: float) -> None:
    """Waits for ranks that were asked to stop. After `quiet_seconds` it says what it waits for."""

    def have_ended() -> bool:
        codes = [rank.process.poll() for rank in ranks]
        return None not in codes or any(code and code < 0 for code in codes)

    async def end_within(seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await wait_until(have_ended)
        return have_ended()

    if not await end_within(quiet_seconds):
        notify(SAVING)
        if not await end_within(SAVE_SECONDS - quiet_seconds):
            notify(
                f"warning: the trainer saved no checkpoint within {SAVE_SECONDS} s: a resume goes "
                "on from the last one, and nothing is lost"
            )
