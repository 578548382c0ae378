"""The worker's handle on one rollout's environment, which runs in a fork of its own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, Self

from rollstream.producers.environments.inline_images import as_text, inlined, without_images
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.user_code.forks import UserForkServer
from rollstream.producers.user_code.process import Answerer, ChildFailed, UserProcess
from rollstream.schemas.conversations import Tool
from rollstream.schemas.errors import InputError, nearest, one_line

_CLOSE_SECONDS = 10


class ToolResult(NamedTuple):
    text: str
    """With its images inline."""
    failed: bool


class EnvironmentInstance:
    instructions: str
    tools: list[Tool]
    has_check: bool
    steps: bool
    """Whether it is played by `reset` and `step`."""

    def __init__(self, fork: UserProcess, timeout: float, images: bool) -> None:
        self._fork, self._timeout, self._images = fork, timeout, images

    @classmethod
    @asynccontextmanager
    async def open(
        cls, forks: UserForkServer, row: dict[str, Any], timeout: float, images: bool = False
    ) -> AsyncIterator[Self]:
        """Begins the task in a fresh fork. Raises RolloutFailed, as the other methods do."""
        try:
            async with forks.fork() as fork:
                instance = cls(fork, timeout, images)
                try:
                    begun = await instance.run("the environment", "begin", row)
                    instance.instructions = begun.get("instructions", "")
                    instance.tools, instance.steps = begun.get("tools", []), "steps" in begun
                    instance.has_check = begun.get("has_check", False)
                    yield instance
                finally:
                    with suppress(ChildFailed):
                        if not fork.busy:
                            await fork.call("close", timeout=_CLOSE_SECONDS)
        except ChildFailed as error:
            raise RolloutFailed("environment_error", f"the environment {error}") from None

    async def call(self, name: str, arguments: object) -> ToolResult:
        """Calls a tool. A wrong call gets an error that the model can act on."""
        if fault := self._fault_in_form(name, arguments):
            return ToolResult(f"Error: {fault}", True)
        result, failed = await self.run(what := f"the tool {name}", "call", name, arguments)
        text = as_text(self._inlined(what, result))
        prefix = "Error: " if failed and not text.startswith("Error") else ""
        return ToolResult(prefix + text, failed)

    async def replay(self, actions: list[dict[str, Any]]) -> list[ToolResult]:
        """Makes the calls. Their results have `<image>` for an image."""
        results = [await self.call(each["name"], each.get("arguments") or {}) for each in actions]
        return [ToolResult(without_images(text), failed) for text, failed in results]

    async def fault_in_call(self, name: str, arguments: object) -> str | None:
        """What is wrong with a call, as far as can be told without making it."""
        return self._fault_in_form(name, arguments) or await self.run(
            f"the tool {name}", "fault_in_call", name, arguments
        )

    def _fault_in_form(self, name: str, arguments: object) -> str | None:
        names = [tool["function"]["name"] for tool in self.tools]
        if name not in names:
            meant = nearest(name, names)
            hint = f"did you mean {meant}?" if meant else f"there are {', '.join(names) or 'none'}"
            return f"there is no tool {one_line(repr(name), 80)}: {hint}"
        return None if isinstance(arguments, dict) else "the arguments must be a JSON object"

    async def reset(self, seed: int) -> dict[str, Any]:
        return await self._observed("reset", seed)

    async def step(self, action: object) -> dict[str, Any]:
        return await self._observed("step", action)

    async def _observed(self, method: str, argument: object) -> dict[str, Any]:
        step = dict(await self.run(what := f"the environment's {method}", method, argument))
        if "observation" in step:
            step["observation"] = self._inlined(what, step["observation"])
        return step

    def _inlined(self, what: str, value: object) -> Any:
        try:
            return inlined(value, self._images)
        except InputError as error:
            raise RolloutFailed("environment_error", f"{what} {error}") from None

    async def state(self) -> Any:
        return await self.run("the environment's state", "state")

    async def run(
        self, what: str, method: str, *arguments: object, answer: Answerer | None = None
    ) -> Any:
        try:
            return await self._fork.call(method, *arguments, timeout=self._timeout, answer=answer)
        except ChildFailed as error:
            raise RolloutFailed("environment_error", f"{what} {error}") from None
