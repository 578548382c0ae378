"""The grammar of a reply that must fit a JSON Schema or call a tool, in llguidance's Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rollstream.schemas.conversations import Tool
from rollstream.text.chat import Chat
from rollstream.text.reply_parser import opens_reasoning

# Free whitespace lets a weak model pad its reply up to the length limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS = {"x-guidance": _LAYOUT | {"coerce_one_of": True}}


def reply_grammar(
    chat: Chat, prompt: str, schema: dict[str, Any] | None, tools: Sequence[Tool], parallel: bool
) -> str:
    """Allows an answer that fits the schema, or calls of these tools. It leaves no reasoning."""
    rules = {}
    if schema is not None:
        rules["answer"] = _json(schema)
    if tools:
        rules["calls"] = _calls(chat, parallel)
    start = f"({' | '.join(rules)})"
    if chat.reasoning_tags and opens_reasoning(prompt, chat.reasoning_tags):
        start = f"{_literal(chat, chat.reasoning_tags[1] + 2 * chr(10))} {start}"
    if tools:
        rules["call"] = " | ".join(f"call_{number}" for number in range(len(tools)))
    for number, function in enumerate(tool["function"] for tool in tools):
        head = f'{{"name": {json.dumps(function["name"])}, "{chat.tool_format.arguments_key}": '
        rules[f"call_{number}"] = f'{json.dumps(head)} arguments_{number} "}}"'
        rules[f"arguments_{number}"] = _json({"type": "object"} | function["parameters"])
    return "\n".join(f"{name}: {rule}" for name, rule in ({"start": start} | rules).items())


def _calls(chat: Chat, parallel: bool) -> str:
    form = chat.tool_format
    if form.as_list:
        further = ' (", " call)*' if parallel else ""
        return f'{_literal(chat, form.opening + "[")} call{further} "]"'
    if not form.opening:
        return "call"
    one = f'{_literal(chat, form.opening)} "\\n" call "\\n" {_literal(chat, form.closing)}'
    return f'{one} ("\\n" {one})*' if parallel else one


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | _OPTIONS)}"


def _literal(chat: Chat, text: str) -> str:
    """A tag that is a token of its own must be named by its id."""
    added = "|".join(map(re.escape, filter(text.__contains__, chat.added_tokens))) or "(?!)"
    return " ".join(
        f"<[{chat.added_tokens[part]}]>" if part in chat.added_tokens else json.dumps(part)
        for part in re.split(f"({added})", text)
        if part
    )
