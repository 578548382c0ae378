"""One attempt at an issue: the agent works on a copy, and the tests run on another."""

import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp

from rollstream.data.issues import TEST_LISTS
from rollstream.log.embedded import free_ports
from rollstream.producers.agents.command import api_variables
from rollstream.producers.sandbox.sandbox import Ran, Sandbox
from rollstream.producers.swe.changes import carry_over
from rollstream.producers.swe.hatch import Hatch
from rollstream.producers.swe.repositories import apply_patch, check_out, find_repository
from rollstream.producers.swe.results import read_results
from rollstream.producers.user_code.loading import Outcome
from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Task
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.user_input import one_line

_RELAY = Path(__file__).with_name("relay.py")
_PORT = 8400
_AGENT_OUTPUT_BYTES = 64_000_000

Row = dict[str, Any]


class Workshop:
    def __init__(self, recipe: Recipe, http: aiohttp.ClientSession) -> None:
        assert recipe.swe and recipe.agent and recipe.agent.command
        self._settings, self._command, self._http = recipe.swe, recipe.agent.command, http
        limits = recipe.sandbox.model_copy(
            update={"max_output": max(recipe.sandbox.max_output, _AGENT_OUTPUT_BYTES)}
        )
        self._sandbox = Sandbox(limits)
        self._sandbox.require()

    async def play(self, task: Task, url: str, key: str) -> Outcome:
        scratch = tempfile.TemporaryDirectory(prefix="rollstream-", ignore_cleanup_errors=True)
        try:
            return await self._play(task.row, Path(scratch.name), Hatch(self._http, url, key))
        except InputError as error:
            return {"error": f"task {task.row['instance_id']!r}: {error}", "reason": "bad_task"}
        except OSError as error:
            return {"error": f"the task's files failed: {error}", "reason": "environment_error"}
        finally:
            await asyncio.to_thread(scratch.cleanup)

    async def _play(self, row: Row, scratch: Path, hatch: Hatch) -> Outcome:
        work, clean = scratch / "work", scratch / "clean"
        await self._check_out(row, work)
        tests = await self._check_out(row, clean, row.get("test_patch"))
        ran = await self._run_agent(row, work, scratch / "hatch", hatch)
        if hatch.gateway_failed or not hatch.used:
            cause = "lost the gateway" if hatch.used else "never called the model"
            error = f"the agent {cause}: {one_line(str(ran)[-300:])}"
            return {"error": error, "reason": "agent_error"}
        tests |= {name.partition("::")[0] for field in TEST_LISTS for name in row[field]}
        await asyncio.to_thread(carry_over, work, clean, tests, self._settings.protected)
        passed, tested = await self._run_tests(row, clean)
        if not tested:  # the agent broke everything, or the tests never run
            await self._check_out(
                row, fixed := scratch / "fixed", row.get("test_patch"), row.get("patch")
            )
            await self._require_working_tests(row, fixed)
        return {"value": float(passed), "counts": {"overflow": float(bool(ran.stopped))}}

    async def _check_out(self, row: Row, folder: Path, *patches: str | None) -> set[str]:
        def work() -> set[str]:
            check_out(
                find_repository(self._settings.repos, row["repo"]), row["base_commit"], folder
            )
            return set().union(*(apply_patch(folder, patch or "") for patch in patches))

        return await asyncio.to_thread(work)

    async def _run_agent(self, row: Row, work: Path, door: Path, hatch: Hatch) -> Ran:
        """It gets the issue's text alone: the row holds the tests, and often the fix."""
        door.mkdir()
        shutil.copy(_RELAY, door)
        inside = "/hatch" if self._sandbox.isolates else str(door)
        port = _PORT if self._sandbox.isolates else free_ports(1)[0]
        command = [sys.executable, "-I", f"{inside}/relay.py", f"{inside}/socket", str(port)]
        async with hatch.open(door / "socket"):
            return await self._run(
                row,
                [*command, self._command],
                work,
                self._settings.agent_timeout,
                stdin=row["problem_statement"],
                env=api_variables(f"http://127.0.0.1:{port}", "sandboxed"),
                mounts={inside: str(door)},
            )

    async def _run_tests(self, row: Row, folder: Path) -> tuple[bool, bool]:
        """Whether all passed, and whether any was seen to run."""
        ran = await self._test(row, folder)
        if not (wanted := [name for field in TEST_LISTS for name in row[field]]):
            return ran.ok, ran.ok
        results = read_results(ran.output)
        return all(map(results.get, wanted)), any(name in results for name in wanted)

    async def _require_working_tests(self, row: Row, fixed: Path) -> None:
        """Without the reference fix, all that can be asked is that the runner reports something."""
        ran = await self._test(row, fixed)
        results = read_results(ran.output)
        if not row.get("patch"):
            works = bool(results) if row["FAIL_TO_PASS"] else ran.code not in (126, 127)
        else:
            works = all(map(results.get, row["FAIL_TO_PASS"])) if row["FAIL_TO_PASS"] else ran.ok
        if not works:
            raise InputError(
                f"its tests do not work here, whatever the fix: {one_line(str(ran)[-300:])}"
            )

    async def _test(self, row: Row, folder: Path) -> Ran:
        timeout = self._settings.test_timeout
        if script := row.get("eval_script"):
            with tempfile.TemporaryDirectory(prefix="rollstream-") as holder:
                Path(holder, "eval.sh").write_text(script)
                inside = "/eval" if self._sandbox.isolates else holder
                command = ["bash", f"{inside}/eval.sh"]
                return await self._run(row, command, folder, timeout, mounts={inside: holder})
        names = (name for field in TEST_LISTS for name in row[field])
        files = dict.fromkeys(name.partition("::")[0] for name in names)
        command = ["/bin/sh", "-c", self._settings.test_command, "sh", *files]
        return await self._run(row, command, folder, timeout)

    async def _run(
        self, row: Row, command: list[str], folder: Path, timeout: float, **options: Any
    ) -> Ran:
        if own := self._environment_of(row):
            path = os.pathsep.join([os.path.join(own, "bin"), self._sandbox.path])
            options["env"] = options.get("env", {}) | {"PATH": path}
            options["mounts"] = options.get("mounts", {}) | {own: own}
        return await self._sandbox.run(command, folder=folder, timeout=timeout, **options)

    def _environment_of(self, row: Row) -> str | None:
        if (folder := self._settings.environments) is None:
            return None
        names = [row["instance_id"], row["repo"].replace("/", "__")]
        found = next((name for name in names if name in os.listdir(folder)), None)
        if found is None:
            raise InputError(f"swe.environments has neither {' nor '.join(names)}")
        return os.path.join(folder, found)
