"""The grammar of a reply that must fit a JSON Schema or call a tool, in llguidance's Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rollstream.schemas.conversations import Tool
from rollstream.text.chat import Chat

# Free whitespace lets a weak model pad its reply up to the length limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MERGING = {"anyOf", "oneOf", "$ref"}
_OPTIONS = {"x-guidance": _LAYOUT | {"coerce_one_of": True}}


def reply_grammar(
    chat: Chat, prompt: str, schema: dict[str, Any] | None, tools: Sequence[Tool], parallel: bool
) -> str:
    """Allows an answer that fits the schema, or calls of these tools. It leaves no reasoning."""
    rules = {}
    if schema is not None:
        before, after = chat.reasoning.answer if chat.reasoning else ("", "")
        rules["answer"] = f"{_literal(chat, before)} value {_literal(chat, after)}".strip()
    if tools:
        rules["calls"] = _calls(chat, parallel)
    start = f"({' | '.join(rules)})"
    if chat.reasoning and chat.reasoning.opened_by(prompt):
        start = f"{_literal(chat, chat.reasoning.closing + 2 * chr(10))} {start}"
    if schema is not None:
        rules["value"] = _json(schema)
    if tools:
        rules["call"] = " | ".join(f"call_{number}" for number in range(len(tools)))
    for number, function in enumerate(tool["function"] for tool in tools):
        around = chat.require_tools().spelling.around_arguments(function["name"])
        rules[f"call_{number}"] = f" arguments_{number} ".join(_literal(chat, e) for e in around)
        parameters = {"type": "object"} | function["parameters"]
        if parameters.get("properties") == {} and not parameters.get("required"):
            parameters.setdefault("additionalProperties", False)
        rules[f"arguments_{number}"] = _json(parameters)
    return "\n".join(f"{name}: {rule}" for name, rule in ({"start": start} | rules).items())


def _calls(chat: Chat, parallel: bool) -> str:
    form = chat.require_tools().spelling
    further = ""
    if parallel and form.between is not None:
        further = f"({_literal(chat, form.between)} call)*"
    return f"{_literal(chat, form.first)} call {further} {_literal(chat, form.last)}"


def _json(schema: dict[str, Any]) -> str:
    closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
    return f"%json {json.dumps(closed | _OPTIONS)}"


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, which JSON Schema would allow."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict) or ("properties" in schema and schema.keys() & _MERGING):
        return schema
    closed = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf"}:
        closed[key] = _closed(schema[key])
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(schema[key], dict):
            closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    listed, required = schema.get("properties"), schema.get("required", [])
    if listed and isinstance(listed, dict) and isinstance(required, list):
        closed.setdefault("additionalProperties", any(str(n) not in listed for n in required))
    return closed


def _literal(chat: Chat, text: str) -> str:
    """A tag that is a token of its own must be named by its id."""
    tags = sorted(filter(text.__contains__, chat.added_tokens), key=len, reverse=True)
    added = "|".join(map(re.escape, tags)) or "(?!)"
    return " ".join(
        f"<[{chat.added_tokens[part]}]>" if part in chat.added_tokens else json.dumps(part)
        for part in re.split(f"({added})", text)
        if part
    )
