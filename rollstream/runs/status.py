"""Where a run stands: its version, its metrics, each role's health, and the bottleneck."""

import asyncio
import os
from dataclasses import replace
from typing import Any

from rollstream.consumers.sinks.sink import Points
from rollstream.log.control import read_control
from rollstream.log.health import Health, Process, read_health, read_processes
from rollstream.log.retention import log_bytes
from rollstream.log.run_log import process_name
from rollstream.log.topics import Topic
from rollstream.roles import process_counts
from rollstream.runs.attach import AttachedRun
from rollstream.runs.diagnosis import diagnose, role_state
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder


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


async def read_metrics(run: AttachedRun) -> list[dict[str, float]]:
    """A row for each version: its step, the rollouts since the step before, and its evaluation."""
    points = Points(with_rewards=not run.recipe.offline)
    rows: dict[int, dict[str, float]] = {}
    async for entry in run.log.scan(Topic.METRICS):
        if point := points.add(entry):
            row = rows.setdefault(point.version, {"version": point.version})
            for section, values in point.sections.items():
                row |= {_column(section, name): value for name, value in values.items()}
    return [rows[version] for version in sorted(rows)]


def _column(section: str, name: str) -> str:
    is_plain = section == "train" or (section == "rollout" and name.startswith("reward"))
    return name if is_plain else f"{section}/{name}"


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
            "state": role_state(health, role),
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
