"""The user's hook that takes personal data out of every text before it is recorded."""

from functools import lru_cache
from typing import Any

from rollstream.images.markers import around_markers, with_markers_between
from rollstream.producers.user_code.functions import REDACTION
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.user_functions import describe, load_function
from rollstream.text.tool_calls import tool_call

_REMEMBERED_TEXTS, _LONGEST_REMEMBERED = 4096, 16_384


class RedactionFailed(RollstreamError):
    pass


class Redactor:
    def __init__(self, name: str) -> None:
        self._function = load_function(name, REDACTION)
        # Every turn brings the whole history again.
        self._remembering = lru_cache(_REMEMBERED_TEXTS)(self._call)

    def message(self, message: Message) -> Message:
        redacted = dict(message)
        for field in message.keys() & {"reasoning_content", "name"}:
            redacted[field] = self.within(message[field])
        texts, digests = around_markers(message["content"])
        redacted["content"] = with_markers_between(list(map(self.within, texts)), digests)
        if calls := message.get("tool_calls"):
            redacted["tool_calls"] = [
                tool_call(
                    call["id"], call["function"]["name"], self.within(call["function"]["arguments"])
                )
                for call in calls
            ]
        return redacted

    def within(self, value: Any) -> Any:
        """Redacts every text in a value. A number that the hook changes becomes text."""
        if isinstance(value, dict):
            return {self.within(key): self.within(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.within, value))
        if value in (None, "") or isinstance(value, bool):
            return value
        text = str(value)
        redacted = (self._remembering if len(text) <= _LONGEST_REMEMBERED else self._call)(text)
        return value if redacted == text else redacted

    def _call(self, text: str) -> str:
        try:
            redacted = self._function(text)
        except Exception as error:
            cause = describe(error, quoting=False)  # its message may quote the text
            raise RedactionFailed(f"gateway.redact raised {cause}") from None
        if not isinstance(redacted, str):
            raise RedactionFailed(f"gateway.redact returned {type(redacted).__name__}, not text")
        return redacted
