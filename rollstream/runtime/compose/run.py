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
from rollstream.processes.exits import (
    FAILURE_FILE_VARIABLE,
    INTERRUPTED_LINE,
    last_traceback,
    own_error,
)
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.log_files import keep_warnings
from rollstream.roles import may_idle, outlasts_failure, process_counts
from rollstream.runtime.compose.current import current_folder, open_log, prepared_at
from rollstream.runtime.compose.servers import server_admin_key
from rollstream.runtime.role_process import JOIN_ONLY_VARIABLE
from rollstream.runtime.state_writer import crash_record
from rollstream.runtime.supervisor import crashes_in_a_row, giving_up
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Crash, Stop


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
    env |= {JOIN_ONLY_VARIABLE: "1", FAILURE_FILE_VARIABLE: os.fspath(_failure_file())}
    engine = recipe.servers.engine
    loads = role == engine or (role == "evaluator" and recipe.servers.eval_url)
    return env | (server_admin_key(engine) if loads and recipe.rollout.on_servers else {})


async def _reason_to_stay_down(role: str, recipe: Recipe) -> Stop | None:
    async with open_log(recipe) as log:
        stop = (await read_control(log))[1]
        if stop and not (stop.outcome == "failed" and outlasts_failure(role, recipe)):
            return stop
        progress = await log.newest_version() + culprit_count(recipe, role)
        crashes = _count_crashes(progress, may_idle(role, recipe))
        crash = _last_crash(role, recipe)
        if crashes:
            await log.write(Topic.CONTROL, crash)
        if crashes <= recipe.run.restarts:
            return None
        message = giving_up(role, crashes, crash.cause)
        await log.write(Topic.CONTROL, stop := Stop(outcome="failed", message=message))
        return stop


def _failure_file() -> Path:
    return Path(tempfile.gettempdir(), "rollstream-failure.txt")


def _last_crash(role: str, recipe: Recipe) -> Crash:
    """How this container's last process ended, from the file that it left. Deletes that file."""
    file, lines = _failure_file(), []
    with suppress(FileNotFoundError):
        lines = file.read_text(errors="replace").splitlines()
        file.unlink()
    where, trace = f"(see `docker compose logs {role}`)", last_traceback(lines)
    if not lines:
        cause = f"the {role} process was killed, perhaps for lack of memory {where}"
    elif lines == [INTERRUPTED_LINE]:
        cause = f"the {role} process was stopped by a signal"
    elif own := own_error(lines):
        cause = f"{role}: {own}"
    else:
        cause = f"the {role} process exited with 1: {lines[-1]} {where}"
    return crash_record(recipe, role, cause, trace)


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
