"""Reading `samples` in stripes, so that several processes each fetch and decode only a part.

A stripe is a range of offsets in one partition. A record belongs to the stripe in which it begins.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Self

from rollstream.log.parts import Assembler, Entry
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.recipe import Recipe

BATCHES_IN_A_STRIPE = 16
"""The Kafka batch across a stripe's edge is fetched twice, so a stripe should hold this many."""


def samples_in_a_share(recipe: Recipe, log: RunLog) -> float:
    """How many of one partition go into one rank's part of a minibatch."""
    train = recipe.train
    return train.groups_per_step / (log.partitions[Topic.SAMPLES] * train.ranks * train.minibatches)


def samples_in_a_batch(recipe: Recipe, log: RunLog) -> int:
    """The most that one Kafka batch may hold, so that no rank fetches much of the others'."""
    return max(1, int(samples_in_a_share(recipe, log) / BATCHES_IN_A_STRIPE))


def write_for_stripes(recipe: Recipe, log: RunLog) -> None:
    """Keeps the Kafka batches small that this log writes to `samples`, if ranks divide those."""
    if recipe.train.ranks > 1:
        log.limit_batches(Topic.SAMPLES, samples_in_a_batch(recipe, log))


@dataclass
class StripePosition:
    """A process's place in one partition."""

    assembler: Assembler = field(default_factory=Assembler)
    offset: int = 0


class Stripes:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        for partition in reader.positions:
            reader.pause(partition)
        self.fetches = self.messages = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, log: RunLog, needed: bool = True) -> AsyncIterator[Self | None]:
        if not needed:
            yield None
            return
        starts = dict.fromkeys(range(log.partitions[Topic.SAMPLES]), 0)
        # A broker then answers with the one batch of messages that holds the offset.
        async with log.reader(Topic.SAMPLES, starts, max_partition_fetch_bytes=1) as reader:
            yield cls(reader)

    async def read(
        self,
        stripes: Mapping[int, Sequence[range]],
        ends: Mapping[int, int],
        positions: dict[int, StripePosition],
    ) -> list[Entry]:
        """The records that begin in these stripes, which are in order in each partition.

        It follows a record beyond its stripe, up to `ends`. One that is still unfinished there
        stays in `positions`, and the next call goes on with it.
        """
        entries: list[Entry] = []
        for partition, end in ends.items():
            at, own = positions.setdefault(partition, StripePosition()), stripes.get(partition, ())
            for stripe in (*own, range(end, end)):
                while True:
                    if at.assembler.first_unfinished is None:
                        at.offset = max(at.offset, stripe.start)
                    if at.offset >= stripe.stop:
                        break
                    messages = await self._reader.fetch_at(partition, at.offset)
                    self.fetches, self.messages = self.fetches + 1, self.messages + len(messages)
                    for message in messages:
                        if message.offset < end:
                            is_own = any(message.offset in each for each in own)
                            entries += at.assembler.add(message, may_begin=is_own)
                    at.offset = min(self._reader.positions[partition], end)
        return entries
