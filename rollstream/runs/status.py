"""Where a run stands: its version, its metrics, each role's health, and the bottleneck."""

import asyncio
import os
import time
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from rollstream.algorithms.admission import cause_and_remedy
from rollstream.log.control import logged_recipe, portable, read_control
from rollstream.log.health import (
    DOWN_PREFIX,
    SILENT_SECONDS,
    STOPPING,
    SUPERVISOR,
    Health,
    Process,
    read_health,
    read_processes,
)
from rollstream.log.retention import log_bytes
from rollstream.log.run_log import process_name
from rollstream.monitor.eta import eta_seconds, in_time_units
from rollstream.roles import outlasts_failure, process_counts
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.paths import moved_like
from rollstream.schemas.records import Start
from rollstream.store.run_folder import RunFolder

# Below this share of its time spent waiting, the trainer sets the pace.
_BUSY_TRAINER_WAITS = 0.25
_NAMES = {"rollout": "rollout worker"}
MAX_CRASHES = 20
CURRENT_RUN_VARIABLE = "ROLLSTREAM_CURRENT_RUN"
"""Set in Compose's containers."""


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
    health = await health_of(run)
    status = summary(health, recipe_in_force(run.recipe, health.start))
    return status | {"log_bytes": await log_bytes(run.log)}


def recipe_in_force(recipe: Recipe, start: Start | None) -> Recipe:
    """The newest recipe on the log, as this host reaches the run. A resume may have changed it."""
    if start is None or portable(recipe) == start.recipe:
        return recipe
    logged = moved_like(logged_recipe(start), recipe)
    if portable(logged) == portable(recipe):
        return recipe
    here = logged.run.model_copy(update={"dir": recipe.run.folder})
    return logged.model_copy(update={"run": here, "kafka": recipe.kafka})


async def health_of(run: AttachedRun) -> Health:
    health = await read_health(run.log)
    if run.is_over():  # however fresh the last heartbeats are
        return replace(health, processes={}, supervised=False)
    if run.is_up():
        found = {role: list(filter(_exists, each)) for role, each in health.processes.items()}
        # It holds the folder for a moment after its roles have gone.
        is_leaving = any(each.exited for each in found.get(SUPERVISOR, []))
        return replace(health, processes=found, supervised=not is_leaving)
    return health


def summary(health: Health, recipe: Recipe) -> dict[str, Any]:
    states = _role_states(health, recipe)
    roles = {
        role: {
            "state": state,
            "lag": None if health.stop else health.lag.get(role),
            "processes": [] if state == "stopped" else [p.name for p in _alive(health, role)],
        }
        for role, state in states.items()
    }
    state, steps = _run_state(health, states), _planned_steps(health, recipe)
    version = health.steps[-1].version if health.steps else 0
    steps_left = steps - version if steps and state == "running" and not recipe.online else 0
    shown = {"time", "role", "cause", "trace"}
    return {
        "name": recipe.run.name,
        "state": state,
        "cause": health.stop.message if health.stop else None,
        "version": version,
        "steps": steps,
        "eta_seconds": eta_seconds(health.step_seconds, steps_left),
        "roles": roles,
        "bottleneck": diagnose(health, recipe).text,
        "crash_count": len(health.crashes),
        "crashes": [each.model_dump(include=shown) for each in health.crashes[-MAX_CRASHES:]],
    }


def headline(status: dict[str, Any]) -> str:
    """Such as `running, version 7 of 60, about 12 min left`."""
    version = f"version {status['version']} of {status['steps'] or '?'}"
    return ", ".join(filter(None, [status["state"], version, time_left(status)]))


def time_left(status: dict[str, Any]) -> str | None:
    seconds = status["eta_seconds"]
    return None if seconds is None else f"about {in_time_units(seconds)} left"


def crash_lines(status: dict[str, Any]) -> list[str]:
    """Each crash for the terminal. A traceback that repeats is shown once."""
    count, crashes = status["crash_count"], status["crashes"]
    left_out = f", of which the last {len(crashes)}" if count > len(crashes) else ""
    lines = [f"{count:,} {'crash' if count == 1 else 'crashes'}{left_out}:"] if count else []
    for number, crash in enumerate(crashes):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(crash["time"]))
        first, *rest = crash["cause"].splitlines() or [""]
        repeats = any(crash["trace"] == later["trace"] for later in crashes[number + 1 :])
        rest += [] if repeats else crash["trace"].splitlines()
        lines += [f"  {when}  {first}", *(f"      {line}" for line in rest)]
    return lines


