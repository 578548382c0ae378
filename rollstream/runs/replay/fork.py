"""A fork: a new run that trains on another's logged rollouts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from rollstream import __version__
from rollstream.config.loading import flatten, override_recipe
from rollstream.events import Listener
from rollstream.images.store import ImageStore
from rollstream.log.broker import writable_log
from rollstream.log.commits import fence
from rollstream.log.control import logged_inputs, other_weights, portable, read_control
from rollstream.log.history import History, run_files, version_of
from rollstream.log.retention import Retention
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers import fingerprints
from rollstream.runs.attach import AttachedRun
from rollstream.runs.progress import LogFeed, Reporter
from rollstream.runs.replay.compare import StartingPoint
from rollstream.runs.replay.lineage import link_fork
from rollstream.runs.replay.local_workers import become_rank_zero, layout_of, local_workers
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.training import NO_STEP_LIMIT
from rollstream.schemas.records import (
    Inputs,
    Origin,
    Progress,
    RetentionState,
    Start,
    Stop,
    TrainerState,
)
from rollstream.store.client import require_usable
from rollstream.store.run_folder import RunFolder

# The logged rollouts were made with these.
_SETTLED = (
    "model.path",
    "model.image",
    "run.seed",
    "data.",
    "rollout.",
    "staleness.",
    "masker.",
    "agent",
)


async def fork(
    parent: AttachedRun, origin: StartingPoint, name: str, overrides: list[str], listener: Listener
) -> Path:
    """Makes the run `name` and trains it to its end. Returns its folder."""
    history, version, checkpoint = origin
    recipe = _forked_recipe(parent, name, overrides)
    inherited, reward = await logged_inputs(parent.log), fingerprints.of_rewards(recipe)
    rescore = _needs_scoring(recipe, parent.recipe, not reward.items() <= inherited.items())
    # A fork trains on all that there is, unless it is told how far to go.
    limited = any(each.partition("=")[0].strip() == "train.steps" for each in overrides)
    limited |= recipe.train.steps != parent.recipe.train.steps
    last_version = recipe.train.steps if limited else NO_STEP_LIMIT
    if last_version <= version:
        raise InputError(f"train.steps must be above {version}, where the fork starts")
    _require_reachable(origin, recipe)
    folder = RunFolder(recipe.run.folder)
    if folder.exists:
        raise InputError(f"{folder.path} holds a run already: give the fork another name")
    require_usable(recipe)
    other_ranks = become_rank_zero(recipe)

    from rollstream.runs.replay.regroup import Regrouper
    from rollstream.trainer.publisher import Publisher
    from rollstream.trainer.recovery import reach
    from rollstream.trainer.step import run_step

    reporter = Reporter(recipe, listener)
    async with AsyncExitStack() as stack:
        # All that can be refused comes before the new run is created.
        regrouper = await stack.enter_async_context(Regrouper.open(history, recipe, rescore))
        if recipe.model.images:
            await asyncio.to_thread(ImageStore(parent.recipe).copy_to, ImageStore(recipe))
        workers = await stack.enter_async_context(local_workers(recipe, other_ranks))
        if inexact := await reach(history, workers, checkpoint, version):
            reporter.notice(inexact)
        log = await stack.enter_async_context(_new_run(recipe, folder, reporter))

        link_fork(RunFolder(parent.recipe.run.folder), folder)
        source = Origin(run=parent.log.name, version=version)
        start = Start(recipe=portable(recipe), rollstream=__version__, origin=source)
        recipe_offset = (await log.write(Topic.CONTROL, start)).first
        await log.write(Topic.CONTROL, Inputs(fingerprints=inherited | reward))
        scored = "scored again" if rescore else "with their logged rewards"
        reporter.notice(f"forking {source.run} at version {version}: its rollouts, {scored}")

        commit = await stack.enter_async_context(fence(log))
        retention = Retention(log, recipe.kafka.keep_gb * 1e9, RetentionState())
        files = await run_files(log, recipe)
        publisher = Publisher(recipe, recipe_offset, log, files, workers, commit, retention, None)
        await stack.enter_async_context(publisher.running())
        if version:
            publisher.baseline = history.events[version].baseline
            await publisher.publish_starting_point(version, await _state(log))
        feed = await stack.enter_async_context(LogFeed.open(log))
        feed.report_to(reporter)
        # The schedule goes with the data, so that it fits any batch size.
        schedule = {} if limited else _schedule_of(history, version)
        position = next(iter(schedule.values()), None)
        async for batch in regrouper.batches(log, version, parent.recipe):
            known = (schedule.get(queued.sample.group) for queued in batch)
            position = next(filter(None, known), position)
            handed = await workers.hand_out(recipe, batch)
            await run_step(recipe, workers, publisher, handed, await _state(log), position)
            await feed.drain()
            if publisher.version >= last_version:
                break
        await publisher.settle()
        await feed.drain()

        stop = Stop(outcome="done", message=f"trained to version {publisher.version}")
        if publisher.version == version:
            stop = Stop(outcome="failed", message=regrouper.why_nothing())
        await log.write(Topic.CONTROL, stop)
    if stop.outcome == "failed":
        raise RollstreamError(stop.message)
    reporter.notice(stop.message)
    return folder.path


def _needs_scoring(recipe: Recipe, parent: Recipe, has_new_code: bool) -> bool:
    """Whether the fork's rewards differ from the logged ones. Raises if it cannot make them."""
    scoring = {"function", "model", "model_weight"}
    now, was = (each.reward.model_dump(include=scoring) for each in (recipe, parent))
    rescore = has_new_code or now != was
    if rescore and parent.agent:
        raise InputError("an agent's rollouts keep their logged rewards: a fork cannot score them")
    reviewing = [(each.judge, each.reward.group) for each in (recipe, parent)]
    if reviewing[0] != reviewing[1] or (rescore and recipe.reviews):
        raise InputError("rewards from a judge or a group stay as logged: a fork cannot score anew")
    return rescore


