"""Readers of the text between a format's tags. Text that is malformed or cut off gives no calls."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rollstream.schemas.conversations import Tool
from rollstream.schemas.errors import InputError
from rollstream.text.json_schemas import Schema, branches
from rollstream.text.tool_calls import ToolCall, json_or_text, new_call_id, parse_json

Reader = Callable[[str, Sequence[Tool]], list[ToolCall]]

LOOKS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)\]",
    "object": r"\{(?s:.*)\}",
}
"""Where a parameter takes a string or one of these types, such text is of that type."""

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"|(?P<word>[\w.$-]++)(?: *+(?P<then>[(=]))?|\)(?P<more>\s*+(?=[\w-]))?|(?P<open>['\"].*)",
    re.DOTALL,
)
_PYTHON_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])|(\\'|\\|["\x00-\x1f])""")
_GEMMA_TOKEN = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|(?<=[{,])\s*+(?P<key>[^\s"<:,{}\[\]]++):|None'
    r'|(?P<json>"(?:[^"\\]|\\.)*+")',
    re.DOTALL,
)


def read_json(text: str, _: Sequence[Tool] = ()) -> list[ToolCall]:
    """An object with a name and arguments, or a list of them."""
    value, calls = json_or_text(text), []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            return []
        arguments = call.get("arguments", call.get("parameters", call.get("args", {})))
        if isinstance(arguments, str):
            arguments = json_or_text(arguments)
        if not isinstance(arguments, dict):
            return []
        # Mistral's models name their calls, and look for that name in the result.
        own = found[0] if (found := re.fullmatch("[A-Za-z0-9]{9}", str(call.get("id")))) else ""
        calls.append(ToolCall(call["name"], arguments, new_call_id() + own))
    return calls


def read_bare_json(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """Reads JSON with no tag around it, where only a known name tells a call from an answer."""
    calls = read_json(text)
    known = {tool["function"]["name"] for tool in tools}
    return calls if all(call.name in known for call in calls) else []


def read_python(text: str, _: Sequence[Tool]) -> list[ToolCall]:
    """Calls such as `read(path='a.txt')`, in a list or on lines. A name may have hyphens."""

    def as_json(token: re.Match[str]) -> str:
        if token["string"]:
            return f'"{_PYTHON_ESCAPE.sub(_json_escape, token["string"][1:-1])}"'
        if word := token["word"]:
            spelled = {"(": f'{{"name": "{word}", "arguments": {{', "=": f'"{word}":'}
            return spelled.get(token["then"]) or _PYTHON_WORDS.get(word, word)
        return token["open"] or ("}}" if token["more"] is None else "}},")

    listed = text.strip() if text.lstrip().startswith("[") else f"[{text}]"
    return read_json(_PYTHON_TOKEN.sub(as_json, listed))


def read_gemma(text: str, _: Sequence[Tool]) -> list[ToolCall]:
    """`call:read{path:<|"|>a.txt<|"|>}`"""

    def as_json(token: re.Match[str]) -> str:
        if token["json"]:
            return token["json"]
        if token["key"]:
            return f"{json.dumps(token['key'])}:"
        return "null" if token["string"] is None else json.dumps(token["string"])

    if not (call := re.fullmatch(r"\s*+call:([^\s{]++)(.*)", text, re.DOTALL)):
        return []
    arguments = json_or_text(_GEMMA_TOKEN.sub(as_json, call[2]))
    return [ToolCall(call[1], arguments)] if isinstance(arguments, dict) else []


def json_arguments(call: str) -> Reader:
    """A reader of calls in a row, whose pattern has the groups `name` and `arguments`."""
    pattern = _padded(call)

    def read(text: str, _: Sequence[Tool]) -> list[ToolCall]:
        found = [(m["name"], json_or_text(m["arguments"])) for m in _in_a_row(pattern, text) or ()]
        whole = all(isinstance(arguments, dict) for _, arguments in found)
        return [ToolCall(*each) for each in found] if whole else []

    return read


def tagged_arguments(call: str, argument: str) -> Reader:
    """A reader of calls whose arguments have their own tags, with the groups `key` and `value`."""
    call_pattern, argument_pattern = _padded(call), _padded(argument)

    def read(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        calls = []
        for found in _in_a_row(call_pattern, text) or ():
            if (arguments := _in_a_row(argument_pattern, found["arguments"])) is None:
                return []
            root = schemas.get(found["name"]) or {}
            typed = {each["key"]: _typed(each, _types(root, each["key"])) for each in arguments}
            calls.append(ToolCall(found["name"], typed))
        return calls

    return read


def by_response_template(template: dict[str, Any]) -> Reader:
    """A reader for a model whose tokenizer describes its replies to transformers' parser."""

    def read(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
        from transformers.utils.chat_parsing import parse_response

        with suppress(ValueError, KeyError, TypeError, RecursionError):
            message = parse_response(text, template, prefix="", tools=[*tools])
            return read_json(json.dumps([call["function"] for call in message["tool_calls"]]))
        return []

    return read


def _padded(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\s*+(?:{pattern})\s*+", re.DOTALL)


def _in_a_row(pattern: re.Pattern[str], text: str) -> list[re.Match[str]] | None:
    """The pattern's matches, one after another. None if the text holds anything else."""
    found, at, end = [], 0, len(text.rstrip())
    while at < end:
        if not (match := pattern.match(text, at)):
            return None
        found.append(match)
        at = match.end()
    return found


def _types(root: Any, key: str) -> set[str]:
    """The types that a tool's parameter may have. One that is not described is text."""
    # Only a forced call's schema was checked.
    with suppress(InputError, RecursionError, TypeError, AttributeError):
        described = (part for each in branches(root, root) for part in _describing(each, key))
        found = {each["type"] for part in described for each in branches(part, root)}
        if found <= {*LOOKS, "string"}:
            return found
    return {*LOOKS, "string"}


def _describing(branch: Schema, key: str) -> list[Any]:
    if key in branch.get("properties", {}):
        return [branch["properties"][key]]
    others = [*branch.get("patternProperties", {}).values(), branch.get("additionalProperties")]
    return [each for each in others if isinstance(each, dict)]


def _typed(argument: re.Match[str], types: set[str]) -> Any:
    """The argument's value, by its types: between tags, "12" looks like 12 but for DeepSeek."""
    value, stated = argument["value"], argument.groupdict().get("string")
    fits_another = any(re.fullmatch(LOOKS[each], value) for each in types - {"string"})
    if stated == "true" or not (stated or fits_another or (types and "string" not in types)):
        return value
    with suppress(ValueError):
        return parse_json(value)
    calls = read_python(f"f(value={value})", ())
    return calls[0].arguments["value"] if [len(c.arguments) for c in calls] == [1] else value


def _json_escape(found: re.Match[str]) -> str:
    return json.dumps(found[1].replace("\\'", "'"))[1:-1] if found[1] else found[0]
