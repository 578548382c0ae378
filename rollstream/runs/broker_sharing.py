"""Lending a finished run's broker, so that a command that stays open keeps no other waiting."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from rollstream.retry import wait_until
from rollstream.schemas.errors import RollstreamError
from rollstream.store.locks import await_lock, is_free, is_locked, try_lock

# The address counts only while it is locked, so a lender that is killed leaves no offer behind.
_OFFER = "offer"
_BORROWERS = "borrowers"
_LENDER = "lender"


@asynccontextmanager
async def lend(folder: Path, bootstrap: str, notify: Callable[[str], None]) -> AsyncIterator[None]:
    """Offers the broker that runs on `folder`, and ends only once its borrowers have."""
    (folder / _OFFER).write_text(bootstrap)
    async with await_lock(folder / _LENDER):
        try:
            async with await_lock(folder / _OFFER):
                yield
        finally:
            if not is_free(folder / _BORROWERS):
                run = folder.parent
                notify(f"waiting for another command that reads {run}; Ctrl-C cuts it off")
            async with await_lock(folder / _BORROWERS):
                pass


def is_offered(folder: Path) -> bool:
    return (folder / _OFFER).exists() and is_locked(folder / _OFFER)


@contextmanager
def borrow(folder: Path) -> Iterator[str | None]:
    """The broker's address, or None if the offer has just been withdrawn."""
    with try_lock(folder / _BORROWERS, shared=True) as held:
        yield (folder / _OFFER).read_text() if held and is_offered(folder) else None


@asynccontextmanager
async def while_lent(folder: Path) -> AsyncIterator[None]:
    """Cuts a borrower off once its lender is gone, since nobody would restart that broker."""

    async def watch() -> None:
        await wait_until(lambda: not is_locked(folder / _LENDER), every=0.5)
        cut.reschedule(0)

    watching = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as cut:
            yield
    except TimeoutError:
        if not cut.expired():
            raise
        raise RollstreamError(
            f"the dashboard that lent the broker of {folder.parent} has ended: run this again"
        ) from None
    finally:
        watching.cancel()
