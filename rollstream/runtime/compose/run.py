"""Becomes `rollstream run ROLE`. Docker restarts what fails, so with no work this exits with 0."""

import json
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from rollstream.events import Notify
from rollstream.log.attempts import culprit_count
from rollstream.log.control import read_control
from rollstream.log.health_file import last_sign_of_health
from rollstream.log.topics import Topic
from rollstream.planning.placement import place, role_command
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.log_files import keep_warnings
from rollstream.roles import may_idle, outlasts_failure, process_counts
from rollstream.runtime.compose.current import current_folder, open_log, prepared_at
from rollstream.runtime.compose.gpus import server_admin_key
from rollstream.runtime.role_process import JOIN_ONLY_VARIABLE
from rollstream.runtime.supervisor import crashes_in_a_row, giving_up
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Stop


def become_role(role: str, overrides: list[str], notify: Notify) -> None:
    folder = current_folder()
    recipe = folder.recipe()
    if role not in process_counts(recipe):
        notify(f"this recipe needs no {role}")
        return
    keep_warnings()
    if stop := run_until_interrupted(_reason_to_stay_down(role, recipe)):
        notify(f"the run is over ({stop.outcome}): {stop.message}")
        return
    # The folder and not the file, which may have been edited since the other roles read it.
    words = role_command(role, str(folder.path), *overrides)
    os.execve(words[0], words, _environment(role, recipe))


def _environment(role: str, recipe: Recipe) -> dict[str, str]:
    starts_ranks = role == "trainer" and recipe.train.ranks > 1  # and gives each its environment
    env = dict(os.environ) if starts_ranks else place(role, recipe)[0].env
    return env | {JOIN_ONLY_VARIABLE: "1"} | (server_admin_key() if role == "sglang" else {})


async def _reason_to_stay_down(role: str, recipe: Recipe) -> Stop | None:
    async with open_log(recipe) as log:
        stop = (await read_control(log))[1]
        if stop and not (stop.outcome == "failed" and outlasts_failure(role, recipe)):
            return stop
        progress = await log.newest_version() + culprit_count(recipe, role)
        crashes = _count_crashes(progress, may_idle(role, recipe))
        if crashes <= recipe.run.restarts:
            return None
        message = giving_up(role, crashes, "see its logs")
        await log.write(Topic.CONTROL, stop := Stop(outcome="failed", message=message))
        return stop


def _count_crashes(progress: int, may_idle: bool) -> int:
    """This container's crashes in a row since the last `up`. Docker's own count never falls."""
    file = Path(tempfile.gettempdir(), "rollstream-start.json")
    start = {"prepared": prepared_at(), "progress": progress, "time": time.time(), "crashes": 0}
    with suppress(FileNotFoundError, ValueError):
        last = json.loads(file.read_text())
        if last["prepared"] == start["prepared"]:
            start["crashes"] = crashes_in_a_row(
                last["crashes"],
                progressed=last["progress"] != progress,
                uptime=last_sign_of_health() - last["time"],
                may_idle=may_idle,
            )
    file.write_text(json.dumps(start))
    return int(start["crashes"])
