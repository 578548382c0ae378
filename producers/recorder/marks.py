"""Digests by which a reply is recognised when a client sends it back in its history.

Clients respell, so marks ignore whitespace, the order of keys, reasoning and system messages.
They only say which turn a message was. Whether its tokens still fit is decided from the text.
"""

import json
import re
from collections.abc import Iterator
from hashlib import blake2b

from rollstream.schemas.conversations import Message

# A shorter reply, with the message before it, could be from any conversation.
_TELLING_CHARACTERS = 40


class Marks:
    def __init__(self, scope: str, messages: list[Message]) -> None:
        """Marks of different scopes never match."""
        self._scope = scope
        self._messages = messages
        self._gists = [_gist(each) if each["role"] != "system" else "" for each in messages]
        self._chain = [_digest(scope)]
        for gist in self._gists:
            self._chain.append(_digest(self._chain[-1], gist) if gist else self._chain[-1])

    def of_reply(self, reply: Message) -> list[str]:
        return self._at(len(self._messages), reply, _gist(reply))

    def of_history(self) -> Iterator[tuple[Message, list[str]]]:
        """For each assistant message, the last first. Each list has the surest mark first."""
        for index in reversed(range(len(self._messages))):
            if (message := self._messages[index])["role"] == "assistant":
                yield message, self._at(index, message, self._gists[index])

    def _at(self, index: int, reply: Message, gist: str) -> list[str]:
        marks = []
        if calls := reply.get("tool_calls"):
            # Clients fill in default arguments, and take the punctuation out of ids.
            ids = [re.sub(r"[\W_]", "", call["id"]) for call in calls]
            marks.append(_digest(self._scope, squeezed(reply["content"]), *ids))
        marks.append(_digest(self._chain[index], gist))
        if index and len(reply["content"]) >= _TELLING_CHARACTERS:
            marks.append(_digest(self._scope, self._gists[index - 1], gist))
        return marks


def _gist(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    spelled = json.dumps(calls, sort_keys=True) if calls else ""
    return _digest(message["role"], squeezed(message["content"]), spelled)


def squeezed(text: str) -> str:
    return "".join(text.split())


def _digest(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=12).hexdigest()
