"""`rollstream status`: each role's health and lag, and the bottleneck."""

import json
import logging
from dataclasses import replace
from typing import Any

from rollstream.cli.attach import attach
from rollstream.cli.diagnosis import bottleneck, role_state
from rollstream.cli.interrupts import run_until_interrupted
from rollstream.cli.launch import process_counts
from rollstream.cli.terminal import say
from rollstream.log.health import read_health
from rollstream.log.retention import log_bytes

_UNITS = {"rollout": "tickets", "grouper": "records", "masker": "groups", "trainer": "groups"}


def command(run: str, bootstrap: str | None, as_json: bool) -> None:
    logging.disable()
    status = run_until_interrupted(_read(run, bootstrap))
    if as_json:
        print(json.dumps(status))
        return
    say(
        f"{status['name']}: version {status['version']} of {status['steps']}, "
        f"{status['log_bytes'] / 1e6:,.1f} MB of topics"
    )
    for role, each in status["roles"].items():
        lag = f"lag {each['lag']:,} {_UNITS[role]}" if role in _UNITS else ""
        say(f"  {role:<12}{each['state']:<10}{lag:<22}{' '.join(each['processes'])}".rstrip())
    say(status["bottleneck"])


async def _read(run: str, bootstrap: str | None) -> dict[str, Any]:
    async with attach(run, bootstrap) as attached:
        recipe, health = attached.recipe, await read_health(attached.log)
        size = await log_bytes(attached.log)
        if attached.is_over() or health.stop:
            health = replace(health, processes={})  # however fresh their last heartbeats are
    roles = {
        role: {
            "state": role_state(health, role),
            "lag": health.lag.get(role),
            "processes": [each.name for each in health.processes.get(role, []) if each.alive],
        }
        for role in process_counts(recipe)
    }
    return {
        "name": recipe.run.name,
        "version": health.steps[-1].version if health.steps else 0,
        "steps": recipe.train.steps,
        "log_bytes": size,
        "roles": roles,
        "bottleneck": bottleneck(health, recipe),
    }
