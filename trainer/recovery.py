"""Bringing a new trainer to the last committed version. It commits nothing."""

import asyncio
import shutil
from pathlib import Path

from rollstream.log.history import History, version_of
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError, RunFailed
from rollstream.schemas.events import Checkpoint, Weights
from rollstream.schemas.rollouts import Sample
from rollstream.store.folders import checkpoint_folders, weight_folders
from rollstream.store.tensors import read_tensors
from rollstream.trainer import crew as jobs
from rollstream.trainer.crew import Crew


def stored_folders(run_folder: Path) -> dict[Path, int]:
    return weight_folders(run_folder).versions() | checkpoint_folders(run_folder).versions()


def delete_uncommitted(stored_before_fence: dict[Path, int], history: History) -> None:
    """What lay there before the fence and is not committed now never will be."""
    uris = [event.uri for event in history.events.values()]
    uris += [event.checkpoint.uri for event in history.events.values() if event.checkpoint]
    committed = {Path(uri).name for uri in uris}
    for folder, version in stored_before_fence.items():
        if version >= min(history.events, default=0) and folder.name not in committed:
            shutil.rmtree(folder, ignore_errors=True)


async def recover(history: History, crew: Crew) -> bool:
    """Trains the steps since the last checkpoint again. False if that was not exact."""
    if (last := history.last) is None:
        return True

    async def notice(message: str) -> None:
        await history.log.report("trainer", "notice", message)

    steps = last.version - version_of(last.checkpoint)
    await notice(f"resuming at version {last.version}; logged steps to train again: {steps}")
    if not await reach(history, crew, last.checkpoint, last.version):
        await notice(
            f"training again did not give version {last.version} bit for bit, as happens on "
            "another layout or other hardware: going on from its published weights"
        )
        return False
    if await _rewrite_if_damaged(history.folder, crew, last):
        await notice(f"the files of version {last.version} were lost or damaged: wrote them again")
    return True


async def reach(history: History, crew: Crew, checkpoint: Checkpoint | None, version: int) -> bool:
    """Returns False if it had to take the published weights. No checkpoint needs a new crew."""
    if checkpoint is not None:
        await crew.order(jobs.load_checkpoint, history.path_of(checkpoint))
    for each in range(version_of(checkpoint) + 1, version + 1):
        await train_again(history, crew, history.events[each])
    if version == 0 or await crew.order(jobs.weights_checksum) == history.events[version].checksum:
        return True
    event = history.events[version]
    try:
        await crew.order(
            jobs.adopt, weight_folders(history.folder).locate(event.uri), event.checksum
        )
    except RollstreamError as error:
        cause = f"training again did not give version {version} bit for bit, and {error}"
        raise RunFailed(cause) from error
    return False


async def train_again(history: History, crew: Crew, event: Weights) -> None:
    samples = await history.log.fetch(Topic.SAMPLES, Sample, event.spans)
    await crew.order(jobs.step, samples, history.recipes[event.recipe_offset])


async def _rewrite_if_damaged(run_folder: Path, crew: Crew, event: Weights) -> bool:
    """Versions are not flushed to disk, because they can be made again."""
    folders = weight_folders(run_folder)
    try:
        await asyncio.to_thread(read_tensors, folders.locate(event.uri), event.checksum)
    except RollstreamError:
        draft, target = folders.new(event.version), folders.root / Path(event.uri).name
        await crew.order(jobs.publish, draft)
        shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)
        return True
    return False