def _forked_recipe(parent: AttachedRun, name: str, overrides: list[str]) -> Recipe:
    named = override_recipe(parent.recipe, [f"run.name={name}"])
    beside = parent.recipe.run.folder.with_name(named.run.name)
    run = named.run.model_copy(update={"dir": beside})
    recipe = override_recipe(named.model_copy(update={"run": run}), overrides)
    was = flatten(parent.recipe)
    for key, value in flatten(recipe).items():
        if key.startswith(_SETTLED) and value != was.get(key):
            raise InputError(f"a fork makes no new rollouts, so it cannot change {key}")
    if change := other_weights(parent.recipe, recipe):
        raise InputError(f"a fork goes on from the run's weights: they fit no other {change}")
    return recipe


def _schedule_of(history: History, version: int) -> dict[str, Progress]:
    """Where in its schedule the parent was when it trained each later group."""
    schedule: dict[str, Progress] = {}
    for event in history.after(version):
        steps = history.recipes[event.recipe_offset].train.steps
        by_steps = Progress(done=event.version - 1, total=steps)
        schedule |= dict.fromkeys(event.groups, event.course or by_steps)
    return schedule


def _require_reachable(origin: StartingPoint, recipe: Recipe) -> None:
    history, version, checkpoint = origin
    steps = [history.events[each] for each in range(version_of(checkpoint) + 1, version + 1)]
    layouts = {layout_of(history.recipes[each.recipe_offset]) for each in steps}
    others = layouts - {layout_of(recipe)}
    if others and not history.has_files(steps[-1]):
        raise InputError(
            f"version {version} is no longer kept, and only {others.pop()} can make it again: "
            f"with another layout, fork --from {version_of(checkpoint)} or a version that is kept"
        )


@asynccontextmanager
async def _new_run(recipe: Recipe, folder: RunFolder, reporter: Reporter) -> AsyncIterator[RunLog]:
    with folder.hold():
        async with writable_log(recipe, folder.kafka, reporter.notice) as (log, _):
            bootstrap = log.cluster.bootstrap
            if (await read_control(log))[0] is not None:
                raise InputError(f"{bootstrap} has a run {log.name!r}: give the fork another name")
            folder.claim(recipe)
            folder.publish(log.name, bootstrap, {})
            yield log


async def _state(log: RunLog) -> TrainerState:
    """The trainer's place on the log: its end, as a batch is written just before its step."""
    ends = [end for _, end in sorted((await log.ends(Topic.SAMPLES)).items())]
    return TrainerState(offsets=ends, read_to=ends, floor=0, trained=[])
