"""A run's state at this moment: each role's health and backlog, and the bottleneck."""

import os
from dataclasses import replace
from typing import Any

from rollstream.log.health import Health, Process, read_health
from rollstream.log.run_log import process_name
from rollstream.roles import process_counts
from rollstream.runs.attach import AttachedRun
from rollstream.runs.diagnosis import bottleneck, role_state
from rollstream.schemas.recipe import Recipe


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
        "bottleneck": bottleneck(health, recipe),
    }


def _planned_steps(health: Health, recipe: Recipe) -> int | None:
    """How many steps the epochs make is on the log from the first one on."""
    if not recipe.train.epochs:
        return recipe.train.steps
    planned = health.steps[-1].metrics.get("planned_steps") if health.steps else None
    return int(planned) if planned else None


def _exists(process: Process) -> bool:
    """On this machine there is no need to wait for its heartbeats to grow old."""
    pid = process.name.rpartition(":")[2]
    if pid.isdecimal() and len(pid) < 10 and process.name == process_name(int(pid)):
        try:
            os.getpgid(int(pid))
        except ProcessLookupError:
            return False
    return True
