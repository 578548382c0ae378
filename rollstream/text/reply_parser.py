"""Splits a reply's text, as it arrives, into reasoning, text and tool calls.

transformers' response parser finds the parts. The calls are read here, since a malformed one must
stay text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rollstream.schemas.conversations import Tool
from rollstream.text.reasoning import ReasoningFormat
from rollstream.text.tool_calls import ToolCall
from rollstream.text.tool_formats import ToolFormat


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


Piece = Text | Reasoning | ToolCall


class ReplyParser:
    """Parses a reply, alike however its text is cut. A call that cannot be read stays text."""

    def __init__(
        self,
        prompt: str,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        tools: Sequence[Tool],
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser  # takes seconds

        self._format, self._tools = tool_format, tools
        opened = reasoning.opened_by(prompt) if reasoning else ""
        self._parser = ResponseParser(_response_template(reasoning, tool_format), opened)
        self._after_tag = bool(opened)
        """Whitespace here is the template's layout, and not part of the message."""
        self._gap = ""
        """Whitespace that is layout too if a tag follows."""
        self._tail = ""
        self._pieces: list[Piece] = []

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        self._tail = (self._tail + text)[-64:]
        events = self._parser.feed(text) + (self._parser.finalize()[1] if last else [])
        for event in events:
            field, kind = event["field"], event["type"]
            if field == "calls":
                if kind == "region_close":
                    self._read_calls(**event["value"], at_the_end=last and event is events[-1])
            elif kind == "region_chunk":
                self._emit(Text if field == "content" else Reasoning, event["text"])
            elif field == "reasoning":
                self._gap, self._after_tag = "", True
        is_reasoning = not events or events[-1]["field"] == "reasoning"
        if self._gap and (last or not (self._format or is_reasoning)):
            self._pieces.append(Text(self._gap))
            self._gap = ""
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_calls(self, opening: str, body: str, at_the_end: bool) -> None:
        form = self._format
        assert form is not None
        closing = "" if at_the_end and not self._tail.endswith(form.closing) else form.closing
        if (closing or not form.needs_closing) and (calls := form.reader(body, self._tools)):
            self._pieces += calls
            self._gap, self._after_tag = "", True
        else:
            self._emit(Text, opening + body + closing)

    def _emit(self, kind: type[Text | Reasoning], text: str) -> None:
        text = text.lstrip() if self._after_tag else self._gap + text
        words = text.rstrip()
        self._gap = text[len(words) :]
        if words:
            self._pieces.append(kind(words))
            self._after_tag = False


@cache
def _response_template(reasoning: ReasoningFormat | None, tool_format: ToolFormat | None) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields: dict[str, dict[str, Any]] = {"content": {}}
    if reasoning:
        # Among the messages of a reply it may come anywhere. Else a later tag is only text.
        start = "" if reasoning.markup else r"\A\s*"
        opening = start + re.escape(reasoning.opening.rstrip())
        fields["reasoning"] = {"open_pattern": opening, "close": reasoning.closing}
        if reasoning.markup:
            fields["content"]["close_pattern"] = reasoning.markup
    if tool_format:
        fields["calls"] = {
            "open_pattern": f"(?P<opening>{tool_format.opening})",
            "content_args": {"strip": False},
            "transform": {"opening": "{opening}", "body": "{content}"},
        } | ({"close": tool_format.closing} if tool_format.closing else {})
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})
