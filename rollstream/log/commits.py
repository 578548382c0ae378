"""Writing to `weights`, which only the newest trainer may do."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiokafka.errors import InvalidProducerEpoch, ProducerFenced

from rollstream.log.rights import transactional_id
from rollstream.log.run_log import RunLog, send
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.events import Weights

Commit = Callable[[Weights], Awaitable[None]]

# Readers wait behind a dead trainer's open transaction until it times out.
_OPEN_SECONDS = 30


@asynccontextmanager
async def fence(log: RunLog) -> AsyncIterator[Commit]:
    """From here on no earlier trainer can commit, so the end of `weights` is final."""
    options = {
        "transactional_id": transactional_id(log.name),
        "transaction_timeout_ms": _OPEN_SECONDS * 1000,
    }
    async with log.cluster.producer(**options) as producer:

        async def commit(event: Weights) -> None:
            async with log.cluster.bounded(f"commit version {event.version}"):
                try:
                    async with producer.transaction():
                        await send(producer, log.full_name(Topic.WEIGHTS), 0, event)
                except (ProducerFenced, InvalidProducerEpoch) as error:
                    raise RollstreamError(
                        f"another trainer has taken over, or this one stalled for {_OPEN_SECONDS} "
                        f"s, so its version {event.version} was not committed"
                    ) from error

        yield commit


async def require_not_replaced(log: RunLog, own_version: int) -> None:
    """The fence guards only commits, so a trainer asks this before it drops a group or the run."""
    newest = await log.newest(Topic.WEIGHTS, Weights)
    if newest and newest.version > own_version:
        raise RollstreamError(f"another trainer has taken over, and is at version {newest.version}")
