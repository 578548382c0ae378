"""The policy's side of an episode: what it has seen and said, and the limits on that."""

import asyncio
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rollstream.producers.chat_clients.endpoint import as_sent
from rollstream.producers.chat_clients.interface import (
    ChatClient,
    ChatFailed,
    CompletionRequest,
    ContextFull,
)
from rollstream.producers.environments.inline_images import as_taken_by, shortened
from rollstream.producers.environments.instance import ToolResult
from rollstream.producers.jobs import RolloutFailed
from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.recipe.environments import EnvironmentSettings
from rollstream.text.tool_formats import TOOL_FORMATS

# A reply parser leaves a call that it cannot read in the text.
_LEFT_OF_A_CALL = re.compile(
    "|".join(form.opening for name, form in TOOL_FORMATS.items() if name != "llama3")
    + r"|</tool_call>|<\|python_tag\|>"
    + r'|\A\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(arguments|parameters)"'
)
_UNREADABLE = "Error: that tool call is malformed or cut off. It needs a name, and whole arguments."
_NO_CALL = "malformed"
_REST_OF_A_BODY = 500  # bytes beside the messages and tools


class Overflow(Exception):
    """The episode has reached the limit that the message names."""


class PolicyAgent:
    def __init__(
        self,
        policy: ChatClient,
        limits: EnvironmentSettings,
        task: Mapping[str, Any],
        max_body_mb: float | None = None,
    ) -> None:
        """`max_body_mb` is the gateway's, which gets all of an episode's images at each turn."""
        self._max_body_mb = max_body_mb
        self._policy, self._limits, self._task = policy, limits, task
        self._deadline = time.monotonic() + limits.max_seconds
        self.messages: list[Message] = []
        self.tools: Sequence[Tool] = ()
        self.turns = 0
        self.tool_errors = 0
        self.cut_replies = 0

    async def reply(self, role: str | None = None) -> Message:
        """Gets the policy's next reply, or raises Overflow or RolloutFailed."""
        limits = self._limits
        if self.turns >= limits.max_turns:
            raise Overflow(f"environment.max_turns ({limits.max_turns})")
        self.check_deadline()
        messages = as_taken_by(self._policy, self.messages)
        self._check_size(messages)
        request = CompletionRequest(messages, self.tools, None, self._task, limits.max_tokens, role)
        too_long = f"environment.max_tokens ({limits.max_tokens})"
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                answer = await self._policy.answer(request)
        except TimeoutError:
            raise self._too_slow() from None
        except ContextFull:
            raise Overflow(too_long if limits.max_tokens else "the model's context") from None
        except ChatFailed as error:
            raise RolloutFailed("agent_error", f"the agent's model {error}") from error
        self.messages.append(answer.message)
        self.cut_replies += answer.cut
        self.turns += 1
        if answer.cut and limits.max_tokens and answer.tokens >= limits.max_tokens:
            raise Overflow(too_long)
        return answer.message

    def add_result(self, call_id: str, result: ToolResult) -> None:
        text = shortened(result.text, self._limits.max_tool_output)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        self.tool_errors += result.failed

    def has_unreadable_call(self, reply: Message) -> bool:
        return bool(self.tools and _LEFT_OF_A_CALL.search(reply["content"]))

    def refuse_unreadable_call(self) -> None:
        self.add_result(_NO_CALL, ToolResult(_UNREADABLE, True))

    def check_deadline(self) -> None:
        if time.monotonic() >= self._deadline:
            raise self._too_slow()

    @contextmanager
    def deadline_paused(self) -> Iterator[None]:
        """Stops the episode's clock, since a slow user is not the policy's doing."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._deadline += time.monotonic() - began

    def _check_size(self, messages: list[Message]) -> None:
        if self._max_body_mb and any(isinstance(each.get("content"), list) for each in messages):
            size = len(json.dumps([*map(as_sent, messages), *self.tools])) + _REST_OF_A_BODY
            if size > self._max_body_mb * 1e6:
                raise Overflow(f"gateway.max_body_mb ({self._max_body_mb:g})")

    def _too_slow(self) -> Overflow:
        return Overflow(f"environment.max_seconds ({self._limits.max_seconds:g})")
