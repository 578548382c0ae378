"""Going on after `weights` has lost its tail: from the best state left, under a new number."""

import asyncio
from contextlib import suppress

from rollstream.log.history import History
from rollstream.log.topics import Topic
from rollstream.schemas.base import below_floor
from rollstream.schemas.errors import RunFailed, WeightsUnreadable
from rollstream.schemas.records import LOST, Checkpoint, Drop, TrainerState, VersionRange
from rollstream.schemas.rollouts import Sample
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.recovery import adopt, load_checkpoint, train_up_to
from rollstream.trainer.worker_group import WorkerGroup


async def go_on_after(
    lost: VersionRange, history: History, workers: WorkerGroup, publisher: Publisher
) -> None:
    """Commits the best state that is left, under the first number that was never used."""
    last, files = history.last, history.files
    starts = [at for _, at in sorted((await history.log.starts(Topic.SAMPLES)).items())]
    state = last.trainer if last else TrainerState(offsets=starts, floor=0, trained=[])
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
            fault, place = await load_checkpoint(files, workers, checkpoint)
            if not fault:
                return version, place
    return None


async def _reach_last_logged(history: History, workers: WorkerGroup) -> str:
    """Gets as near to the last logged version as it can, and says where that is."""
    if (last := history.last) is None:
        return "version 0"
    if obstacle := await train_up_to(history, workers, last.checkpoint, last.version):
        with suppress(WeightsUnreadable):
            await adopt(history.files, workers, last)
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
        was_open = sample.group not in logged.trained and not below_floor(
            sample.group, logged.floor
        )
        is_passed = entry.span.first < offsets[entry.span.partition]
        if was_open and (is_passed or sample.group in trained or below_floor(sample.group, floor)):
            spent.append(sample.group)
    detail = "it went into a step whose event the log has lost"
    for group in dict.fromkeys(spent):
        await log.write(Topic.DROPS, Drop(group=group, stage="trainer", reason=LOST, detail=detail))
    trained = list(dict.fromkeys([*logged.trained, *trained, *spent]))
    return TrainerState(offsets=offsets, read_to=read_to, floor=floor, trained=trained)
