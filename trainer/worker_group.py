"""The ranks in lockstep. Rank 0 alone talks to Kafka, and tells the others what to do."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from rollstream.images.vision import Vision, vision_for
from rollstream.model.thread import ModelThread
from rollstream.model.turns import Turns
from rollstream.schemas.errors import BadBatch
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import fetch_model
from rollstream.trainer.learner import DeepSpeedLearner, Learner
from rollstream.trainer.ranks import Ranks

P = ParamSpec("P")
T = TypeVar("T")


class WorkerGroup:
    def __init__(
        self,
        thread: ModelThread,
        ranks: Ranks,
        learner: DeepSpeedLearner,
        vision: Vision | None,
        turns: Turns,
    ) -> None:
        self._thread = thread
        self._ranks = ranks
        self._learner = learner
        self.leads = ranks.rank == 0
        self.notice = learner.notice
        self.has_two_namings = learner.has_two_namings
        self.vision = vision
        self.turns = turns

    @classmethod
    async def assemble(cls, recipe: Recipe, turns: Turns | None = None) -> "WorkerGroup":
        # One thread does all the work, since a device and a process group belong to their thread.
        thread = ModelThread("learner", recipe.run.work_timeout)
        turns = turns or Turns()

        def build() -> "WorkerGroup":
            ranks, folder = Ranks.join(recipe.model.device), fetch_model(recipe.model.path)
            learner = DeepSpeedLearner(recipe, folder, ranks)
            return cls(thread, ranks, learner, vision_for(recipe, folder), turns)

        async with turns.holding():
            return await thread.run(build)

    async def order(
        self, job: Callable[Concatenate[Learner, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """On rank 0: every rank runs `job`, one of the functions in `jobs`."""

        def run() -> T:
            self._ranks.broadcast((job, args, kwargs))
            return job(self._learner, *args, **kwargs)

        async with self.turns.holding():
            return await self._thread.run(run)

    async def obey(self) -> None:
        """On the other ranks: until the process is ended."""
        while True:
            order: Any = await self._thread.run_untimed(partial(self._ranks.broadcast, None))
            job, args, kwargs = order
            async with self.turns.holding():
                with suppress(BadBatch):  # rank 0 has it too, and decides
                    await self._thread.run_untimed(partial(job, self._learner, *args, **kwargs))
