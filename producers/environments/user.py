"""The simulated user. A model plays it as the assistant, so it sees the roles swapped."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from rollstream.data.scenarios import scenario_text
from rollstream.producers.chat_clients.interface import ChatClient, ChatFailed, CompletionRequest
from rollstream.producers.environments.inline_images import as_taken_by, as_text_only
from rollstream.producers.jobs import RolloutFailed
from rollstream.schemas.conversations import Message, Tool

ENDINGS = ("###STOP###", "###TRANSFER###", "###OUT-OF-SCOPE###")
_GREETING = "Hello. What can I do for you?"
_SILENCE = "(no answer)"
_PART = """You play a person who has come to an assistant for help. Write only what that person \
says next, in a few plain sentences. Give details when you are asked for them, and invent none. \
Once you have what you came for, or it is clear that you cannot have it, write ###STOP###.

Who you are and what you want:
{scenario}"""
_SWAPPED = {"user": "assistant", "assistant": "user"}


@dataclass(frozen=True)
class SimulatedUser:
    client: ChatClient
    is_script: bool

    async def next_words(self, task: dict[str, Any], transcript: list[Message]) -> str | None:
        """What the user says next, or None if done. It sees no tool call, nor text beside one."""
        heard = [
            {"role": each["role"], "content": each["content"].strip() or _SILENCE}
            for each, after in zip(as_text_only(transcript), [*transcript[1:], {}], strict=False)
            if each["role"] in _SWAPPED and after.get("role") != "tool"
        ]
        part = {"role": "system", "content": _PART.format(scenario=scenario_text(task))}
        greeting = {"role": "user", "content": _GREETING}
        words = (await self.speak(task, [part, greeting, *_swapped(heard)]))["content"].strip()
        if not any(ending in words for ending in ENDINGS):
            return str(words)
        if not heard:
            raise RolloutFailed(
                "user_error", "the simulated user left before it asked for anything"
            )
        return None

    async def move(self, task: dict[str, Any], view: list[Message]) -> Message:
        """Its reply as an opponent in a game, which judges an empty or cut one for itself."""
        request = CompletionRequest(as_taken_by(self.client, view), subject=task)
        try:
            return (await self.client.answer(request)).message
        except ChatFailed as error:
            raise RolloutFailed("user_error", f"the opponent {error}") from error

    async def speak(
        self, task: dict[str, Any], view: list[Message], tools: Sequence[Tool] = ()
    ) -> Message:
        """Gets the user's next message, or raises RolloutFailed."""
        # `view` is the model's. A script gets it from the user's first words on, unswapped.
        if self.is_script:
            view = _swapped(list(dropwhile(lambda each: each["role"] != "assistant", view)))
        try:
            answer = await self.client.answer(CompletionRequest(view, tools, subject=task))
        except ChatFailed as error:
            raise RolloutFailed("user_error", f"the simulated user {error}") from error
        message = answer.message
        if answer.cut:
            raise RolloutFailed("user_error", "the simulated user was cut off by user.max_tokens")
        if not (message["content"].strip() or (tools and message.get("tool_calls"))):
            raise RolloutFailed("user_error", "the simulated user said nothing")
        return message


def _swapped(messages: list[Message]) -> list[Message]:
    return [each | {"role": _SWAPPED.get(each["role"], each["role"])} for each in messages]
