"""Runs a task's tests, and tells a solution that fails from a task that no solution could pass."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from rollstream.data.issues import TEST_LISTS
from rollstream.producers.environments.swe.changes import carry_over, paths_of
from rollstream.producers.environments.swe.results import read_results
from rollstream.producers.environments.swe.workplace import Row, Workplace
from rollstream.producers.sandbox.folders import scratch_folder
from rollstream.producers.sandbox.sandbox import Ran
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line


class Grader:
    def __init__(self, place: Workplace) -> None:
        self._place = place
        self._sound: set[str] = set()
        self._looking: dict[str, asyncio.Task[None]] = {}

    async def passes(self, row: Row, work: Path) -> bool:
        """Raises InputError if the fault is the task's."""
        if passed := _passed(row, await self._test(row, work)):
            self._sound.add(row["instance_id"])
        else:
            await self._once(row["instance_id"], lambda: self._require_sound(row))
        return passed

    async def _once(self, name: str, look: Callable[[], Awaitable[None]]) -> None:
        """A group's rollouts share one look. Only a good verdict is kept, since tests may flake."""

        async def remember() -> None:
            try:
                await look()
                self._sound.add(name)
            finally:
                del self._looking[name]

        if name not in self._sound:
            if name not in self._looking:
                self._looking[name] = asyncio.create_task(remember())
            await asyncio.shield(self._looking[name])

    async def _require_sound(self, row: Row) -> None:
        async with scratch_folder() as scratch:
            await self._place.check_out(row, scratch / "fixed", row.get("patch"))
            ran = await self._test(row, scratch / "fixed")
        if not (_passed(row, ran) if row.get("patch") else _could_pass(row, ran)):
            results = read_results(ran.output)
            failing = [name for name in _listed(row) if not results.get(name)]
            raise InputError(
                f"its tests do not work here, whatever the fix: {one_line(', '.join(failing), 200)}"
                f" ({one_line(str(ran)[-300:])})"
            )

    async def _test(self, row: Row, work: Path) -> Ran:
        place, settings = self._place, self._place.settings
        files = list(dict.fromkeys(name.partition("::")[0] for name in _listed(row)))
        async with scratch_folder() as scratch:
            clean, door = scratch / "clean", scratch / "door"
            tests = await place.check_out(row, clean, row.get("test_patch")) | set(files)
            sources = paths_of(row.get("patch") or "")
            await asyncio.to_thread(carry_over, work, clean, tests, settings.protected, sources)
            door.mkdir()
            command = ["/bin/sh", "-c", settings.test_command, "sh", *files]
            if script := row.get("eval_script"):
                (door / "eval.sh").write_text(script)
                command = ["bash", f"{place.inside(door)}/eval.sh"]
            return await place.run(row, command, clean, door, settings.test_timeout)


def _listed(row: Row) -> list[str]:
    return [name for field in TEST_LISTS for name in row[field]]


def _passed(row: Row, ran: Ran) -> bool:
    return all(map(read_results(ran.output).get, _listed(row))) if _listed(row) else ran.ok


def _could_pass(row: Row, unfixed: Ran) -> bool:
    """As far as can be told with no reference fix."""
    if not _listed(row):
        return unfixed.code not in (126, 127) and not unfixed.stopped
    results = read_results(unfixed.output)
    if any(name in results for name in _listed(row)):
        return all(map(results.get, row["PASS_TO_PASS"]))
    # The new tests may import a name that the fix is to add.
    return bool(results) and "ModuleNotFoundError" not in unfixed.output
