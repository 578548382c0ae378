"""The ranks in lockstep. Rank 0 alone writes to Kafka, and tells the others what to run."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from rollstream.images.vision import Vision, vision_for
from rollstream.log.stripes import Stripes
from rollstream.model.thread import ModelThread
from rollstream.model.turns import Turns
from rollstream.schemas import wire
from rollstream.schemas.errors import BadBatch, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Span, StoredVersion
from rollstream.schemas.rollouts import Sample
from rollstream.store.checkpoints import CheckpointUnreadable
from rollstream.store.run_files import RunFiles
from rollstream.text.model_files import fetch_model
from rollstream.trainer.batch_shares import BatchShares
from rollstream.trainer.learner import Learner
from rollstream.trainer.outline import outline_of
from rollstream.trainer.queue import Queued
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.reading import RankReader, ReadReport, ReadRequest, likely_holders

P = ParamSpec("P")
T = TypeVar("T")

_HAND_OUT = "hand out"


@dataclass(frozen=True)
class WorkerGroup:
    ranks: Ranks
    learner: Learner
    vision: Vision | None
    turns: Turns
    _thread: ModelThread
    """It does all the work, since a device and a process group belong to their thread."""
    reader: RankReader | None = None
    """Set if the ranks read `samples` between them."""

    @classmethod
    async def start(
        cls, recipe: Recipe, turns: Turns | None = None, stripes: Stripes | None = None
    ) -> "WorkerGroup":
        """Joins the other ranks, and loads this one's share of the models."""
        thread, turns = ModelThread("learner", recipe.run.work_timeout), turns or Turns()
        loop = asyncio.get_running_loop()

        def build() -> "WorkerGroup":
            ranks, folder = Ranks.join(recipe.model.device), fetch_model(recipe.model.path)
            learner, vision = Learner(recipe, folder, ranks), vision_for(recipe, folder)
            reader = RankReader(stripes, loop, learner.policy.shares, vision) if stripes else None
            return cls(ranks, learner, vision, turns, thread, reader)

        async with turns.holding():
            return await thread.run(build)

    async def read(self, request: ReadRequest) -> list[ReadReport]:
        """On rank 0: has every rank read its stripes, for which none needs a turn on its GPU."""
        return await self._thread.run(lambda: self._read(self.ranks.broadcast(request)))

    def _read(self, request: ReadRequest) -> list[ReadReport]:
        assert self.reader
        return self.reader.answer(request)

    async def hand_out(self, recipe: Recipe, batch: Sequence[Queued]) -> list[Queued]:
        """On rank 0, which has these samples: sends each to one rank, and returns outlines."""
        if self.ranks.size == 1:
            return list(batch)
        shares, outlined = self.learner.policy.shares, []
        by_rank: dict[int, dict[Span, bytes]] = {}
        for place, rank in enumerate(likely_holders(recipe, len(batch), shares)):
            # Not its own span, which a broker may leave out when a write was repeated.
            each, key = batch[place], Span(partition=0, first=place, last=place)
            assert isinstance(each.sample, Sample)
            by_rank.setdefault(rank, {})[key] = wire.encode(each.sample)  # smaller than a pickle
            outline = outline_of(each.sample, recipe, divided=True)
            outline = replace(outline, holder=rank, share=shares.of_ranks[rank], span=key)
            outlined.append(Queued(outline, each.span))

        def run() -> None:
            self.ranks.broadcast(_HAND_OUT)
            self._take_samples(by_rank)

        await self._thread.run(run)
        return outlined

    def _take_samples(self, by_rank: dict[int, dict[Span, bytes]]) -> None:
        held, each_alone = self.learner.policy.shares.held, list(range(self.ranks.size))
        held.clear()
        for own in BatchShares(self.ranks, each_alone).deliver(by_rank):
            held.update({key: cast(Sample, wire.decode(data)) for key, data in own.items()})

    async def execute(
        self, job: Callable[Concatenate[Learner, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """On rank 0: has every rank call `job` with its learner, and returns this rank's result.

        The others get `job` by its name, so it is a module's function or a method of `Learner`.
        """

        def run() -> T:
            self.ranks.broadcast((job, args, kwargs))
            return job(self.learner, *args, **kwargs)

        async with self.turns.holding():
            return await self._thread.run(run)

    async def execute_on(
        self,
        files: RunFiles,
        job: Callable[Concatenate[Learner, RunFiles, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Like `execute`, for a job that reads `files`. A store has time limits of its own."""

        def run() -> T:
            self.ranks.broadcast((job, (files, *args), kwargs))
            return job(self.learner, files, *args, **kwargs)

        async with self.turns.holding():
            return await (self._thread.run_untimed if files.in_store else self._thread.run)(run)

    async def begin_repair(self, files: RunFiles, stored: StoredVersion) -> Callable[[], bool]:
        """One rank begins at once. Several hear of it when their step has ended."""
        if self.ranks.size == 1:
            return self.learner.begin_repair(files, stored)
        return await self.execute_on(files, Learner.begin_repair, stored)

    async def serve(self) -> None:
        """On the other ranks: runs what rank 0 executes, until the process is ended."""
        while True:
            call: Any = await self._thread.run_untimed(partial(self.ranks.broadcast, None))
            if isinstance(call, ReadRequest):
                await self._thread.run_untimed(partial(self._read, call))
                continue
            if call == _HAND_OUT:
                await self._thread.run_untimed(partial(self._take_samples, {}))
                continue
            job, args, kwargs = call
            async with self.turns.holding():
                # Rank 0 has these too, and decides.
                with suppress(BadBatch, CheckpointUnreadable, WeightsUnreadable):
                    await self._thread.run_untimed(partial(job, self.learner, *args, **kwargs))
