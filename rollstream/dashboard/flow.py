"""The stages of a run, each with its state, backlog and rate."""

import time
from typing import Any

from rollstream.log.topics import Topic
from rollstream.roles import ROLES
from rollstream.runs.attach import AttachedRun
from rollstream.runs.diagnosis import verdict_on
from rollstream.runs.status import health_of, summary

_WINDOW_SECONDS = 60


async def flow_of(run: AttachedRun) -> dict[str, Any]:
    """The rates of a run that is over are those of its last minute."""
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
    return status | {"slowest": verdict_on(health, run.recipe).role}
