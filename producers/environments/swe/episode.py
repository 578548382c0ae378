"""One attempt at an issue: the agent works on a copy, and the tests run on another."""

import shutil
import signal
import sys
from pathlib import Path

import aiohttp

from rollstream.log.ports import free_ports
from rollstream.producers.agents.variables import for_rollout, write_settings
from rollstream.producers.environments.swe.gateway_proxy import GatewayProxy
from rollstream.producers.environments.swe.grading import Grader
from rollstream.producers.environments.swe.workplace import Row, Workplace
from rollstream.producers.sandbox.folders import scratch_folder
from rollstream.producers.sandbox.sandbox import Ran
from rollstream.producers.user_code.loading import Outcome
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.user_input import one_line

_RELAY = Path(__file__).with_name("relay.py")
_PORT = 8400
# Clients write beside their settings, and the folder that brings those in is read-only.
_WITH_SETTINGS = 'cp -R "$1" "$2" && shift 2 && exec "$@"'


class Workshop:
    def __init__(self, recipe: Recipe, http: aiohttp.ClientSession) -> None:
        assert recipe.swe and recipe.agent and recipe.agent.command
        self._command, self._http = recipe.agent.command, http
        self._place = Workplace(recipe.swe, recipe.sandbox)
        self._grader = Grader(self._place)

    async def play(self, task: Task, url: str, key: str) -> Outcome:
        try:
            async with scratch_folder() as scratch:
                return await self._play(task.row, scratch, GatewayProxy(self._http, url, key))
        except InputError as error:
            return {"error": f"task {task.row['instance_id']!r}: {error}", "reason": "bad_task"}
        except OSError as error:
            return {"error": f"the task's files failed: {error}", "reason": "environment_error"}

    async def _play(self, row: Row, scratch: Path, hatch: GatewayProxy) -> Outcome:
        await self._place.check_out(row, work := scratch / "work")
        try:
            ran = await self._run_agent(row, work, scratch / "door", hatch)
        except TimeoutError:
            ran = Ran("", -signal.SIGKILL, "it kept calling past agent.max_calls")
        if hatch.gateway_failed or not hatch.used:
            cause = "lost the gateway" if hatch.used else "never called the model"
            error = f"the agent {cause}: {one_line(str(ran)[-300:])}"
            return {"error": error, "reason": "agent_error"}
        passed = await self._grader.passes(row, work)
        return {"value": float(passed), "counts": {"overflow": float(bool(ran.stopped))}}

    async def _run_agent(self, row: Row, work: Path, door: Path, hatch: GatewayProxy) -> Ran:
        """It gets the issue's text alone: the row holds the tests, and often the fix."""
        place, inside = self._place, self._place.inside(door)
        door.mkdir()
        shutil.copy(_RELAY, door)
        port = _PORT if place.sandbox.isolates else free_ports(1)[0]
        relay = [sys.executable, "-I", f"{inside}/relay.py", f"{inside}/socket", str(port)]
        url = f"http://127.0.0.1:{port}"
        write_settings(door / "clients", url)
        own = Path("/tmp/clients") if place.sandbox.isolates else door.with_name("clients")
        copy = ["/bin/sh", "-c", _WITH_SETTINGS, "sh", f"{inside}/clients", str(own)]
        async with hatch.open(door / "socket"):
            return await place.run(
                row,
                [*copy, *relay, self._command],
                work,
                door,
                place.settings.agent_timeout,
                stdin=row["problem_statement"],
                env=for_rollout({}, url, "sandboxed", own),
            )
