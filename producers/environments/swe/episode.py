"""One attempt at an issue: the agent works on a copy, and the tests run on another."""

import shutil
import signal
import sys
from pathlib import Path

import aiohttp

from rollstream.log.ports import free_ports
from rollstream.producers.environments.sandbox.folders import scratch_folder
from rollstream.producers.environments.sandbox.sandbox import Ran
from rollstream.producers.environments.swe.gateway_proxy import GatewayProxy
from rollstream.producers.environments.swe.grading import Grader
from rollstream.producers.environments.swe.workspace import Row, Workspace
from rollstream.producers.user_code.agent_variables import for_rollout, write_settings
from rollstream.producers.user_code.functions import Outcome
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.user_input import one_line

_RELAY = Path(__file__).with_name("relay.py")
_PORT = 8400
# Clients write beside their settings, and the folder that brings those in is read-only.
_WITH_SETTINGS = 'cp -R "$1" "$2" && shift 2 && exec "$@"'


class SweEnvironment:
    def __init__(self, recipe: Recipe, http: aiohttp.ClientSession) -> None:
        assert recipe.swe and recipe.agent and recipe.agent.command
        self._command, self._http = recipe.agent.command, http
        self._workspace = Workspace(recipe.swe, recipe.sandbox)
        self._grader = Grader(self._workspace)

    async def play(self, task: Task, url: str, key: str) -> Outcome:
        try:
            async with scratch_folder() as scratch:
                return await self._play(task.row, scratch, GatewayProxy(self._http, url, key))
        except InputError as error:
            return {"error": f"task {task.row['instance_id']!r}: {error}", "reason": "bad_task"}
        except OSError as error:
            return {"error": f"the task's files failed: {error}", "reason": "environment_error"}

    async def _play(self, row: Row, scratch: Path, proxy: GatewayProxy) -> Outcome:
        await self._workspace.check_out(row, work := scratch / "work")
        try:
            ran = await self._run_agent(row, work, scratch / "door", proxy)
        except TimeoutError:
            ran = Ran("", -signal.SIGKILL, "it kept calling past agent.max_calls")
        if proxy.gateway_failed or not proxy.used:
            cause = "lost the gateway" if proxy.used else "never called the model"
            error = f"the agent {cause}: {one_line(str(ran)[-300:])}"
            return {"error": error, "reason": "agent_error"}
        passed = await self._grader.passes(row, work)
        return {"value": float(passed), "counts": {"overflow": float(bool(ran.stopped))}}

    async def _run_agent(self, row: Row, work: Path, inputs: Path, proxy: GatewayProxy) -> Ran:
        """It gets the issue's text alone: the row holds the tests, and often the fix."""
        workspace, inside = self._workspace, self._workspace.inside(inputs)
        inputs.mkdir()
        shutil.copy(_RELAY, inputs)
        port = _PORT if workspace.sandbox.isolates else free_ports(1)[0]
        relay = [sys.executable, "-I", f"{inside}/relay.py", f"{inside}/socket", str(port)]
        url = f"http://127.0.0.1:{port}"
        write_settings(inputs / "clients", url)
        own = Path("/tmp/clients") if workspace.sandbox.isolates else inputs.with_name("clients")
        copy = ["/bin/sh", "-c", _WITH_SETTINGS, "sh", f"{inside}/clients", str(own)]
        async with proxy.open(inputs / "socket"):
            return await workspace.run(
                row,
                [*copy, *relay, self._command],
                work,
                inputs,
                workspace.settings.agent_timeout,
                stdin=row["problem_statement"],
                env=for_rollout({}, url, "sandboxed", own),
            )
