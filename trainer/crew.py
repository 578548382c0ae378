"""The ranks in lockstep. Rank 0 alone talks to Kafka, and tells the others what to do."""

import math
import shutil
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from rollstream.images.vision import Vision, vision_for
from rollstream.model.thread import ModelThread
from rollstream.schemas.errors import RollstreamError, RunFailed
from rollstream.schemas.events import Baseline
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Sample
from rollstream.store.tensors import checksum, checksum_of_stream, write_stream, write_tensors
from rollstream.text.model_files import fetch_model
from rollstream.trainer.learner import DeepSpeedLearner, Learner, Stream
from rollstream.trainer.ranks import Ranks

P = ParamSpec("P")
T = TypeVar("T")


class Crew:
    def __init__(
        self, thread: ModelThread, ranks: Ranks, learner: DeepSpeedLearner, vision: Vision | None
    ) -> None:
        self._thread = thread
        self._ranks = ranks
        self._learner = learner
        self.leads = ranks.rank == 0
        self.notice = learner.notice
        self.vision = vision

    @classmethod
    async def assemble(cls, recipe: Recipe) -> "Crew":
        # One thread does all the work, since a device and a process group belong to their thread.
        thread = ModelThread("learner", recipe.run.work_timeout)

        def build() -> "Crew":
            ranks, folder = Ranks.join(recipe.model.device), fetch_model(recipe.model.path)
            learner = DeepSpeedLearner(recipe, folder, ranks)
            return cls(thread, ranks, learner, vision_for(recipe, folder))

        return await thread.run(build)

    async def order(
        self, job: Callable[Concatenate[Learner, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """On rank 0: every rank runs `job`, one of this module's functions."""
        return await self._thread.run(lambda: self._run((job, args, kwargs)))

    async def obey(self) -> None:
        """On the other ranks: until the process is ended."""
        while True:
            await self._thread.run_untimed(lambda: self._run(None))

    def _run(self, order: tuple[Callable[..., T], Any, Any] | None) -> T:
        order = self._ranks.broadcast(order)
        assert order is not None
        job, args, kwargs = order
        return job(self._learner, *args, **kwargs)


def step(
    learner: Learner,
    samples: list[Sample],
    recipe: Recipe,
    baseline: Baseline | None,
    version: int,
    lr_share: float,
) -> dict[str, float]:
    learner.configure(recipe)
    return learner.step(samples, baseline, version, lr_share)


def publish(
    learner: Learner, folder: Path, shard_bytes: float = math.inf, fused: bool = False
) -> str:
    return prepare_to_publish(learner, folder, shard_bytes, fused)()


def prepare_to_publish(
    learner: Learner, folder: Path, shard_bytes: float, fused: bool = False
) -> Callable[[], str]:
    """The result writes the files, and may run beside the next step's passes."""
    if stream := learner.stream(fused):
        written = _write_now(*stream, folder, shard_bytes) if learner.leads else ""
        deque(stream[1], maxlen=0)  # the other ranks take part in each gathering
        return lambda: written
    if (weights := learner.weights()) is None:
        return lambda: ""
    release = learner.hold_weights()

    def write() -> str:
        try:
            return write_tensors(folder, dict(map(_finite, weights.items())), shard_bytes)
        finally:
            release()

    return write


def _write_now(plan: Mapping[str, torch.Tensor], tensors: Stream, folder: Path, size: float) -> str:
    try:
        return write_stream(folder, plan, map(_finite, tensors), size)
    except RollstreamError:
        deque(tensors, maxlen=0)  # or the other ranks would wait for ever
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _finite(named: tuple[str, torch.Tensor]) -> tuple[str, torch.Tensor]:
    # A finite gradient can still overflow in the update. One bad number spoils the sum.
    if not named[1].sum().isfinite():
        raise RunFailed(
            f"the update made {named[0]} not finite, so it was not published: lower train.lr"
        )
    return named


def weights_checksum(learner: Learner, fused: bool = False) -> str:
    if stream := learner.stream(fused):
        return checksum_of_stream(stream[1])
    weights = learner.weights()
    return "" if weights is None else checksum(weights)


def adopt(learner: Learner, folder: Path, expected_checksum: str) -> None:
    learner.load_version(folder, expected_checksum)


def roll_back(learner: Learner, folder: Path, expected_checksum: str) -> None:
    """The moments would lead straight back to the weights that were given up."""
    adopt(learner, folder, expected_checksum)
    learner.clear_moments()


def save_checkpoint(learner: Learner, folder: Path) -> None:
    learner.save_checkpoint(folder)


def load_checkpoint(learner: Learner, folder: Path) -> str | None:
    """Returns a fault, since one that was raised would end the other ranks."""
    try:
        learner.load_checkpoint(folder)
    except RunFailed as error:
        return str(error)
    return None
