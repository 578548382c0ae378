"""Ranks that store or read files together, and so must succeed or fail together."""

import logging
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from rollstream.schemas.errors import RollstreamError
from rollstream.store.disk import require_room

T = TypeVar("T")


class Peers(Protocol):
    """A function that takes them is collective: every rank calls it, in one order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]: ...


class _Alone:
    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]


ALONE: Peers = _Alone()


def on_each(peers: Peers, work: Callable[[], T]) -> list[T]:
    """Every rank's result. If any fails, all raise the same error, so that none waits for ever."""
    if peers.size == 1:
        return [work()]
    results, fault = [], None
    where = f" (on rank {peers.rank})" if peers.rank else ""
    try:
        results.append(work())
    except RollstreamError as error:
        fault = type(error)(f"{error}{where}")
    except Exception as error:
        logging.getLogger("store").exception("unexpected error")
        fault = RollstreamError(f"{type(error).__name__}: {error}{where}")
    outcomes = peers.gather((results, fault))
    for _, fault in outcomes:
        if fault:
            raise fault
    return [results[0] for results, _ in outcomes]


def on_first(peers: Peers, work: Callable[[], T]) -> T:
    """Like `on_each`, for work that rank 0 does for all."""
    return on_each(peers, lambda: [] if peers.rank else [work()])[0][0]


def require_room_for_all(peers: Peers, folder: Path, size: int, *, is_shared: bool) -> None:
    """Raises unless each disk has room for what all ranks will write to it."""
    disk = "" if is_shared else socket.gethostname()
    total = sum(own for other, own in peers.gather((disk, size)) if other == disk)
    on_each(peers, lambda: require_room(folder, total))
