"""Where a task's commands run: a checkout, in the sandbox, with the project's own environment."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollstream.producers.environments.swe.repositories import (
    apply_patch,
    check_out,
    find_repository,
)
from rollstream.producers.sandbox.sandbox import Ran, Sandbox
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.environments import SandboxSettings, SweSettings

_OUTPUT_BYTES = 64_000_000

Row = dict[str, Any]


class Workplace:
    def __init__(self, settings: SweSettings, limits: SandboxSettings) -> None:
        self.settings = settings
        output = max(limits.max_output, _OUTPUT_BYTES)
        self.sandbox = Sandbox(limits.model_copy(update={"max_output": output}))
        self.sandbox.require()

    async def check_out(self, row: Row, folder: Path, patch: str | None = None) -> set[str]:
        """Returns the paths that the patch touched. Raises InputError."""

        def work() -> set[str]:
            check_out(find_repository(self.settings.repos, row["repo"]), row["base_commit"], folder)
            return apply_patch(folder, patch or "")

        return await asyncio.to_thread(work)

    def inside(self, door: Path) -> str:
        """Where a command finds the folder of things that we hand it."""
        return "/rollstream" if self.sandbox.isolates else str(door)

    async def run(
        self,
        row: Row,
        command: list[str],
        folder: Path,
        door: Path,
        timeout: float,
        stdin: str = "",
        env: Mapping[str, str] = {},
    ) -> Ran:
        mounts = {self.inside(door): str(door)}
        if own := find_environment(self.settings, row):
            env = {**env, "PATH": os.pathsep.join([os.path.join(own, "bin"), self.sandbox.path])}
            mounts[own] = own
        return await self.sandbox.run(
            command, folder=folder, timeout=timeout, stdin=stdin, env=env, mounts=mounts
        )


def find_environment(settings: SweSettings, row: Row) -> str | None:
    if (folder := settings.environments) is None:
        return None
    if not os.path.isdir(folder):
        raise InputError(f"swe.environments is no folder: {folder}")
    names = [row["instance_id"], row["repo"].replace("/", "__")]
    inside = (name for name in names if "/" not in name and name not in ("", ".", ".."))
    paths = (os.path.join(folder, name) for name in inside)
    if (own := next(filter(os.path.lexists, paths), None)) is None:
        raise InputError(f"swe.environments has neither {' nor '.join(names)}")
    if not os.path.isdir(os.path.join(own, "bin")):
        raise InputError(f"swe.environments: {own} is no environment, since it has no bin folder")
    return own
