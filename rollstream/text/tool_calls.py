"""A tool call as a message holds it. Templates take its arguments as an object, APIs as text."""

import json
import math
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from rollstream.schemas.base import deeper_than

MAX_JSON_DEPTH = 64


def tool_call(id: str, name: str, arguments: object) -> dict[str, object]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id)


def parse_json(text: str) -> Any:
    """Parses JSON that can travel on the log, or raises ValueError. 1e999 is the largest float."""
    value = from_json(text, allow_inf_nan=False)
    if deeper_than(value, MAX_JSON_DEPTH):
        raise ValueError(f"it is nested over {MAX_JSON_DEPTH} levels deep")
    return _finite(value)


def json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    is_infinite = isinstance(value, float) and math.isinf(value)
    return math.copysign(sys.float_info.max, value) if is_infinite else value


def parse_arguments(given: str | dict[str, Any] | None) -> object:
    """A call's arguments as an object. Text that spells none stays as the client wrote it."""
    if not (given and isinstance(given, str)):
        return given or {}
    return value if isinstance(value := json_or_text(given), dict) else given


def spell_arguments(arguments: str | Mapping[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
