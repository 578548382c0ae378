"""Digests by which a reply is recognised when a client sends it back in its history.

Clients respell, so these ignore whitespace, the order of keys, reasoning and system messages.
They only say which turn a message was. Whether its tokens still fit is decided from the text.
"""

import json
import re
from collections.abc import Callable, Iterator
from hashlib import blake2b

from rollstream.schemas.conversations import Message

# A shorter reply, with the message before it, could be from any conversation.
_TELLING_CHARACTERS = 40
_BLOCK = 32


class Fingerprints:
    def __init__(self, scope: str, messages: list[Message]) -> None:
        """Those of different scopes never match."""
        self._scope = scope
        self._messages = messages
        self._gists = [_gist(each) if each["role"] != "system" else "" for each in messages]
        self._chain = [_digest(scope)]
        for gist in self._gists:
            self._chain.append(_digest(self._chain[-1], gist) if gist else self._chain[-1])

    def of_reply(self, reply: Message) -> list[str]:
        return self._at(len(self._messages), reply, _gist(reply))

    def of_history(self) -> Iterator[tuple[Message, list[str]]]:
        """Each assistant message with its digests, the last message and the surest digest first."""
        for index in reversed(range(len(self._messages))):
            if (message := self._messages[index])["role"] == "assistant":
                yield message, self._at(index, message, self._gists[index])

    def _at(self, index: int, reply: Message, gist: str) -> list[str]:
        digests = []
        if calls := reply.get("tool_calls"):
            # Clients fill in default arguments, and take the punctuation out of ids.
            ids = [re.sub(r"[\W_]", "", call["id"]) for call in calls]
            digests.append(_digest(self._scope, squeezed(reply["content"]), *ids))
        digests.append(_digest(self._chain[index], gist))
        if index and len(reply["content"]) >= _TELLING_CHARACTERS:
            digests.append(_digest(self._scope, self._gists[index - 1], gist))
        return digests


class PrefilledFingerprints(Fingerprints):
    """For a history and the beginning of its reply, which may be a recorded reply that was cut."""

    def __init__(self, scope: str, messages: list[Message], begun: Message) -> None:
        super().__init__(scope, [*messages, begun])

    def of_reply(self, reply: Message) -> list[str]:
        """Digests of the whole reply and of the part that was sent: a client may keep either."""
        index, begun = len(self._messages) - 1, self._messages[-1]["content"]
        sent = reply | {"content": reply["content"].removeprefix(begun)}
        digests = (
            digest for each in (reply, sent) for digest in self._at(index, each, _gist(each))
        )
        return list(dict.fromkeys(digests))


class DocumentFingerprints(Fingerprints):
    """For a text with no messages, in which an earlier prompt and reply may end anywhere.

    A turn has a digest of that whole text, and one of its whole blocks. Only where the second is
    known are the places within the next block tried.
    """

    def __init__(self, scope: str, text: str, is_known: Callable[[str], bool]) -> None:
        self._text, self._is_known = squeezed(text), is_known
        self._chain = self._extended([_digest(scope, "document")], self._text)

    def of_reply(self, reply: Message) -> list[str]:
        if not (said := squeezed(reply["content"])):
            return []
        text = self._text + said
        last = self._extended(self._chain, text)[-1]
        return [_digest(last, "end", text[len(text) - len(text) % _BLOCK :]), last]

    def of_history(self) -> Iterator[tuple[Message, list[str]]]:
        for number, digest in reversed(list(enumerate(self._chain))):
            if self._is_known(digest):
                block = self._text[number * _BLOCK : (number + 1) * _BLOCK - 1]
                for length in reversed(range(len(block) + 1)):
                    yield {}, [_digest(digest, "end", block[:length])]

    @staticmethod
    def _extended(chain: list[str], text: str) -> list[str]:
        chain = list(chain)
        for end in range(len(chain) * _BLOCK, len(text) + 1, _BLOCK):
            chain.append(_digest(chain[-1], text[end - _BLOCK : end]))
        return chain


def _gist(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    spelled = json.dumps(calls, sort_keys=True) if calls else ""
    return _digest(message["role"], squeezed(message["content"]), spelled)


def squeezed(text: str) -> str:
    return "".join(text.split())


def _digest(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=12).hexdigest()
