"""Bringing a new trainer to the last committed version, or past versions that the log has lost."""

import asyncio
from contextlib import suppress
from pathlib import Path

from rollstream.log.history import History, version_of
from rollstream.log.topics import Topic
from rollstream.schemas.base import below_floor
from rollstream.schemas.errors import RecordsGone, RunFailed, WeightsUnreadable
from rollstream.schemas.records import (
    LOST,
    Checkpoint,
    Drop,
    TrainerState,
    VersionRange,
    Weights,
)
from rollstream.schemas.rollouts import Sample
from rollstream.store.checkpoints import CheckpointUnreadable, read_trainer_state
from rollstream.store.run_files import RunFiles
from rollstream.trainer.intake import logged_samples
from rollstream.trainer.learner import Learner
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.step import Step, train
from rollstream.trainer.worker_group import WorkerGroup


def stored_folders(files: RunFiles) -> dict[str, int]:
    return files.weights.versions() | files.checkpoints.versions()


async def recover(
    history: History, workers: WorkerGroup, stored_before_fence: dict[str, int]
) -> bool:
    """Trains the steps since the last checkpoint again. False if that was not exact."""
    uncommitted = _uncommitted(stored_before_fence, history)
    exact = history.last is None or await _resume(history, workers, history.last)
    # Only now, so that a recovery that fails deletes nothing.
    for uri in uncommitted:
        await asyncio.to_thread(history.files.weights.delete, uri)  # or a checkpoint
    return exact


async def reach(
    history: History, workers: WorkerGroup, checkpoint: Checkpoint | None, version: int
) -> str | None:
    """Brings the learner to `version`. Returns why, if it had to take the published weights.

    Without a checkpoint, the learner must be at version 0.
    """
    if (obstacle := await _train_up_to(history, workers, checkpoint, version)) is None:
        return None
    if (event := history.events.get(version)) is None:
        raise RunFailed(obstacle)
    try:
        await _adopt(history.files, workers, event)
    except WeightsUnreadable as error:
        raise RunFailed(f"{obstacle}, and {error}") from error
    return f"{obstacle}: going on from the published weights of version {version}"


async def train_again(history: History, workers: WorkerGroup, event: Weights) -> None:
    recipe = history.recipes[event.recipe_offset]
    samples = await logged_samples(history.log, workers, recipe, event.spans)
    step = Step(recipe, samples, event.version - 1, event.baseline, event.lr_share)
    await workers.execute(train, step)


async def _load_checkpoint(
    files: RunFiles, workers: WorkerGroup, checkpoint: Checkpoint
) -> tuple[str | None, TrainerState | None]:
    """Loads it on every rank. Returns any fault in its files, and its place on `samples`."""
    try:
        await workers.execute_on(files, Learner.load_checkpoint, checkpoint)
    except CheckpointUnreadable as error:
        return str(error), None
    return None, await asyncio.to_thread(read_trainer_state, files, checkpoint)


async def _adopt(files: RunFiles, workers: WorkerGroup, event: Weights) -> None:
    """Gives published weights to a learner that is at or near that version already."""
    await workers.execute_on(files, Learner.load_version, event, keep_low_bits=True)


def _uncommitted(stored_before_fence: dict[str, int], history: History) -> list[str]:
    """The folders that lay there before the fence and are not committed, so never will be."""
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


async def _resume(history: History, workers: WorkerGroup, last: Weights) -> bool:
    async def notice(message: str) -> None:
        await history.log.report("trainer", "notice", message)

    steps = last.version - version_of(last.checkpoint)
    await notice(f"resuming at version {last.version}; logged steps to train again: {steps}")
    if inexact := await reach(history, workers, last.checkpoint, last.version):
        await notice(inexact)
    elif await _rewrite_if_damaged(history.files, workers, last):
        await notice(f"the files of version {last.version} were lost or damaged: wrote them again")
    return not inexact


async def _train_up_to(
    history: History, workers: WorkerGroup, checkpoint: Checkpoint | None, version: int
) -> str | None:
    """Trains the logged steps from the checkpoint on. Returns why, if the result is not exact."""
    if checkpoint:
        fault, _ = await _load_checkpoint(history.files, workers, checkpoint)
        if fault:
            return f"the optimizer's state is lost ({fault})"
    try:
        for each in range(version_of(checkpoint) + 1, version + 1):
            if each not in history.events:
                raise RecordsGone(f"version {each} is missing from {Topic.WEIGHTS}")
            await train_again(history, workers, history.events[each])
    except RecordsGone as error:
        return f"the steps since the checkpoint cannot be trained again ({error}, as after forget)"
    if version == 0:
        return None
    published = history.events[version].checksum
    if await workers.execute(Learner.checksum, published) == published:
        return None
    return (
        f"training again did not give version {version} bit for bit, as happens on another layout, "
        "other hardware or another release of Rollstream"
    )


