"""What rank 0 can order. Every rank runs the same job on its own learner."""

import math
import shutil
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from rollstream.schemas.errors import RollstreamError, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import Sample
from rollstream.store.tensors import checksum, checksum_of_stream, write_stream, write_tensors
from rollstream.trainer.learner import Learner, Stream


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


def trial(
    learner: Learner, sample: Sample, recipe: Recipe, baseline: Baseline | None, version: int
) -> None:
    """Raises what a step on this group alone would, and changes nothing."""
    learner.configure(recipe)
    learner.step([sample], baseline, version, trial=True)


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
    # A finite gradient can still overflow in the update. One bad number spoils the sum, which is
    # quick to take. In float16 good numbers can spoil it too.
    if not (named[1].sum().isfinite() or named[1].isfinite().all()):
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
    """For a learner that is at or near that version already."""
    learner.load_version(folder, expected_checksum, keep_low_bits=True)


def roll_back(learner: Learner, folder: Path, expected_checksum: str) -> None:
    """The moments would lead straight back to the weights that were given up."""
    learner.load_version(folder, expected_checksum)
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
