"""Bringing a new trainer to the last committed version. It commits nothing."""

import asyncio
from pathlib import Path

from rollstream.log.history import History, version_of
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RecordsGone, RunFailed, WeightsUnreadable
from rollstream.schemas.records import Checkpoint, StoredVersion, Weights
from rollstream.schemas.rollouts import Sample
from rollstream.store.run_files import RunFiles
from rollstream.store.tensors import read_tensors
from rollstream.trainer import jobs
from rollstream.trainer.worker_group import WorkerGroup


def stored_folders(files: RunFiles) -> dict[str, int]:
    return files.weights.versions() | files.checkpoints.versions()


async def recover(history: History, crew: WorkerGroup, stored_before_fence: dict[str, int]) -> bool:
    """Trains the steps since the last checkpoint again. False if that was not exact."""
    uncommitted = _uncommitted(stored_before_fence, history)
    exact = history.last is None or await _resume(history, crew, history.last)
    # Only now, so that a recovery that fails deletes nothing.
    for uri in uncommitted:
        await asyncio.to_thread(history.files.weights.delete, uri)  # or a checkpoint
    return exact


async def reach(
    history: History, crew: WorkerGroup, checkpoint: Checkpoint | None, version: int
) -> str | None:
    """Says why, if it had to take the published weights. No checkpoint needs a new crew."""
    if (obstacle := await train_up_to(history, crew, checkpoint, version)) is None:
        return None
    if (event := history.events.get(version)) is None:
        raise RunFailed(obstacle)
    try:
        folder = await sound_copy(history.files, event)
    except WeightsUnreadable as error:
        raise RunFailed(f"{obstacle}, and {error}") from error
    await crew.order(jobs.adopt, folder, event.checksum)
    return f"{obstacle}: going on from the published weights of version {version}"


async def train_again(history: History, crew: WorkerGroup, event: Weights) -> None:
    samples = await history.log.fetch(Topic.SAMPLES, Sample, event.spans)
    rollouts = [each for sample in samples for each in sample.trajectories]
    if crew.vision and (fault := await asyncio.to_thread(crew.vision.misfit, rollouts)):
        raise RecordsGone(str(fault))
    recipe = history.recipes[event.recipe_offset]
    await crew.order(jobs.step, samples, recipe, event.baseline, event.version - 1, event.lr_share)


async def has_weights_of(crew: WorkerGroup, event: Weights) -> bool:
    """A checksum covers names, and earlier releases published experts under others."""
    for fused in (False, True) if crew.has_two_namings else (False,):
        if await crew.order(jobs.weights_checksum, fused) == event.checksum:
            return True
    return False


def _uncommitted(stored_before_fence: dict[str, int], history: History) -> list[str]:
    """What lay there before the fence and is not committed now never will be."""
    uris = [event.uri for event in history.events.values()]
    uris += [event.checkpoint.uri for event in history.events.values() if event.checkpoint]
    committed = {Path(uri).name for uri in uris}
    logged, stored = max(history.events, default=0), max(stored_before_fence.values(), default=0)
    names = {Path(uri).name for uri in stored_before_fence}
    if stored > logged + 1 and committed.isdisjoint(names):
        raise RunFailed(
            f"{history.files.place} holds version {stored}, but the log of {history.log.name!r} "
            f"ends at {logged}: the folder is another run's"
        )
    return [
        uri
        for uri, version in stored_before_fence.items()
        if version >= min(history.events, default=0) and Path(uri).name not in committed
    ]


async def _resume(history: History, crew: WorkerGroup, last: Weights) -> bool:
    async def notice(message: str) -> None:
        await history.log.report("trainer", "notice", message)

    steps = last.version - version_of(last.checkpoint)
    await notice(f"resuming at version {last.version}; logged steps to train again: {steps}")
    if inexact := await reach(history, crew, last.checkpoint, last.version):
        await notice(inexact)
    elif await _rewrite_if_damaged(history.files, crew, last):
        await notice(f"the files of version {last.version} were lost or damaged: wrote them again")
    return not inexact


async def train_up_to(
    history: History, crew: WorkerGroup, checkpoint: Checkpoint | None, version: int
) -> str | None:
    """Returns what kept it from that version's exact state."""
    if checkpoint:
        folder = await asyncio.to_thread(history.files.fetch_checkpoint, checkpoint)
        fault = await crew.order(jobs.load_checkpoint, folder)
        await asyncio.to_thread(history.files.release)
        if fault:
            return f"the optimizer's state is lost ({fault.replace(str(folder), checkpoint.uri)})"
    try:
        for each in range(version_of(checkpoint) + 1, version + 1):
            if each not in history.events:
                raise RecordsGone(f"version {each} is missing from {Topic.WEIGHTS}")
            await train_again(history, crew, history.events[each])
    except RecordsGone as error:
        return f"the steps since the checkpoint cannot be trained again ({error}, as after forget)"
    if version == 0 or await has_weights_of(crew, history.events[version]):
        return None
    return (
        f"training again did not give version {version} bit for bit, as happens on another layout, "
        "other hardware or another release of Rollstream"
    )


async def sound_copy(files: RunFiles, stored: StoredVersion) -> Path:
    """Raises WeightsUnreadable. An outage of the store is another error, and ends the process."""
    folder = await asyncio.to_thread(files.fetch, stored)
    await asyncio.to_thread(read_tensors, str(folder), stored.checksum)
    return folder


async def _rewrite_if_damaged(files: RunFiles, crew: WorkerGroup, event: Weights) -> bool:
    try:
        await sound_copy(files, event)
    except WeightsUnreadable:
        draft = files.draft(files.weights.new_uri(event.version))
        fused = crew.has_two_namings and await crew.order(jobs.weights_checksum) != event.checksum
        await crew.order(jobs.publish, draft, files.shard_bytes, fused)
        await asyncio.to_thread(files.replace, event, draft)
        return True
    return False
