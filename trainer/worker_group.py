"""The ranks in lockstep. Rank 0 alone talks to Kafka, and tells the others what to run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from rollstream.images.vision import Vision, vision_for
from rollstream.model.thread import ModelThread
from rollstream.model.turns import Turns
from rollstream.schemas.errors import BadBatch
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import fetch_model
from rollstream.trainer.learner import Learner
from rollstream.trainer.ranks import Ranks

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

    @classmethod
    async def start(cls, recipe: Recipe, turns: Turns | None = None) -> "WorkerGroup":
        """Joins the other ranks, and loads this one's share of the models."""
        thread, turns = ModelThread("learner", recipe.run.work_timeout), turns or Turns()

        def build() -> "WorkerGroup":
            ranks, folder = Ranks.join(recipe.model.device), fetch_model(recipe.model.path)
            learner = Learner(recipe, folder, ranks)
            return cls(ranks, learner, vision_for(recipe, folder), turns, thread)

        async with turns.holding():
            return await thread.run(build)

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

    async def serve(self) -> None:
        """On the other ranks: runs what rank 0 executes, until the process is ended."""
        while True:
            call: Any = await self._thread.run_untimed(partial(self.ranks.broadcast, None))
            job, args, kwargs = call
            async with self.turns.holding():
                with suppress(BadBatch):  # rank 0 has it too, and decides
                    await self._thread.run_untimed(partial(job, self.learner, *args, **kwargs))
