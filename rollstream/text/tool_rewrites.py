"""Rewrites of tools, calls and results for a template that would refuse or drop them."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from rollstream.images.markers import EDGE
from rollstream.schemas.conversations import Message
from rollstream.text.reasoning import ReasoningFormat
from rollstream.text.rewrites import (
    Rewrite,
    TemplateInput,
    of_each_message,
    of_messages,
    paragraphs,
)
from rollstream.text.tool_calls import spell_arguments
from rollstream.text.tool_formats import ToolFormat

_EXAMPLE = {"name": "its name", "arguments": {"parameter": "value"}}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def tools_in_system(form: ToolFormat, key: str | None = None) -> Rewrite:
    """Spells the tools out, with how to call one. OLMo's template has a `key` for the list."""

    def spell_out(given: TemplateInput) -> TemplateInput:
        if not given.tools:
            return given
        messages = list(given.messages)
        has_system = messages and messages[0]["role"] == "system"
        system = messages.pop(0) if has_system else {"role": "system", "content": ""}
        listed = "\n".join(_json(tool["function"]) for tool in given.tools)
        text = f"You can call these tools:\n{listed}\n\nTo call one, reply with:\n"
        if key:
            system, text = system | {key: _json(given.tools)}, "To call a function, reply with:\n"
        content = paragraphs(system["content"], text + form.write([_EXAMPLE]))
        return replace(given, messages=[system | {"content": content}, *messages], tools=())

    return spell_out


def complete_tools(given: TemplateInput) -> TemplateInput:
    """Fills in the fields of tools that the APIs let a caller leave out."""
    tools = []
    for tool in given.tools:
        function = {"name": "", "description": ""} | tool["function"]
        schema = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        tools.append(tool | {"function": function | {"parameters": schema}})
    return replace(given, tools=tools)


def calls_in_content(form: ToolFormat) -> Rewrite:
    def write(message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        written = form.write([call["function"] for call in calls]).replace(EDGE, "")
        content = "\n".join(filter(None, [message["content"], written]))
        return _without(message, "tool_calls") | {"content": content}

    return of_each_message(write)


@of_each_message
def arguments_as_text(message: Message) -> Message:
    def spelled(call: dict[str, Any]) -> dict[str, Any]:
        arguments = spell_arguments(call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(spelled, calls))} if calls else message


def _renaming_calls(name: Callable[[dict[str, Any], int], str]) -> Rewrite:
    def rename(messages: list[Message]) -> list[Message]:
        ids: dict[object, str] = {}
        renamed, count = [], 0
        for message in messages:
            if calls := message.get("tool_calls"):
                own = [call | {"id": name(call, count + n)} for n, call in enumerate(calls)]
                ids |= {old["id"]: new["id"] for old, new in zip(calls, own, strict=True)}
                message, count = message | {"tool_calls": own}, count + len(calls)
            elif (answered := message.get("tool_call_id")) in ids:
                message = message | {"tool_call_id": ids[answered]}
            renamed.append(message)
        return renamed

    return of_messages(rename)


ids_of_nine_characters = _renaming_calls(
    lambda call, _: re.sub("[^A-Za-z0-9]", "", str(call["id"]))[-9:].zfill(9)
)
ids_with_names = _renaming_calls(lambda call, n: f"functions.{call['function']['name']}:{n}")


@of_messages
def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Splits a reply with several calls, so that each call is followed by its result."""
    single: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            single.append(message)
            continue
        following = (messages[n] for n in range(at, len(messages)))
        results = list(takewhile(lambda each: each["role"] == "tool", following))
        at += len(results)
        for call in calls:
            single.append(message | {"tool_calls": [call]})
            single += [each for each in results if each.get("tool_call_id") == call["id"]]
            message = {"role": "assistant", "content": ""}
        ids = {call["id"] for call in calls}
        single += [each for each in results if each.get("tool_call_id") not in ids]
    return single


@of_messages
def text_before_calls(messages: list[Message]) -> list[Message]:
    """What a reply says beside its calls becomes a message of its own."""
    apart = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            apart.append(_without(message, "tool_calls"))
            message = _without(message, *_REASONING_KEYS) | {"content": ""}
        apart.append(message)
    return apart


@of_messages
def text_into_result(messages: list[Message]) -> list[Message]:
    """Moves a reply's text into its call's result: Mistral Nemo takes no two replies in a row."""
    return [
        each | {"content": paragraphs(before["content"], each["content"])}
        if each["role"] == "tool" and before.get("tool_calls")
        else each
        for before, each in zip([{}, *messages], messages, strict=False)
    ]


@of_each_message
def text_into_thinking(message: Message) -> Message:
    """Moves a reply's text into its reasoning: gpt-oss takes only one of them beside a call."""
    if not (message.get("tool_calls") and message.get("thinking")):
        return message
    thinking = paragraphs(message["thinking"], message["content"])
    return message | {"thinking": thinking, "content": ""}


def reasoning_in_content(form: ReasoningFormat, opening: str) -> Rewrite:
    """Writes out the reasoning of calls since the user last spoke, as newer templates do."""

    def write(messages: list[Message]) -> list[Message]:
        asked = max((n for n, each in enumerate(messages) if each["role"] == "user"), default=0)
        return [
            each | {"content": opening + form.closed(each["reasoning_content"]) + each["content"]}
            if n > asked and each.get("tool_calls") and each.get("reasoning_content")
            else each
            for n, each in enumerate(messages)
        ]

    return of_messages(write)


@of_each_message
def results_from_environment(message: Message) -> Message:
    return message | {"role": "environment"} if message["role"] == "tool" else message


@of_messages
def results_from_user(messages: list[Message]) -> list[Message]:
    plain: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            plain.append({"role": "user", "content": "\n".join(map(_tagged, run))})
        else:
            plain += run
    return plain


@of_messages
def unasked_results_from_user(messages: list[Message]) -> list[Message]:
    """Gives the user any result without a call, such as the error for an unreadable one."""
    placed, called = [], False
    for message in messages:
        if message["role"] != "tool":
            called = bool(message.get("tool_calls"))
        elif not called:
            message = {"role": "user", "content": _tagged(message)}
        placed.append(message)
    return placed


def _tagged(result: Message) -> str:
    return f"<tool_response>\n{result['content']}\n</tool_response>"


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace(EDGE, "")  # or it could name an image
