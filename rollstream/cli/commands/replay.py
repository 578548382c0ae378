"""`rollstream replay`: trains again from the log and compares checksums."""

import logging
from itertools import takewhile
from typing import TYPE_CHECKING

from rollstream.log.history import History
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs import fingerprints
from rollstream.runs.attach import AttachedRun, attach
from rollstream.runs.replay.local_workers import become_rank_zero, layout_of, local_crew
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.records import Checkpoint, Weights
from rollstream.terminal import say
from rollstream.text.model_files import fetch_model

if TYPE_CHECKING:
    from rollstream.trainer.worker_group import WorkerGroup


def command(
    run: str, bootstrap: str | None, overrides: list[str], into: str | None, start: int | None
) -> None:
    if overrides and into is None:
        raise InputError("a replay follows the logged settings: add --into NAME to fork")

    async def replay() -> None:
        async with attach(run, bootstrap) as attached:
            history = await History.for_command(attached.log, attached.recipe)
            version, checkpoint = await _starting_point(history, start)
            model = fetch_model(attached.recipe.model.path)
            await fingerprints.changes(attached.log, fingerprints.of_model(model))
            if into is None:
                await _compare(attached, history, checkpoint, version)
            else:
                from rollstream.runs.replay.fork import fork

                await fork(attached, history, checkpoint, version, into, overrides)

    logging.disable()
    run_until_interrupted(replay())


async def _starting_point(history: History, wanted: int | None) -> tuple[int, Checkpoint | None]:
    """The version to begin after, and the checkpoint from which to reach it."""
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
    return version, points[max(point for point in points if point <= version)]


async def _compare(
    run: AttachedRun, history: History, checkpoint: Checkpoint | None, version: int
) -> None:
    layout = history.recipes[history.events[version + 1].recipe_offset]
    steps = history.after(version)
    alike = list(
        takewhile(lambda e: layout_of(history.recipes[e.recipe_offset]) == layout_of(layout), steps)
    )
    # The log leaves out where the run's images are.
    place = layout.run.model_copy(update={"dir": run.recipe.run.folder})
    here = layout.model_copy(update={"run": place, "store": run.recipe.store})
    async with local_crew(here, become_rank_zero(here)) as crew:
        from rollstream.trainer.recovery import reach

        if inexact := await reach(history, crew, checkpoint, version):
            say(inexact)
        same, different = await _train_and_compare(history, crew, alike)
    if different:
        raise RollstreamError(
            f"version {different[0]} did not come out as it was published. A replay is exact only "
            "with the same ranks, threads, kind of CPU, libraries, base model and release of "
            "Rollstream"
        )
    if alike == steps:
        count = "the one version" if same == 1 else f"all {same} versions"
        say(f"{count} of {run.log.name} after version {version} came out bit for bit")
        return
    other = steps[len(alike)].version
    later = [
        point for point in await history.starting_points() if other <= point < steps[-1].version
    ]
    say(f"versions {version + 1} to {other - 1} of {run.log.name} came out bit for bit")
    advice = f": replay --from {later[0]} for those after it" if later else ""
    say(f"from version {other} on it had another layout, so those were not compared{advice}")


async def _train_and_compare(
    history: History, crew: "WorkerGroup", steps: list[Weights]
) -> tuple[int, list[int]]:
    """After a difference nothing can match, until a kept checkpoint puts the state right."""
    from rollstream.trainer.learner import Learner
    from rollstream.trainer.recovery import reach, train_again

    points = await history.starting_points()
    same, different, on_track = 0, [], True
    for event in steps:
        if on_track:
            await train_again(history, crew, event)
            checksum = await crew.execute(Learner.checksum)
            if on_track := checksum == event.checksum:
                same += 1
                say(f"version {event.version}  same  {event.checksum}")
            else:
                different.append(event.version)
                say(f"version {event.version}  DIFFERENT  {checksum}, not {event.checksum}")
        if not on_track and event.version in points and event is not steps[-1]:
            say(f"going on from the checkpoint of version {event.version}")
            on_track = not await reach(history, crew, points[event.version], event.version)
    return same, different
