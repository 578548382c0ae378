"""Brings messages and tools, however a data set spells them, into the form that templates take.

Errors are worded to follow a field's name.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from rollstream.data.arrow import without_nulls
from rollstream.data.columns import Row
from rollstream.data.labels import FLAGS_KEY, flags_of_part, gather_flags
from rollstream.data.media import kind_of_part, why_not_loaded
from rollstream.images.markers import MARKER, PLACE
from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.errors import InputError, one_line

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    "tool_response": "tool",
}
REASONING = ("reasoning_content", "reasoning", "thinking", "reasoning_text", "thought")
TRANSCRIPT_MARKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_TRANSCRIPT_START = re.compile(r"\s*\n\nHuman:|Human:.*\n\nAssistant:", re.DOTALL)
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_CALL_ROLES = ("function_call", "tool_call")
_ARGUMENTS = ("arguments", "parameters", "input", "args")

T = TypeVar("T")


def field(row: Row, name: str, read: Callable[[Any], T]) -> T:
    try:
        return read(row.get(name))
    except InputError as error:
        raise InputError(f"the field {name!r} {error}") from None


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def as_line(message: Message) -> str:
    """The role, reasoning, text and calls of a message, for a person."""
    thought = f"({message['reasoning_content']}) " if message.get("reasoning_content") else ""
    return f"{message['role']}: {thought}{text_and_calls(message)}"


def text_and_calls(message: Message) -> str:
    calls = [
        json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
    ]
    return " ".join(filter(None, [MARKER.sub(PLACE, message["content"] or ""), *calls]))


def as_text(value: object) -> str:
    """The value as text. A spreadsheet or a script may have saved the answer 4 as a number."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value) if value == value else ""  # pandas writes NaN for a blank
    raise InputError(f"must be text, not {one_line(value, 60)}")


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and bool(_TRANSCRIPT_START.match(value))


def transcript_messages(text: str) -> list[Message]:
    """Takes hh-rlhf's `\\n\\nHuman: ...\\n\\nAssistant: ...` apart."""
    _, *parts = TRANSCRIPT_MARKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [said(ROLES[speaker.lower()], words.removeprefix(" ")) for speaker, words in turns]


def as_messages(value: object) -> list[Message]:
    """The value as a list of messages. They are copies, which the caller may change."""
    value = parsed(value)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise InputError("must be a list of messages")
    messages: list[Message] = []
    for number, given in enumerate(map(parsed, value), start=1):
        message = _message(given, number)
        last: Message = messages[-1] if messages else {"role": None}
        # ms-swift has a message for each call of one reply.
        joins = given.get("role") == "tool_call" and last["role"] == "assistant"
        if joins and message.get(FLAGS_KEY, last.get(FLAGS_KEY)) == last.get(FLAGS_KEY):
            last["tool_calls"] = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            messages.append(message)
    return messages


def as_tools(value: object) -> list[Tool]:
    if not (value := parsed(value)):
        return []
    if not isinstance(value, list):
        raise InputError("must be a list of tools, or that list as JSON text")
    # Padding is dropped, also from a file that was exported from Arrow. These nulls are a schema's.
    tools = [without_nulls(parsed(each), but=("default", "const")) for each in value]
    for number, tool in enumerate(tools, start=1):
        if (function := _function_of(tool)) is None:
            raise InputError(f"has a tool (number {number}) without a name")
        function = {key: each for key, each in function.items() if key != "type"}
        if "input_schema" in function:  # Anthropic's
            function.setdefault("parameters", function.pop("input_schema"))
        if "parameters" in function:
            function["parameters"] = parsed(function["parameters"])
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
    """Drops nulls that the tool has no parameter for, which are another tool's arguments."""
    arguments = function["arguments"]
    own = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(own, dict) and isinstance(arguments, dict):
        function["arguments"] = {k: v for k, v in arguments.items() if v is not None or k in own}


