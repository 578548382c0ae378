"""Training the logged steps again, and comparing checksums."""

from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from rollstream.events import Notify
from rollstream.log.history import History
from rollstream.producers import fingerprints
from rollstream.runs.attach import AttachedRun
from rollstream.runs.replay.local_workers import become_rank_zero, layout_of, local_workers
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.records import Checkpoint, Weights
from rollstream.text.model_files import fetch_model

if TYPE_CHECKING:
    from rollstream.trainer.worker_group import WorkerGroup


class StartingPoint(NamedTuple):
    history: History
    version: int
    """The version to begin after."""
    checkpoint: Checkpoint | None
    """From which that version is reached. None is the recipe's own model."""


async def starting_point(run: AttachedRun, wanted: int | None) -> StartingPoint:
    """Where a replay or a fork begins: at the version that is wanted, or the oldest that can be."""
    history = await History.for_command(run.log, run.recipe)
    if history.last is None:
        raise InputError(f"the run {history.log.name!r} has not trained a version yet")
    newest, points = history.last.version, await history.starting_points()
    if not points or min(points) == newest:
        raise InputError(
            f"no step of {history.log.name!r} can be trained again from what is kept: "
            "a rollback, forget, gateway.max_age and kafka.keep_gb each cut the history"
        )
    version = min(points) if wanted is None else wanted
    if not min(points) <= version < newest:
        raise InputError(
            f"--from takes a version from {min(points)} to {newest - 1}: "
            "those have logged steps after them"
        )
    model = fingerprints.of_model(fetch_model(run.recipe.model.path))
    await fingerprints.changes(run.log, model)  # refuses another model than the run's
    checkpoint = points[max(point for point in points if point <= version)]
    return StartingPoint(history, version, checkpoint)


async def compare(run: AttachedRun, start: StartingPoint, report: Notify) -> list[int]:
    """Trains the later steps again. Returns their versions, and raises if one comes out unlike."""
    history, version, checkpoint = start
    layout = history.recipes[history.events[version + 1].recipe_offset]
    steps = history.after(version)
    alike = list(
        takewhile(lambda e: layout_of(history.recipes[e.recipe_offset]) == layout_of(layout), steps)
    )
    # The log leaves out where the run's images are.
    place = layout.run.model_copy(update={"dir": run.recipe.run.folder})
    here = layout.model_copy(update={"run": place, "store": run.recipe.store})
    async with local_workers(here, become_rank_zero(here)) as workers:
        from rollstream.trainer.recovery import reach

        if inexact := await reach(history, workers, checkpoint, version):
            report(inexact)
        different = await _train_and_compare(history, workers, alike, report)
    if different:
        raise RollstreamError(
            f"version {different[0]} did not come out as it was published. A replay is exact only "
            "with the same ranks, threads, kind of CPU, libraries, base model and release of "
            "Rollstream"
        )
    same = [event.version for event in alike]
    if alike == steps:
        count = "the one version" if len(same) == 1 else f"all {len(same)} versions"
        report(f"{count} of {run.log.name} after version {version} came out bit for bit")
        return same
    other = steps[len(alike)].version
    later = [
        point for point in await history.starting_points() if other <= point < steps[-1].version
    ]
    report(f"versions {version + 1} to {other - 1} of {run.log.name} came out bit for bit")
    advice = f": replay --from {later[0]} for those after it" if later else ""
    report(f"from version {other} on it had another layout, so those were not compared{advice}")
    return same


async def _train_and_compare(
    history: History, workers: "WorkerGroup", steps: list[Weights], report: Notify
) -> list[int]:
    """Returns the versions that differ. After one, it goes on from the next kept checkpoint."""
    from rollstream.trainer.learner import Learner
    from rollstream.trainer.recovery import reach, train_again

    points = await history.starting_points()
    different, on_track = [], True
    for event in steps:
        if on_track:
            await train_again(history, workers, event)
            checksum = await workers.execute(Learner.checksum, event.checksum)
            if on_track := checksum == event.checksum:
                report(f"version {event.version}  same  {event.checksum}")
            else:
                different.append(event.version)
                report(f"version {event.version}  DIFFERENT  {checksum}, not {event.checksum}")
        if not on_track and event.version in points and event is not steps[-1]:
            report(f"going on from the checkpoint of version {event.version}")
            on_track = not await reach(history, workers, points[event.version], event.version)
    return different