async def _rewrite_if_damaged(files: RunFiles, workers: WorkerGroup, event: Weights) -> bool:
    draft_uri = files.weights.new_uri(event.version)
    return await workers.execute_on(files, Learner.rewrite_if_damaged, event, draft_uri)


async def go_on_after(
    lost: VersionRange, history: History, workers: WorkerGroup, publisher: Publisher
) -> None:
    """Commits the best state that is left, under the first number that was never used."""
    last, files = history.last, history.files
    starts = [at for _, at in sorted((await history.log.starts(Topic.SAMPLES)).items())]
    state = (
        last.trainer if last else TrainerState(offsets=starts, read_to=starts, floor=0, trained=[])
    )
    # A lost step's checkpoint has replaced the one that the log names.
    if loaded := await _load_lost_checkpoint(history, workers, lost):
        version, place = loaded
        state = await _drop_trained(history, state, place)
        origin = f"the checkpoint of version {version}"
    else:
        origin = await _reach_last_logged(history, workers)
    publisher.lost = [*(publisher.lost or ()), lost]
    await publisher.publish_starting_point(lost.last + 1, state)
    for uri, version in (await asyncio.to_thread(files.weights.versions)).items():
        if version in lost:
            await asyncio.to_thread(files.weights.delete, uri)
    message = f"the log has lost {lost}: version {publisher.version} goes on from {origin}"
    await history.log.report("trainer", "notice", message)


async def _load_lost_checkpoint(
    history: History, workers: WorkerGroup, lost: VersionRange
) -> tuple[int, TrainerState | None] | None:
    """Loads the newest whole one of a lost step. Unlike a version, it holds its own checksums."""
    files = history.files
    stored = await asyncio.to_thread(files.checkpoints.versions)
    for uri, version in sorted(stored.items(), key=lambda item: -item[1]):
        if version in lost:
            checkpoint = Checkpoint(version=version, uri=uri)
            fault, place = await _load_checkpoint(files, workers, checkpoint)
            if not fault:
                return version, place
    return None


async def _reach_last_logged(history: History, workers: WorkerGroup) -> str:
    """Gets as near to the last logged version as it can, and says where that is."""
    if (last := history.last) is None:
        return "version 0"
    if obstacle := await _train_up_to(history, workers, last.checkpoint, last.version):
        with suppress(WeightsUnreadable):
            await _adopt(history.files, workers, last)
            return f"the published weights of version {last.version}, since {obstacle}"
        if last.checkpoint and not history.files.checkpoints.holding([last.checkpoint.uri]):
            raise RunFailed(f"{obstacle}, and the files of version {last.version} are gone too")
        return f"as near to version {last.version} as it can get, since {obstacle}"
    return f"version {last.version}"


async def _drop_trained(
    history: History, logged: TrainerState, place: TrainerState | None
) -> TrainerState:
    """Ends the groups that lost steps have trained. Without a `place`, that may be any."""
    log, spent = history.log, []
    starts, ends = await log.starts(Topic.SAMPLES), await log.ends(Topic.SAMPLES)
    read_to = [end for _, end in sorted(ends.items())]
    offsets = list(map(min, place.offsets, read_to)) if place else read_to
    floor, trained = (place.floor, place.trained) if place else (logged.floor, [])
    firsts = {partition: max(at, starts[partition]) for partition, at in enumerate(logged.offsets)}
    async for entry in log.scan(Topic.SAMPLES, firsts, ends):
        if not isinstance(sample := entry.record, Sample):
            continue
        group, is_passed = sample.group, entry.span.first < offsets[entry.span.partition]
        was_open = group not in logged.trained and not below_floor(group, logged.floor)
        if was_open and (is_passed or group in trained or below_floor(group, floor)):
            spent.append(group)
    detail = "it went into a step whose event the log has lost"
    for group in dict.fromkeys(spent):
        await log.write(Topic.DROPS, Drop(group=group, stage="trainer", reason=LOST, detail=detail))
    trained = list(dict.fromkeys([*logged.trained, *trained, *spent]))
    return TrainerState(offsets=offsets, read_to=read_to, floor=floor, trained=trained)
