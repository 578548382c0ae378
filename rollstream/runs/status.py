"""Where a run stands: its version, its metrics, each role's health, and the bottleneck."""

import asyncio
import os
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from rollstream.algorithms.admission import cause_and_remedy
from rollstream.log.control import read_control
from rollstream.log.health import Health, Process, read_health, read_processes
from rollstream.log.retention import log_bytes
from rollstream.log.run_log import process_name
from rollstream.roles import process_counts
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder

# Below this share of its time spent waiting, the trainer sets the pace.
_BUSY_TRAINER_WAITS = 0.25
_NAMES = {"rollout": "rollout worker"}


class Diagnosis(NamedTuple):
    text: str
    role: str | None = None


async def newest_version(run: AttachedRun) -> int:
    return await run.log.newest_version()


async def wait_for_version(run: AttachedRun, version: int) -> int:
    """Returns the newest version once it is that one or later. Raises if none is coming."""
    await RunFolder(run.recipe.run.folder).live_bootstrap()  # until then, a stop may be an old one
    while True:
        # In this order, so that the last version of a run that is just ending is seen.
        obstacle, newest = await _why_not_training(run), await newest_version(run)
        if newest >= version:
            return newest
        if obstacle:
            raise RollstreamError(
                f"the run {run.log.name!r} is at version {newest}, not {version}, and {obstacle}"
            )
        await asyncio.sleep(0.2)


async def _why_not_training(run: AttachedRun) -> str | None:
    if stop := (await read_control(run.log))[1]:
        return f"is over ({stop.outcome}): {stop.message}"
    if run.is_up():
        return None
    processes = {} if run.is_over() else await read_processes(run.log)
    return None if any(each.alive for own in processes.values() for each in own) else "is not up"


async def read_status(run: AttachedRun) -> dict[str, Any]:
    return summary(await health_of(run), run.recipe) | {"log_bytes": await log_bytes(run.log)}


async def health_of(run: AttachedRun) -> Health:
    health = await read_health(run.log)
    if run.is_over() or health.stop:
        return replace(health, processes={})  # however fresh their last heartbeats are
    if run.is_up():
        alive = {role: list(filter(_exists, each)) for role, each in health.processes.items()}
        return replace(health, processes=alive, supervised=True)
    return health


def summary(health: Health, recipe: Recipe) -> dict[str, Any]:
    roles = {
        role: {
            "state": _role_state(health, role),
            "lag": None if health.stop else health.lag.get(role),
            "processes": [each.name for each in health.processes.get(role, []) if each.alive],
        }
        for role in process_counts(recipe)
    }
    return {
        "name": recipe.run.name,
        "version": health.steps[-1].version if health.steps else 0,
        "steps": _planned_steps(health, recipe),
        "roles": roles,
        "bottleneck": diagnose(health, recipe).text,
    }


def _planned_steps(health: Health, recipe: Recipe) -> int | None:
    """The run's length. That of `train.epochs` is on the log from the first step on."""
    if not recipe.train.epochs:
        return recipe.train.steps
    planned = health.steps[-1].metrics.get("planned_steps") if health.steps else None
    return int(planned) if planned else None


def _exists(process: Process) -> bool:
    """False for a process of this machine that is gone, however fresh its heartbeat."""
    pid = process.name.rpartition(":")[2]
    if pid.isdecimal() and len(pid) < 10 and process.name == process_name(int(pid)):
        try:
            os.getpgid(int(pid))
        except ProcessLookupError:
            return False
    return True


def _role_state(health: Health, role: str) -> str:
    alive = [each for each in health.processes.get(role, []) if each.alive]
    if health.stop is not None:
        return "stopped"
    if not alive:
        return "starting" if health.supervised else "down"
    return "up" if any(each.ready for each in alive) else "starting"


def diagnose(health: Health, recipe: Recipe) -> Diagnosis:
    """What holds the run back, in plain words."""
    if health.stop is not None:
        return Diagnosis(f"the run is over ({health.stop.outcome}): {health.stop.message}")
    states = {role: _role_state(health, role) for role in process_counts(recipe)}
    if set(states.values()) == {"down"}:
        return Diagnosis("no role is running: the same `rollstream up` command goes on from here")
    for state in ("down", "starting"):
        if roles := [role for role in states if states[role] == state]:
            verb = "are" if len(roles) > 1 else "is"
            names = [_NAMES.get(role, role) for role in roles]
            listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            return Diagnosis(f"the run waits for the {listed}, which {verb} {state}", roles[0])
    return _slowest_stage(health, recipe)


def _slowest_stage(health: Health, recipe: Recipe) -> Diagnosis:
    batch, lag = recipe.train.groups_per_step, health.lag
    seconds = sum(step.metrics.get("seconds", 0) for step in health.steps)
    waited = sum(step.metrics.get("waited_seconds", 0) for step in health.steps)
    waits = waited / seconds if seconds else 1.0
    if lag["trainer"] >= 2 * batch or (lag["trainer"] >= batch and waits < _BUSY_TRAINER_WAITS):
        return Diagnosis(
            f"the trainer is the bottleneck, with {lag['trainer']} groups waiting for it: "
            "give it more ranks or a faster device",
            "trainer",
        )
    if lag["masker"] >= batch and lag["masker"] >= lag["rollout"]:
        advice = ", or set masker.score=false" if recipe.masker_scores else ""
        return Diagnosis(
            f"the masker is the bottleneck, with {lag['masker']} groups waiting for it: "
            f"add one with `rollstream run masker RUN`{advice}",
            "masker",
        )
    if lag["grouper"] > 4 * batch * recipe.rollout.group_size:
        return Diagnosis(
            f"the grouper is the bottleneck, with {lag['grouper']} records waiting for it: "
            "add one with `rollstream run grouper RUN`",
            "grouper",
        )
    drops = health.drops - Counter(unrated=health.drops["unrated"] if recipe.online else 0)
    trained, dropped = sum(len(step.groups) for step in health.steps), drops.total()
    if dropped > max(trained, batch) or (dropped and not trained and recipe.agent):
        reason = drops.most_common(1)[0][0]
        latest = health.latest_drops.get(reason)
        return Diagnosis(
            f"drops are the bottleneck: {dropped} of the last {dropped + trained} groups, "
            f"mostly as {reason}" + (f": {cause_and_remedy(latest)}" if latest else "")
        )
    if recipe.online:
        return Diagnosis(
            f"the run waits for rated conversations: {lag['trainer']} of {batch} are there, "
            f"and fewer will do after {recipe.batch_wait:g} s"
        )
    if recipe.agent and recipe.agent.remote:
        return Diagnosis(
            "the run waits for remote agents to ask the gateway for tasks, and to finish them"
        )
    if not recipe.data.has_tasks:
        return Diagnosis(f"the run waits for outside producers on {recipe.run.name}.trajectories")
    share = f", and the trainer waits {waits:.0%} of its time" if seconds else ""
    advice = "add a worker with `rollstream run rollout RUN`"
    if recipe.rollout.engine == "sglang":
        advice = "add a server with `rollstream run sglang RUN`"
    if recipe.staleness.run_ahead == 0:
        advice = "with staleness.run_ahead at 0, sampling and training take turns"
    if recipe.agent and not trained:
        advice = "`rollstream try` shows whether the agent loops, or its replies are long"
    unfinished = f"{lag['rollout']} tickets unfinished{share}"
    return Diagnosis(f"rollouts are the bottleneck, with {unfinished}: {advice}", "rollout")
