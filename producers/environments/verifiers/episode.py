"""Plays an episode that verifiers leads: answers its calls to models, and runs its commands."""

import secrets
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rollstream.producers.chat_clients.endpoint import as_received, as_sent
from rollstream.producers.chat_clients.interface import ChatClient, ChatFailed, CompletionRequest
from rollstream.producers.environments.image_parts import NEEDS_IMAGES
from rollstream.producers.environments.instance import EnvironmentInstance
from rollstream.producers.environments.policy_agent import Overflow, PolicyAgent
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.rewards.interface import Score, read_score
from rollstream.producers.sandbox.folders import scratch_folder
from rollstream.producers.sandbox.sandbox import Sandbox
from rollstream.schemas.conversations import Message

_MAX_RUNTIMES = 256
# The sandbox gives both streams as one, and a reward may read only the first.
_STREAMS_APART = (
    'mark=$1; shift; exec 3>&1; said=$("$@" 2>&1 >&3 3>&-); code=$?; '
    'printf %s%s "$mark" "$said"; exit $code'
)


class VerifiersEpisode:
    def __init__(
        self,
        row: dict[str, Any],
        agent: PolicyAgent,
        others: Mapping[str, ChatClient],
        sandbox: Sandbox,
        images: bool,
    ) -> None:
        """`others` are the recipe's `user` and `judge`, if it has them."""
        self._row, self._agent, self._others, self._sandbox = row, agent, others, sandbox
        self._images = images
        self._folders: dict[str, Path] = {}
        self._stack = AsyncExitStack()
        self.overflow: str | None = None

    async def play(self, instance: EnvironmentInstance) -> Score:
        """Raises RolloutFailed."""
        async with self._stack:
            runs = await instance.run("the episode", "play", answer=self._answer)
        try:
            scores = {run["role"]: read_score({"value": run["parts"]}) for run in runs}
        except ValueError as error:
            raise RolloutFailed("environment_error", f"the taskset's reward {error}") from None
        if len(scores) == 1:
            return next(iter(scores.values()))
        return Score(0.0, {}, {role: score.total for role, score in scores.items()})

    async def _answer(self, question: dict[str, Any]) -> object:
        if "argv" in question:
            return await self._run(question)
        messages, tools = list(map(_plain, question["messages"])), question["tools"]
        if question["who"] == "policy":
            return await self._reply(messages, tools, question["role"])
        who = question["who"]
        if who not in self._others:
            problem = f"the environment asks a {who}: set {who}.url and {who}.model, or {who}.path"
            raise RolloutFailed("bad_task", problem)
        try:
            with self._agent.deadline_paused():
                request = CompletionRequest(messages, tools, question["schema"], self._row)
                answer = await self._others[who].answer(request)
        except ChatFailed as error:
            raise RolloutFailed(f"{who}_error", f"the {who} {error}") from None
        return {"message": as_sent(answer.message), "cut": answer.cut}

    async def _reply(self, messages: list[Message], tools: list[Any], role: str | None) -> object:
        if not self._images and any(map(_has_image_part, messages)):
            raise RolloutFailed("environment_error", f"the environment {NEEDS_IMAGES}")
        agent, cut_before = self._agent, self._agent.cut_replies
        agent.messages, agent.tools = messages, tools
        try:
            reply = await agent.reply(role)
        except Overflow as limit:
            self.overflow = str(limit)
            return None
        return {"message": as_sent(reply), "cut": agent.cut_replies > cut_before}

    async def _run(self, job: dict[str, Any]) -> dict[str, Any]:
        """Runs a command in a new sandbox, in the folder that its runtime keeps for the episode."""
        if (name := job["runtime"]) not in self._folders:
            if len(self._folders) == _MAX_RUNTIMES:
                raise RolloutFailed("environment_error", f"it uses over {_MAX_RUNTIMES} runtimes")
            self._folders[name] = await self._stack.enter_async_context(scratch_folder())
        mark = secrets.token_hex(8)
        # By `env`, so that they apply inside the sandbox, and not to what starts it.
        variables = [f"{key}={value}" for key, value in job["env"].items()]
        words = ["/bin/sh", "-c", _STREAMS_APART, "sh", mark, "env", *variables, *job["argv"]]
        try:
            ran = await self._sandbox.run(words, stdin=job["stdin"], folder=self._folders[name])
        except (OSError, ValueError) as error:  # too long, or with a NUL
            return {"code": 126, "stdout": "", "stderr": str(error)}
        stdout, _, stderr = ran.output.partition(mark)
        stopped = f"[stopped: {ran.stopped}]" if ran.stopped else ""
        return {"code": 137 if stopped else ran.code, "stdout": stdout, "stderr": stderr + stopped}


def _has_image_part(message: Message) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and any(each.get("type") == "image_url" for each in parts)


def _plain(message: Message) -> Message:
    """A reply in the form in which the gateway gave it, so that its tokens are put back."""
    return as_received(message) if message["role"] == "assistant" else message
