"""Splits a reply's text, as it arrives, into reasoning, text and tool calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollstream.schemas.conversations import Tool
from rollstream.text.reply_formats import ToolFormat
from rollstream.text.tool_calls import new_call_id


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id)


Piece = Text | Reasoning | Call


def unfinished_length(text: str, tags: Iterable[str]) -> int:
    """How many of the last characters may turn out to begin one of the tags."""
    sizes = (
        n for tag in tags for n in range(1, min(len(tag), len(text) + 1)) if text.endswith(tag[:n])
    )
    return max(sizes, default=0)


class ReplyParser:
    """Gives the same however the text is cut. A call that cannot be read stays text."""

    def __init__(
        self,
        prompt: str,
        tags: tuple[str, str] | None,
        tool_format: ToolFormat,
        tools: Sequence[Tool],
    ) -> None:
        self._tags, self._format, self._tools = tags, tool_format, tools
        self._state: Literal["start", "reasoning", "answer", "text", "call"] = "answer"
        if tags:
            self._state = "reasoning" if opens_reasoning(prompt, tags) else "start"
        self._unread = ""
        self._after_tag = self._state == "reasoning"
        """Whitespace here is the template's layout, and not part of the message."""
        self._gap = ""
        self._pieces: list[Piece] = []

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        self._unread += text
        while getattr(self, f"_in_{self._state}")(last):
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def _in_start(self, last: bool) -> bool:
        assert self._tags is not None
        opening, bare = self._tags[0], self._unread.lstrip()
        if bare.startswith(opening):
            self._state, self._unread, self._after_tag = "reasoning", bare[len(opening) :], True
        elif last or not opening.startswith(bare):
            self._state = "answer"
        return self._state != "start"

    def _in_reasoning(self, last: bool) -> bool:
        assert self._tags is not None
        if found := self._read_up_to(self._tags[1], Reasoning, last):
            self._state, self._after_tag = "answer", True
        return found

    def _in_answer(self, last: bool) -> bool:
        bare = self._unread.lstrip()
        if not self._tools or self._format.opening:
            self._state = "text"
        elif bare or last:
            self._state = "call" if bare.startswith(("{", "<")) else "text"
        return self._state != "answer"

    def _in_text(self, last: bool) -> bool:
        if found := self._read_up_to(self._format.opening if self._tools else "", Text, last):
            self._state = "call"
        return found

    def _in_call(self, last: bool) -> bool:
        closing = self._format.closing
        body, found, rest = self._unread.partition(closing) if closing else (self._unread, "", "")
        if not (found or last):
            return False
        if calls := self._format.read(body, self._tools):
            self._pieces += [Call(name, arguments) for name, arguments in calls]
            self._after_tag = True
        else:
            self._emit(Text, self._gap + self._format.opening + body + found)
        self._state, self._unread = "text", rest
        return True

    def _read_up_to(self, tag: str, kind: type[Text | Reasoning], last: bool) -> bool:
        """Passes on all that is sure to come before the tag, and says whether the tag came."""
        if tag and tag in self._unread:
            before, _, self._unread = self._unread.partition(tag)
            self._gap = before[len(before.rstrip()) :] if kind is Text else ""
            self._emit(kind, before.rstrip())
            return True
        sure = self._unread
        if tag and not last:
            sure = sure[: len(sure) - unfinished_length(sure, [tag])].rstrip()
        self._unread = self._unread[len(sure) :]
        self._emit(kind, sure)
        return False

    def _emit(self, kind: type[Text | Reasoning], text: str) -> None:
        if text := text.lstrip() if self._after_tag else text:
            self._pieces.append(kind(text))
            self._after_tag = False


def opens_reasoning(prompt: str, tags: tuple[str, str] | None) -> bool:
    """Some templates write the opening tag themselves."""
    return tags is not None and prompt[-64:].rstrip().endswith(tags[0])
