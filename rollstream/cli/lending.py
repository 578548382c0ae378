"""Lending a finished run's broker, so that a command that stays open keeps no other waiting."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from rollstream.cli.locks import await_lock, is_free, is_locked, try_lock
from rollstream.cli.terminal import note

# The address counts only while it is locked, so a lender that is killed leaves no offer behind.
_OFFER = "offer"
_BORROWERS = "borrowers"


@asynccontextmanager
async def lend(folder: Path, bootstrap: str) -> AsyncIterator[None]:
    """Offers the broker that runs on `folder`, and ends only once its borrowers have."""
    (folder / _OFFER).write_text(bootstrap)
    try:
        async with await_lock(folder / _OFFER):
            yield
    finally:
        if not is_free(folder / _BORROWERS):
            note(f"waiting for another command that reads {folder.parent}; Ctrl-C cuts it off")
        async with await_lock(folder / _BORROWERS):
            pass


def is_offered(folder: Path) -> bool:
    return (folder / _OFFER).exists() and is_locked(folder / _OFFER)


@contextmanager
def borrow(folder: Path) -> Iterator[str | None]:
    """The broker's address, or None if the offer has just been withdrawn."""
    with try_lock(folder / _BORROWERS, shared=True) as held:
        yield (folder / _OFFER).read_text() if held and is_offered(folder) else None
