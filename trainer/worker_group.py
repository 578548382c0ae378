"""The ranks in lockstep. Rank 0 alone writes to Kafka, and tells the others what to run."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from rollstream.images.vision import Vision, vision_for
from rollstream.log.stripes import Stripes
from rollstream.model.thread import ModelThread
from rollstream.model.turns import Turns
from rollstream.schemas.errors import BadBatch, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import StoredVersion
from rollstream.store.checkpoints import CheckpointUnreadable
from rollstream.store.run_files import RunFiles
from rollstream.text.model_files import fetch_model
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.reading import RankReader, ReadReport, ReadRequest

P = ParamSpec("P")
T = TypeVar("T")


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
            job, args, kwargs = call
            async with self.turns.holding():
                # Rank 0 has these too, and decides.
                with suppress(BadBatch, CheckpointUnreadable, WeightsUnreadable):
                    await self._thread.run_untimed(partial(job, self.learner, *args, **kwargs))
