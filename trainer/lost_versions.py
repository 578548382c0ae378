"""Going on after `weights` has lost its tail: from the best state left, under a new number."""

import asyncio
from contextlib import suppress

from rollstream.log.history import History
from rollstream.log.topics import Topic
from rollstream.schemas.base import below_floor
from rollstream.schemas.errors import BadRecord, RunFailed, WeightsUnreadable
from rollstream.schemas.records import LOST, Checkpoint, Drop, TrainerState, VersionRange
from rollstream.schemas.rollouts import Sample
from rollstream.store.checkpoints import read_place
from rollstream.trainer import jobs
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.recovery import sound_copy, train_up_to
from rollstream.trainer.worker_group import WorkerGroup


def sampled_by_lost(sample: Sample, lost: list[VersionRange] | None) -> BadRecord | None:
    for versions in lost or ():
        if any(version in versions for version in sample.versions):
            return BadRecord(LOST, f"the log has lost {versions}, by which it was sampled")
    return None


async def go_on_after(
    lost: VersionRange, history: History, crew: WorkerGroup, publisher: Publisher
) -> None:
    last, files = history.last, history.files
    starts = [at for _, at in sorted((await history.log.starts(Topic.SAMPLES)).items())]
    state = last.trainer if last else TrainerState(offsets=starts, floor=0, trained=[])
    # A lost step's checkpoint has replaced the one that the log names.
    if loaded := await _load_lost_checkpoint(history, crew, lost):
        version, place = loaded
        state = await _drop_trained(history, state, place)
        origin = f"the checkpoint of version {version}"
    else:
        origin = await _reach_last_logged(history, crew)
    await publisher.publish_after(lost, state)
    for uri, version in (await asyncio.to_thread(files.weights.versions)).items():
        if version in lost:
            await asyncio.to_thread(files.weights.delete, uri)
    message = f"the log has lost {lost}: version {publisher.version} goes on from {origin}"
    await history.log.report("trainer", "notice", message)


async def _load_lost_checkpoint(
    history: History, crew: WorkerGroup, lost: VersionRange
) -> tuple[int, TrainerState | None] | None:
    """The newest that is whole. Unlike a version, a checkpoint holds its own checksums."""
    files = history.files
    stored = await asyncio.to_thread(files.checkpoints.versions)
    for uri, version in sorted(stored.items(), key=lambda item: -item[1]):
        if version in lost:
            checkpoint = Checkpoint(version=version, uri=uri)
            folder = await asyncio.to_thread(files.fetch_checkpoint, checkpoint)
            fault, place = await crew.order(jobs.load_checkpoint, folder), read_place(folder)
            await asyncio.to_thread(files.release)
            if not fault:
                return version, place
    return None


async def _reach_last_logged(history: History, crew: WorkerGroup) -> str:
    """Says where the learner is. Its weights get a new number, so they need not be exact."""
    if (last := history.last) is None:
        return "version 0"
    if obstacle := await train_up_to(history, crew, last.checkpoint, last.version):
        with suppress(WeightsUnreadable):
            await crew.order(jobs.adopt, await sound_copy(history.files, last), last.checksum)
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
