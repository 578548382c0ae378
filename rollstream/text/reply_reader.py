"""Follows one reply token by token: its text, its stop strings, and the message that it makes."""

from collections.abc import Iterable, Sequence

from rollstream.schemas.conversations import Message, Tool
from rollstream.text.chat import Chat
from rollstream.text.reply_parser import Piece, Reasoning, ReplyParser, Text
from rollstream.text.tool_calls import ToolCall, tool_call

_LONGEST_CHARACTER = 8  # tokens to wait for the rest of one


class ReplyReader:
    def __init__(
        self,
        chat: Chat,
        prompt: str,
        tools: Sequence[Tool] = (),
        stop: Sequence[str] = (),
        *,
        one_call: bool = False,
    ) -> None:
        self._chat, self._stop, self._one_call = chat, stop, one_call
        self._parser = ReplyParser(
            prompt, chat.reasoning, chat.require_tools() if tools else None, tools
        )
        self._ids: list[int] = []
        self._context = self._decoded = 0
        """How a token decodes depends on those before it: `ids[context:decoded]`."""
        self._held = ""
        self.pieces: list[Piece] = []
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self.done = False
        """The caller wants no further token."""

    def feed(self, token: int) -> list[Piece]:
        """The pieces that this token completes."""
        if token in self._chat.end_tokens:
            return []
        self._ids.append(token)
        return self._read(last=False)

    def finish(self) -> list[Piece]:
        return [] if self.done else self._read(last=True)

    def _read(self, *, last: bool) -> list[Piece]:
        text = self._held + self._new_text(last)
        if found := [(text.index(each), each) for each in self._stop if each in text]:
            end, self.stop_string = min(found)
            self.done = last = True
        else:
            end = len(text) - (0 if last else unfinished_length(text, self._stop))
        self._held = text[end:]
        pieces = self._parser.feed(text[:end], last=last)
        calls = [index for index, piece in enumerate(pieces) if isinstance(piece, ToolCall)]
        if self._one_call and calls:
            pieces, self.done = pieces[: calls[0] + 1], True
        if any(isinstance(piece, Reasoning) for piece in pieces):
            self.reasoning_tokens = len(self._ids)
        self.pieces += pieces
        return pieces

    def _new_text(self, last: bool) -> str:
        text = self._chat.decode(self._ids[self._context :])
        waiting = len(self._ids) - self._decoded
        if text.endswith("\ufffd") and not last and waiting < _LONGEST_CHARACTER:
            return ""
        known = self._chat.decode(self._ids[self._context : self._decoded])
        self._context, self._decoded = self._decoded, len(self._ids)
        return text[len(known) :]


def unfinished_length(text: str, tags: Iterable[str]) -> int:
    """How many of the last characters may turn out to begin one of the tags."""
    sizes = (
        n for tag in tags for n in range(1, min(len(tag), len(text) + 1)) if text.endswith(tag[:n])
    )
    return max(sizes, default=0)


def as_message(pieces: Sequence[Piece]) -> Message:
    content = "".join(piece.text for piece in pieces if isinstance(piece, Text))
    message: Message = {"role": "assistant", "content": content}
    if reasoning := "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)):
        message["reasoning_content"] = reasoning
    if calls := [piece for piece in pieces if isinstance(piece, ToolCall)]:
        message["tool_calls"] = [tool_call(call.id, call.name, call.arguments) for call in calls]
    return message
