"""Several ranks read `samples` between them. Each keeps what it has read, and reports outlines.

Rank 0 deals out stripes of offsets, and queues the outlines. It then puts a batch in the order of
the ranks that hold it, so a step moves only the rollouts by which their shares are uneven.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollstream.algorithms.admission import misfit, untrainable
from rollstream.images.vision import Vision
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.stripes import (
    BATCHES_IN_A_STRIPE,
    StripePosition,
    Stripes,
    samples_in_a_batch,
    samples_in_a_share,
)
from rollstream.log.topics import Topic
from rollstream.schemas.errors import BadRecord, RecordsGone, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Span
from rollstream.schemas.rollouts import Sample
from rollstream.text.model_files import ModelFacts
from rollstream.trainer.batch import minibatch_groups
from rollstream.trainer.batch_shares import BatchShares
from rollstream.trainer.outline import SampleOutline
from rollstream.trainer.queue import Queued

_POLL_SECONDS = 0.02


class ReadRequest(NamedTuple):
    recipe: Recipe
    stripes: dict[int, dict[int, list[range]]]
    """By rank, and then by partition."""
    ends: dict[int, int]
    keep: Collection[Span] = ()
    """The ranks let go of all other samples."""
    facts: ModelFacts | None = None
    """To check new samples against. Unset for those of a logged step."""


class ReadReport(NamedTuple):
    found: list[Queued | Entry]
    """An entry is one that is no sample."""
    unfinished: dict[int, int]
    """By partition, where a record begins whose last part has not come."""
    fetches: int
    messages: int


Read = Callable[[ReadRequest], Awaitable[list[ReadReport]]]


@dataclass(frozen=True)
class RankReader:
    """One rank's part."""

    _stripes: Stripes
    _loop: asyncio.AbstractEventLoop
    """On which `_stripes` was opened."""
    shares: BatchShares
    _vision: Vision | None
    _positions: dict[int, StripePosition] = field(default_factory=dict)

    def answer(self, request: ReadRequest) -> list[ReadReport]:
        """On every rank's model thread. Returns all their reports. Rank 0 raises their errors."""
        ranks = self.shares.ranks
        own: ReadReport | RollstreamError
        try:
            own = self._read(request)
        except RollstreamError as error:
            own = error
        answers = ranks.gather(own)
        for answer in answers:
            if isinstance(answer, RollstreamError) and ranks.rank == 0:
                raise answer
        return [each for each in answers if isinstance(each, ReadReport)]

    def _read(self, request: ReadRequest) -> ReadReport:
        held, stripes = self.shares.held, self._stripes
        for span in held.keys() - set(request.keep):
            del held[span]
        positions = self._positions if request.facts else {}
        stripes.fetches = stripes.messages = 0
        own = request.stripes.get(self.shares.ranks.rank, {})
        reading = stripes.read(own, request.ends, positions)
        entries = asyncio.run_coroutine_threadsafe(reading, self._loop).result()
        firsts = {partition: at.assembler.first_unfinished for partition, at in positions.items()}
        return ReadReport(
            [self._hold(entry, request) for entry in entries],
            {partition: first for partition, first in firsts.items() if first is not None},
            stripes.fetches,
            stripes.messages,
        )

    def _hold(self, entry: Entry, request: ReadRequest) -> Queued | Entry:
        if not isinstance(sample := entry.record, Sample):
            return replace(entry, key=getattr(sample, "group", entry.key), record=entry.fault())
        fault: BadRecord | None = None
        if facts := request.facts:
            fault = misfit(sample.trajectories, facts.vocab_size, facts.context_length)
            fault = fault or untrainable(sample, request.recipe)
        if self._vision and not fault:
            fault = self._vision.misfit(sample.trajectories)
        self.shares.held[entry.span] = sample
        outline = SampleOutline.of(sample, request.recipe, divided=not fault)
        rank, share, span = self.shares.ranks.rank, self.shares.own, entry.span
        return Queued(replace(outline, holder=rank, share=share, span=span, fault=fault), span)


