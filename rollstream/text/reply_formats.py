"""How each family of models writes its reasoning and its tool calls."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from rollstream.schemas.conversations import Tool
from rollstream.schemas.recipe_run import ModelSettings
from rollstream.schemas.user_input import deeper_than

MAX_JSON_DEPTH = 64

Calls = list[tuple[str, dict[str, Any]]]

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True)
class ToolFormat:
    opening: str
    """Empty if a call is the whole reply."""
    closing: str
    """Empty if the calls go on to the reply's end."""
    read: Callable[[str, Sequence[Tool]], Calls]
    """From the text between the two. Malformed text gives no calls."""
    arguments_key: str = "arguments"
    as_list: bool = False


def parse_json(text: str) -> Any:
    """Raises ValueError for what could not travel on the log."""
    value = from_json(text, allow_inf_nan=False)
    if deeper_than(value, MAX_JSON_DEPTH):
        raise ValueError(f"it is nested over {MAX_JSON_DEPTH} levels deep")
    json.dumps(value, allow_nan=False)  # 1e999
    return value


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


def _read_json(text: str, _: Sequence[Tool]) -> Calls:
    value, calls = _json_or_text(text), []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            return []
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _json_or_text(arguments)
        if not isinstance(arguments, dict):
            return []
        calls.append((call["name"], arguments))
    return calls


def _read_bare_json(text: str, tools: Sequence[Tool]) -> Calls:
    """With no tag around it, only a known name tells a call from an answer in JSON."""
    calls = _read_json(text.strip().removeprefix("<|python_tag|>"), tools)
    known = {tool["function"]["name"] for tool in tools}
    return calls if all(name in known for name, _ in calls) else []


def _read_xml(text: str, tools: Sequence[Tool]) -> Calls:
    if not (call := _FUNCTION.fullmatch(text)):
        return _read_json(text, tools)
    schemas = (t["function"]["parameters"] for t in tools if t["function"]["name"] == call[1])
    properties = next((schema.get("properties") for schema in schemas), None)
    arguments = {}
    for name, value in _PARAMETER.findall(call[2]):
        schema = properties.get(name) if isinstance(properties, dict) else None
        is_text = not isinstance(schema, dict) or _takes_text(schema)
        spelled = {"True": "true", "False": "false", "None": "null"}.get(value, value)
        arguments[name] = value if is_text else _json_or_text(spelled)
    return [(call[1], arguments)]


def _takes_text(schema: dict[str, Any]) -> bool:
    choices = schema.get("anyOf")
    kinds = [schema, *choices] if isinstance(choices, list) else [schema]
    return any("string" in str(each.get("type")) for each in kinds if isinstance(each, dict))


TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>", _read_json),
    "qwen3_coder": ToolFormat("<tool_call>", "</tool_call>", _read_xml),
    "mistral": ToolFormat("[TOOL_CALLS]", "", _read_json, as_list=True),
    "llama3": ToolFormat("", "", _read_bare_json, arguments_key="parameters"),
}
REASONING_TAGS = {"think": ("<think>", "</think>"), "mistral": ("[THINK]", "[/THINK]"), "off": None}


def detect_formats(template: str, settings: ModelSettings) -> tuple[str, str]:
    """The names of the tool format and the reasoning tags."""
    signs = {"<function=": "qwen3_coder", "[TOOL_CALLS]": "mistral", "ipython": "llama3"}
    tools = next((name for sign, name in signs.items() if sign in template), "hermes")
    reasoning = "mistral" if "[THINK]" in template else "think"
    return (
        tools if settings.tool_parser == "auto" else settings.tool_parser,
        reasoning if settings.reasoning_parser == "auto" else settings.reasoning_parser,
    )
