"""`rollstream status`: each role's health and lag, and the bottleneck."""

import json
import logging
from typing import Any

from rollstream.log.retention import log_bytes
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.roles import ROLES
from rollstream.runs.attach import attach
from rollstream.runs.status import health_of, summary
from rollstream.terminal import say


def command(run: str, bootstrap: str | None, as_json: bool) -> None:
    logging.disable()
    status = run_until_interrupted(_read(run, bootstrap))
    if as_json:
        print(json.dumps(status))
        return
    say(
        f"{status['name']}: version {status['version']} of {status['steps'] or '?'}, "
        f"{status['log_bytes'] / 1e6:,.1f} MB of topics"
    )
    for role, each in status["roles"].items():
        lag = "" if each["lag"] is None else f"{ROLES[role].backlog} to do: {each['lag']:,}"
        say(f"  {role:<12}{each['state']:<10}{lag:<24}{' '.join(each['processes'])}".rstrip())
    say(status["bottleneck"])


async def _read(run: str, bootstrap: str | None) -> dict[str, Any]:
    async with attach(run, bootstrap) as attached:
        status = summary(await health_of(attached), attached.recipe)
        return status | {"log_bytes": await log_bytes(attached.log)}