class DividedReader:
    """Rank 0's part. It stands in for a `Reader` of `samples`."""

    def __init__(
        self,
        recipe: Recipe,
        facts: ModelFacts,
        log: RunLog,
        starts: dict[int, int],
        read: Read,
        waiting: Callable[[], set[Span]],
    ) -> None:
        self._recipe, self._facts, self._log = recipe, facts, log
        self._read, self._waiting = read, waiting
        self._positions = dict(starts)
        self._reports: list[ReadReport] = []
        self._held: set[Span] = set()
        self._in_a_record = self._in_a_fetch = 1.0
        """The usual number of messages."""

    def restart_offsets(self) -> list[int]:
        """By partition, where another reader must start to see all that this one has not."""
        return [
            min([position, *(each.unfinished.get(partition, position) for each in self._reports)])
            for partition, position in sorted(self._positions.items())
        ]

    async def poll(self, timeout: float) -> list[Queued | Entry]:
        """About a batch at most of what has arrived, after waiting up to `timeout` seconds."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + timeout
        while True:
            ends, waiting = await self._log.ends(Topic.SAMPLES), self._waiting()
            for partition, position in self._positions.items():
                if position > ends[partition]:
                    raise RecordsGone(
                        f"records of {self._log.full_name(Topic.SAMPLES)} that the run still needs "
                        f"are gone: it has no offset {position} in partition {partition}. The "
                        "broker has lost its last writes"
                    )
            if ends != self._positions or (timeout and self._held - waiting):
                if found := await self._read_some(ends, waiting):
                    return found
            elif clock() >= deadline:
                return []
            else:
                await asyncio.sleep(_POLL_SECONDS)

    async def _read_some(self, ends: dict[int, int], waiting: set[Span]) -> list[Queued | Entry]:
        train, partitions = self._recipe.train, len(ends)
        of_a_step = self._in_a_record * train.groups_per_step / partitions
        # Single messages are dealt most evenly. Where they come in runs, what lies across the edge
        # of a stripe is fetched twice, so stripes are longer, while each rank still gets its turn.
        run = max(self._in_a_record, self._in_a_fetch, samples_in_a_batch(self._recipe, self._log))
        longest = self._in_a_record * max(1, samples_in_a_share(self._recipe, self._log))
        # A whole number of stripes to a share, or some ranks would get one more.
        width = round(longest / max(1, longest // (1 + BATCHES_IN_A_STRIPE * (run - 1))))
        reach = max(round(of_a_step), width * train.ranks)
        ends = {p: min(end, self._positions[p] + reach) for p, end in ends.items()}
        stripes: dict[int, dict[int, list[range]]] = {}
        for partition, end in ends.items():
            start = self._positions[partition]
            for number in range(start // width, -(-end // width)) if start < end else ():
                rank = (number + partition * train.ranks // partitions) % train.ranks
                stripe = range(max(number * width, start), min((number + 1) * width, end))
                stripes.setdefault(rank, {}).setdefault(partition, []).append(stripe)

        request = ReadRequest(self._recipe, stripes, ends, waiting, self._facts)
        self._reports, self._positions = await self._read(request), ends
        found = [each for report in self._reports for each in report.found]
        self._held = waiting | {each.span for each in found}
        if found:
            spanned = sum(each.span.last + 1 - each.span.first for each in found) / len(found)
            fetches = max(sum(each.fetches for each in self._reports), 1)
            fetched = max(sum(each.messages for each in self._reports) / fetches, 1)
            self._in_a_record = (self._in_a_record + spanned) / 2
            self._in_a_fetch = (self._in_a_fetch + fetched) / 2
        return sorted(found, key=lambda each: (each.span.partition, each.span.last))


def likely_holders(recipe: Recipe, samples: int, shares: BatchShares) -> list[int]:
    """For each of a batch's samples, a rank of the share that it will probably fall to."""
    ranks = sorted(range(shares.ranks.size), key=shares.of_ranks.__getitem__)
    sizes = (each.stop - each.start for each in minibatch_groups(samples, recipe.train.minibatches))
    return [ranks[number * len(ranks) // size] for size in sizes for number in range(size)]


async def read_logged(
    recipe: Recipe, spans: Sequence[Span], shares: BatchShares, read: Read
) -> list[SampleOutline]:
    """Has the ranks read a logged step's samples, each those that are likely to be its own."""
    holders = dict(zip(spans, likely_holders(recipe, len(spans), shares), strict=True))
    stripes: dict[int, dict[int, list[range]]] = {}
    ends: dict[int, int] = {}
    for span in sorted(holders, key=lambda each: each.first):
        own = stripes.setdefault(holders[span], {}).setdefault(span.partition, [])
        own.append(range(span.first, span.first + 1))
        ends[span.partition] = max(ends.get(span.partition, 0), span.last + 1)
    found = {
        each.span: each.sample
        for report in await read(ReadRequest(recipe, stripes, ends))
        for each in report.found
        if isinstance(each, Queued) and isinstance(each.sample, SampleOutline)
    }
    for span in spans:
        if span not in found:
            raise RecordsGone(f"a record is missing from {Topic.SAMPLES} at {span}")
        if fault := found[span].fault:
            raise RecordsGone(str(fault))
    return [found[span] for span in spans]
