"""Each role's state, backlog and rate."""

import time
from typing import Any

from aiohttp import web

from rollstream.dashboard.area import Area, json_response
from rollstream.log.topics import Topic
from rollstream.roles import ROLES
from rollstream.runs.attach import AttachedRun
from rollstream.runs.status import diagnose, health_of, summary

_WINDOW_SECONDS = 60


class Flow(Area):
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/api/flow", self.flow)]

    async def flow(self, _: web.Request) -> web.Response:
        return json_response(await flow_of(self.run))


async def flow_of(run: AttachedRun) -> dict[str, Any]:
    """Each stage's state, backlog and rate. A run that is over shows its last minute's rates."""
    health = await health_of(run)
    status, steps = summary(health, run.recipe), health.steps
    is_over = health.stop or not any(health.processes.values())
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
    return status | {"slowest": diagnose(health, run.recipe).role}
