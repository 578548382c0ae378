"""Rewrites of a conversation for a template that would refuse or drop one of its messages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from rollstream.schemas.conversations import Message, Tool


@dataclass(frozen=True)
class TemplateInput:
    messages: list[Message]
    tools: Sequence[Tool] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    opening: bool = True
    """Adds the beginning of the assistant's next turn."""


Rewrite = Callable[[TemplateInput], TemplateInput]


def of_messages(rewrite: Callable[[list[Message]], list[Message]]) -> Rewrite:
    return lambda given: replace(given, messages=rewrite(given.messages))


def of_each_message(rewrite: Callable[[Message], Message]) -> Rewrite:
    return of_messages(lambda messages: list(map(rewrite, messages)))


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def joining(*roles: str) -> Rewrite:
    """Makes one message of any two in a row that have these roles."""

    def join(messages: list[Message]) -> list[Message]:
        runs: list[list[Message]] = []
        for message in messages:
            run: list[Message] = runs[-1] if runs else [{"role": None}]
            if (run[0]["role"], message["role"]) == roles and not run[-1].get("tool_calls"):
                run.append(message)
            else:
                runs.append([message])
        return [
            run[-1] | run[0] | {"content": paragraphs(*(each["content"] for each in run))}
            for run in runs
        ]

    return of_messages(join)


@of_messages
def one_system_message_first(messages: list[Message]) -> list[Message]:
    """Joins the leading system and developer messages into one, as every template expects."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    lead = list(takewhile(lambda message: message["role"] == "system", messages))
    system = {key: value for each in lead for key, value in each.items()}  # such as Phi-4's tools
    system["content"] = "\n\n".join(each["content"] for each in lead)
    return [system] * bool(lead) + messages[len(lead) :]


@of_messages
def later_system_as_user(messages: list[Message]) -> list[Message]:
    return [
        each | {"role": "user"} if number and each["role"] == "system" else each
        for number, each in enumerate(messages)
    ]


@of_messages
def system_into_user(messages: list[Message]) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    asked = rest.pop(0)["content"] if rest and rest[0]["role"] == "user" else None
    return [{"role": "user", "content": paragraphs(system["content"], asked)}, *rest]


def lone_system_as_user(given: TemplateInput) -> TemplateInput:
    return given if len(given.messages) > 1 else system_into_user(given)


@of_messages
def user_speaks_first(messages: list[Message]) -> list[Message]:
    at = int(bool(messages) and messages[0]["role"] == "system")
    greets = messages[at:] and messages[at]["role"] == "assistant"
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]] if greets else messages


@of_each_message
def text_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def reasoning_as(key: str) -> Rewrite:
    def add(message: Message) -> Message:
        thought = message.get("reasoning_content")
        return message | {key: thought} if thought else message

    return of_each_message(add)


def thinking_as_switch(given: TemplateInput) -> TemplateInput:
    """Gives `enable_thinking` DeepSeek's name for it too."""
    if "enable_thinking" not in given.variables:
        return given
    switch = {"thinking": given.variables["enable_thinking"]}
    return replace(given, variables={**switch, **given.variables})
