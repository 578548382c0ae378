"""Brings messages and tools, however a data set spells them, into the form that templates take.

Errors are worded to follow a field's name.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from rollstream.data.arrow_rows import without_nulls
from rollstream.data.columns import Row
from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
TRANSCRIPT_MARKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_TRANSCRIPT_START = re.compile(r"\s*\n\nHuman:|Human:.*\n\nAssistant:", re.DOTALL)
_TEXT_PARTS = ("text", "input_text", "output_text")

T = TypeVar("T")


def field(row: Row, name: str, read: Callable[[Any], T]) -> T:
    try:
        return read(row.get(name))
    except InputError as error:
        raise InputError(f"the field {name!r} {error}") from None


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def as_text(value: object) -> str:
    """A spreadsheet or a script may have saved the answer 4 as a number."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise InputError(f"must be text, not {one_line(value, 60)}")


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and bool(_TRANSCRIPT_START.match(value))


def transcript_messages(text: str) -> list[Message]:
    """Takes hh-rlhf's `\\n\\nHuman: ...\\n\\nAssistant: ...` apart."""
    _, *parts = TRANSCRIPT_MARKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [said(ROLES[speaker.lower()], words.removeprefix(" ")) for speaker, words in turns]


def as_messages(value: object) -> list[Message]:
    """Returns copies, which the caller may change."""
    value = _parsed(value)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise InputError("must be a list of messages")
    return [_message(_parsed(each), number) for number, each in enumerate(value, start=1)]


def as_tools(value: object) -> list[Tool]:
    if not (value := _parsed(value)):
        return []
    if not isinstance(value, list):
        raise InputError("must be a list of tools, or that list as JSON text")
    # Padding is dropped, also from a file that was exported from Arrow. These nulls are a schema's.
    tools = [without_nulls(_parsed(each), but=("default", "const")) for each in value]
    for number, tool in enumerate(tools, start=1):
        if (function := _function_of(tool)) is None:
            raise InputError(f"has a tool (number {number}) without a name")
        function = {key: each for key, each in function.items() if key != "type"}
        if "parameters" in function:
            function["parameters"] = _parsed(function["parameters"])
        tools[number - 1] = {"type": "function", "function": function}
    return tools


def link_calls(messages: list[Message], tools: list[Tool]) -> None:
    """Gives calls and their results the ids that some templates insist on."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    count, unanswered = 0, []
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral's takes nine characters
                _drop_padded_arguments(call["function"], schemas.get(call["function"]["name"]))
            unanswered = [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            answered = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [each for each in unanswered if each != answered]


def _drop_padded_arguments(function: dict[str, Any], schema: object) -> None:
    """A null that the tool has no parameter for is another tool's argument."""
    arguments = function["arguments"]
    own = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(own, dict) and isinstance(arguments, dict):
        function["arguments"] = {k: v for k, v in arguments.items() if v is not None or k in own}


def _message(given: object, number: int) -> Message:
    # Table formats pad every message with the others' keys, and a template would render those.
    items = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in items if value is not None}
    if "role" not in message and isinstance(message.get("from"), str) and "value" in message:
        speaker, words = message.pop("from").lower(), message.pop("value")
        message = said(ROLES.get(speaker, speaker), words) | message
    if message.get("role") == "function_call":
        message |= said("assistant", "") | {"tool_calls": message.get("content")}
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = _parsed(calls)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(_parsed(call), number) for call in calls]
    content = message.get("content", "" if message.get("role") == "assistant" else None)
    if message.get("role") == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content = "\n".join(_text_of(part, number) for part in content)
    elif type(content) in (int, float):
        content = str(content)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise InputError(f'has a message (number {number}) without text in "role" and "content"')
    return message | {"content": content}


def _text_of(part: object, number: int) -> str:
    is_text = isinstance(part, dict) and part.get("type") in _TEXT_PARTS
    text = part.get("text") if is_text and isinstance(part, dict) else part
    if not isinstance(text, str):
        raise InputError(
            f"has a message (number {number}) with a part that is not text: {one_line(part, 60)}"
        )
    return text


def _call(call: Any, number: int) -> dict[str, Any]:
    if (function := _function_of(call)) is None:
        raise InputError(
            f"has a message (number {number}) with a tool call that is not a JSON object with "
            f"a name: {one_line(call, 100)}"
        )
    # As in the gateway, arguments that are no object stay as they were written.
    written = function.get("arguments") or {}
    arguments = parsed if isinstance(parsed := _parsed(written), dict) else written
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _function_of(holder: object) -> dict[str, Any] | None:
    """ShareGPT leaves out the wrapper that OpenAI has around a tool and around a call."""
    function = holder.get("function") or holder if isinstance(holder, dict) else None
    named = isinstance(function, dict) and isinstance(function.get("name"), str)
    return function if named else None


def _parsed(value: object) -> Any:
    """Nested values are often stored as JSON text, to keep Arrow from padding them."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
