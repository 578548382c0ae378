"""A tool call as a message holds it. Templates take its arguments as an object, APIs as text."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from rollstream.text.reply_formats import parse_json


def tool_call(id: str, name: str, arguments: object) -> dict[str, object]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def parse_arguments(given: str | dict[str, Any] | None) -> object:
    """Text that spells no object stays as the client wrote it."""
    if not (given and isinstance(given, str)):
        return given or {}
    try:
        return value if isinstance(value := parse_json(given), dict) else given
    except ValueError:
        return given


def spell_arguments(arguments: str | Mapping[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