def is_in_compose() -> bool:
    return CURRENT_RUN_VARIABLE in os.environ


def resume_hint() -> str:
    command = "`docker compose up`" if is_in_compose() else "the same `rollstream up` command"
    return f"{command} goes on from here"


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


def _alive(health: Health, role: str) -> list[Process]:
    return [each for each in health.processes.get(role, []) if each.alive]


def _role_states(health: Health, recipe: Recipe) -> dict[str, str]:
    return {role: _role_state(health, recipe, role) for role in process_counts(recipe)}


def _role_state(health: Health, recipe: Recipe, role: str) -> str:
    alive, stop = _alive(health, role), health.stop
    if stop and not (stop.outcome == "failed" and outlasts_failure(role, recipe) and alive):
        return "down" if role == _given_up_on(health) else "stopped"
    if not stop and health.supervisor_says(STOPPING):
        return "up" if role == "trainer" and alive else "stopped"
    if not stop and health.supervisor_says(DOWN_PREFIX + role):
        return "down"
    if alive:
        return "up" if any(each.ready for each in alive) else "starting"
    return "down" if not health.supervised or _has_fallen_silent(health, role) else "starting"


def _has_fallen_silent(health: Health, role: str) -> bool:
    """Whether it has only just done so, so that `up` may not have said it yet."""
    silences = (each.silent_seconds for each in health.processes.get(role, []) if _was_up(each))
    return any(seconds < 2 * SILENT_SECONDS for seconds in silences)


def _was_up(process: Process) -> bool:
    return process.ready and not process.exited


def _given_up_on(health: Health) -> str | None:
    """The role whose crash has failed the run."""
    message = health.stop.message if health.stop and health.stop.outcome == "failed" else ""
    return next((each.role for each in reversed(health.crashes) if each.cause in message), None)


def _run_state(health: Health, states: dict[str, str]) -> str:
    if health.stop:
        return health.stop.outcome
    if health.supervisor_says(STOPPING):
        return "stopping"
    if set(states.values()) == {"down"} and not health.supervised:
        return "stopped"
    if "down" in states.values():
        return "waiting"
    return "starting" if "starting" in states.values() else "running"


def diagnose(health: Health, recipe: Recipe) -> Diagnosis:
    """What holds the run back, in plain words."""
    if health.stop is not None:
        return Diagnosis(f"the run is over ({health.stop.outcome}): {health.stop.message}")
    states = _role_states(health, recipe)
    if (run_state := _run_state(health, states)) == "stopping":
        return Diagnosis("the run is stopping, and the trainer saves a checkpoint")
    if run_state == "stopped":
        return Diagnosis(f"no role is running: {resume_hint()}")
    for state in ("down", "starting"):
        if roles := [role for role in states if states[role] == state]:
            verb = "are" if len(roles) > 1 else "is"
            names = [_NAMES.get(role, role) for role in roles]
            listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            why = _why_down(health, recipe, roles[0]) if state == "down" else ""
            return Diagnosis(f"the run waits for the {listed}, which {verb} {state}{why}", roles[0])
    return _slowest_stage(health, recipe)


def _why_down(health: Health, recipe: Recipe, role: str) -> str:
    if not health.supervised:
        return f": `docker compose logs {role}` may say why" if is_in_compose() else ""
    own = health.processes.get(role, [])
    if any(each.exited for each in own) and not any(map(_was_up, own)):
        return ": it has crashed, and `up` is about to restart it"
    limit = f"{recipe.run.hang_timeout:g} s (run.hang_timeout)"
    return f": it gives no heartbeat, and `up` restarts it after {limit}"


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
    if recipe.rollout.on_servers:
        advice = f"add a server with `rollstream run {recipe.rollout.engine} RUN`"
    if recipe.staleness.run_ahead == 0:
        advice = "with staleness.run_ahead at 0, sampling and training take turns"
    if recipe.agent and not trained:
        advice = "`rollstream try` shows whether the agent loops, or its replies are long"
    unfinished = f"{lag['rollout']} tickets unfinished{share}"
    return Diagnosis(f"rollouts are the bottleneck, with {unfinished}: {advice}", "rollout")