def _message(given: object, number: int) -> Message:
    # Table formats pad every message with the others' keys, and a template would render those.
    items = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in items if value is not None}
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message.pop("from").lower()
        message = {"role": ROLES.get(speaker, speaker)} | message
    if message.get("role") in _CALL_ROLES:
        message |= said("assistant", "") | {"tool_calls": message.get("content")}
    gather_flags(message)
    for key in ("images", "audios", "videos", "audio"):
        if message.get(key):
            raise _not_text(key, number)
    calls = parsed(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    calls = list(calls) if isinstance(calls, list) else [calls]
    spelled: Any = next(filter(None, [message.pop(key, None) for key in REASONING]), [])
    thoughts = [_text_of(p, number) for p in (spelled if isinstance(spelled, list) else [spelled])]
    is_reply = ROLES.get(str(message.get("role")).lower()) == "assistant"
    # Its text may be under a key that is not read.
    unread = any(isinstance(message[k], str | list) for k in message.keys() - {"role", "name"})
    content = message.get("content", "" if is_reply and (calls or thoughts or not unread) else None)
    if ROLES.get(str(message.get("role"))) == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        if is_reply and any(isinstance(part, str) for part in content):
            raise InputError(f"has a reply (number {number}) that is a list, where text belongs")
        content = _without_calls_and_thoughts(content, calls, thoughts, number)
    elif type(content) in (int, float):
        content = as_text(content)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise InputError(f'has a message (number {number}) without text in "role" and "content"')
    if calls:
        message["tool_calls"] = [_call(parsed(call), number) for call in calls]
    if (reasoning := "\n".join(thoughts)).strip():
        message["reasoning_content"] = reasoning
    return message | {"content": content}


def _is_data(result: object) -> bool:
    """Whether a tool's result is data, as opposed to text or a list of parts."""
    if isinstance(result, list):
        return any(isinstance(each, dict) and "type" not in each for each in result)
    return isinstance(result, dict)


def _without_calls_and_thoughts(
    parts: list[Any], calls: list[Any], thoughts: list[str], number: int
) -> str:
    """The text of the parts. The others are added to `calls` and `thoughts`."""
    texts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALL_PARTS:
            calls.append(part.get("value") or part.get(kind) or part)
        elif kind in REASONING:
            thoughts.append(_text_of(part, number))
        else:
            texts.append(_text_of(part, number))
    # LLaMA-Factory and Axolotl put nothing between parts, and OpenAI's servers a line break.
    theirs = any(isinstance(p, dict) and (p.get("value") or flags_of_part(p)) for p in parts)
    return ("" if theirs else "\n").join(texts)


def _text_of(part: object, number: int) -> str:
    text = part
    if isinstance(part, dict) and (kind := part.get("type")) in (*_TEXT_PARTS, *REASONING):
        values = (part.get(key) for key in ("text", "value", "content", kind))
        text = next((each for each in values if each is not None), None)
    if not isinstance(text, str):
        raise _not_text(part, number)
    return text


def _not_text(part: object, number: int) -> InputError:
    kind = kind_of_part(str(part.get("type") if isinstance(part, dict) else part))
    cause = why_not_loaded(kind) if kind else one_line(part, 60)
    return InputError(f"has a message (number {number}) with a part that is not text: {cause}")


def _call(call: Any, number: int) -> dict[str, Any]:
    if (function := _function_of(call)) is None:
        raise InputError(
            f"has a message (number {number}) with a tool call that is not a JSON object with "
            f"a name: {one_line(call, 100)}"
        )
    # As in the gateway, arguments that are no object stay as they were written.
    written: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
    arguments = read if isinstance(read := parsed(written), dict) else written
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _function_of(holder: object) -> dict[str, Any] | None:
    """The function in a tool or a call, with OpenAI's wrapper or, as in ShareGPT, without."""
    function = holder.get("function") or holder if isinstance(holder, dict) else None
    named = isinstance(function, dict) and isinstance(function.get("name"), str)
    return function if named and function and function["name"].strip() else None


def parsed(value: object) -> Any:
    """Parses JSON text, as nested values are often stored. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
