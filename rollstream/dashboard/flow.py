"""The run's state and crashes, and each role's state, backlog and rate."""

import shlex
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from rollstream.dashboard.area import Area, json_response
from rollstream.log.topics import Topic
from rollstream.roles import ROLES
from rollstream.runs.attach import AttachedRun
from rollstream.runs.status import (
    diagnose,
    health_of,
    is_in_compose,
    recipe_in_force,
    summary,
    time_left,
)
from rollstream.schemas.errors import InputError
from rollstream.store.run_folder import RunFolder

_WINDOW_SECONDS = 60


class Flow(Area):
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/flow", self.flow)]

    async def flow(self, _: web.Request) -> web.Response:
        return json_response(await flow_of(self.run))


async def flow_of(run: AttachedRun) -> dict[str, Any]:
    """Each stage's state, backlog and rate. A run that is over shows its last minute's rates."""
    health = await health_of(run)
    recipe = recipe_in_force(run.recipe, health.start)
    status, steps = summary(health, recipe), health.steps
    is_over = health.stop or status["state"] == "stopped"
    until = steps[-1].time if is_over and steps else time.time()
    first = steps[0] if steps and steps[0].version == 1 else None
    age = until - first.time + first.metrics.get("seconds", 0) if first else _WINDOW_SECONDS
    window = min(max(age, 1), _WINDOW_SECONDS)
    for role, stage in status["roles"].items():
        stage["backlog_unit"] = ROLES[role].backlog
        if writes := ROLES[role].writes:
            topic, stage["rate_unit"] = Topic(writes[0]), writes[1]
            firsts = await run.log.offsets_at(topic, until - window)
            ends = await run.log.offsets_at(topic, until)
            stage["rate"] = sum(ends[p] - firsts[p] for p in ends) * 60 / window
        elif role == "trainer" and (seconds := sum(e.metrics.get("seconds", 0) for e in steps)):
            stage |= {"rate": 60 * len(steps) / seconds, "rate_unit": "steps"}
    words = {"eta": time_left(status), "command": _command_for(run)}
    return status | words | {"slowest": diagnose(health, recipe).role}


def _command_for(run: AttachedRun) -> str:
    """What serves this run's page again, from any folder."""
    if is_in_compose():
        return "docker compose up"
    folder, bootstrap = RunFolder(run.recipe.run.folder), run.recipe.kafka.bootstrap
    words = [run.log.name, "--bootstrap", run.log.cluster.bootstrap]
    with suppress(InputError, OSError):  # a run that was named with its broker may have no folder
        stored = folder.recipe()
        if (stored.run.name, stored.kafka.bootstrap) == (run.log.name, bootstrap):
            words = [str(folder.path.resolve())]
    return shlex.join(["rollstream", "dashboard", *words])
