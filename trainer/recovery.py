"""Bringing a new trainer to the last committed version. It commits nothing."""

import asyncio
import shutil
from pathlib import Path

from rollstream.log.history import History, version_of
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RecordsGone, RunFailed, WeightsUnreadable
from rollstream.schemas.events import Checkpoint, StoredVersion, Weights
from rollstream.schemas.rollouts import Sample
from rollstream.store.folders import checkpoint_folders, weight_folders
from rollstream.store.tensors import read_tensors
from rollstream.trainer import crew as jobs
from rollstream.trainer.crew import Crew


def stored_folders(run_folder: Path) -> dict[Path, int]:
    return weight_folders(run_folder).versions() | checkpoint_folders(run_folder).versions()


async def recover(history: History, crew: Crew, stored_before_fence: dict[Path, int]) -> bool:
    """Trains the steps since the last checkpoint again. False if that was not exact."""
    uncommitted = _uncommitted(stored_before_fence, history)
    exact = history.last is None or await _resume(history, crew, history.last)
    # Only now: if the log has lost its tail, these may be the only weights that are left.
    for folder in uncommitted:
        shutil.rmtree(folder, ignore_errors=True)
    return exact


async def reach(
    history: History, crew: Crew, checkpoint: Checkpoint | None, version: int
) -> str | None:
    """Says why, if it had to take the published weights. No checkpoint needs a new crew."""
    if (obstacle := await _train_up_to(history, crew, checkpoint, version)) is None:
        return None
    if (event := history.events.get(version)) is None:
        raise RunFailed(obstacle)
    files = weight_folders(history.folder).locate(event.uri)
    if unreadable := await fault_in(files, event):
        raise RunFailed(f"{obstacle}, and {unreadable}")
    await crew.order(jobs.adopt, files, event.checksum)
    return f"{obstacle}: going on from the published weights of version {version}"


async def train_again(history: History, crew: Crew, event: Weights) -> None:
    samples = await history.log.fetch(Topic.SAMPLES, Sample, event.spans)
    await crew.order(jobs.step, samples, history.recipes[event.recipe_offset], event.baseline)


def _uncommitted(stored_before_fence: dict[Path, int], history: History) -> list[Path]:
    """What lay there before the fence and is not committed now never will be."""
    uris = [event.uri for event in history.events.values()]
    uris += [event.checkpoint.uri for event in history.events.values() if event.checkpoint]
    committed = {Path(uri).name for uri in uris}
    logged, stored = max(history.events, default=0), max(stored_before_fence.values(), default=0)
    if stored > logged + 1 and committed.isdisjoint(each.name for each in stored_before_fence):
        raise RunFailed(
            f"{history.folder} holds version {stored}, but the log of {history.log.name!r} ends at "
            f"{logged}: the folder is another run's, or a power loss has cut the log short"
        )
    return [
        folder
        for folder, version in stored_before_fence.items()
        if version >= min(history.events, default=0) and folder.name not in committed
    ]


async def _resume(history: History, crew: Crew, last: Weights) -> bool:
    async def notice(message: str) -> None:
        await history.log.report("trainer", "notice", message)

    steps = last.version - version_of(last.checkpoint)
    await notice(f"resuming at version {last.version}; logged steps to train again: {steps}")
    if inexact := await reach(history, crew, last.checkpoint, last.version):
        await notice(inexact)
    elif await _rewrite_if_damaged(history.folder, crew, last):
        await notice(f"the files of version {last.version} were lost or damaged: wrote them again")
    return not inexact


async def _train_up_to(
    history: History, crew: Crew, checkpoint: Checkpoint | None, version: int
) -> str | None:
    """Returns what kept it from that version's exact state."""
    if checkpoint and (
        fault := await crew.order(jobs.load_checkpoint, history.path_of(checkpoint))
    ):
        return f"the optimizer's state is lost ({fault})"
    try:
        for each in range(version_of(checkpoint) + 1, version + 1):
            await train_again(history, crew, history.events[each])
    except RecordsGone as error:
        return f"the steps since the checkpoint cannot be trained again ({error}, as after forget)"
    if version == 0 or await crew.order(jobs.weights_checksum) == history.events[version].checksum:
        return None
    return (
        f"training again did not give version {version} bit for bit, as happens on another layout "
        "or other hardware"
    )


async def fault_in(files: str, event: StoredVersion) -> WeightsUnreadable | None:
    try:
        await asyncio.to_thread(read_tensors, files, event.checksum)
    except WeightsUnreadable as error:
        return error
    return None


async def _rewrite_if_damaged(run_folder: Path, crew: Crew, event: Weights) -> bool:
    """Versions are not flushed to disk, because they can be made again."""
    folders = weight_folders(run_folder)
    if await fault_in(folders.locate(event.uri), event) is None:
        return False
    draft, target = folders.new(event.version), folders.root / Path(event.uri).name
    await crew.order(jobs.publish, draft)
    shutil.rmtree(target, ignore_errors=True)
    draft.rename(target)
    return True
