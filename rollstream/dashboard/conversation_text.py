"""A recorded turn as a person reads it: its new messages, its reply, and where it branches."""

import json
from collections.abc import Iterator
from typing import Any

from rollstream.images.markers import MARKER
from rollstream.schemas.conversations import Message, Turn


def readable(turn: Turn, number: int, parent: dict[str, Any] | None) -> dict[str, Any]:
    """The turn, ready for JSON. `parent` is what this gave for the turn that it continues."""
    messages, shared = list(map(_message, turn.messages)), turn.shared_messages
    # Most clients send a reply back without its reasoning, which is no branch.
    echo = [parent["reply"] | {"reasoning": ""}] if parent else []
    if parent and shared == parent["length"] - 1 and messages[:1] == echo:
        messages, shared = messages[1:], shared + 1
    versions = {each.version for each in turn.segments if each.version is not None}
    return {
        "id": turn.id,
        "number": number,
        "time": turn.time,
        "role": turn.role,
        "versions": sorted(versions),
        "forwarded": turn.forwarded,
        "cut": turn.finish == "length",
        "length": turn.shared_messages + len(turn.messages) + 1,
        "follows": parent["number"] if parent and shared == parent["length"] else None,
        "branch": _branch(number, parent, shared, bool(messages)),
        "tools": None if turn.tools is None else list(map(_call_or_tool, turn.tools)),
        "messages": messages,
        "reply": _message(turn.reply),
    }


def searchable(turn: dict[str, Any]) -> str:
    """What was said in a turn that `readable` gave, in the form in which it is searched."""
    return "\n".join(_texts([*turn["messages"], turn["reply"]])).casefold()


def _texts(messages: list[dict[str, Any]]) -> Iterator[str]:
    for message in messages:
        yield from (message["reasoning"], message["content"])
        for call in message["calls"]:
            yield call["name"]
            yield from _leaves(call["details"])


def _leaves(value: object) -> Iterator[str]:
    """Each key and value as it was meant, without JSON's escapes."""
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), dict):
            waiting += [*each, *each.values()]
        elif isinstance(each, list):
            waiting += each
        else:
            yield each if isinstance(each, str) else json.dumps(each)


def _branch(number: int, parent: dict[str, Any] | None, shared: int, adds: bool) -> str | None:
    if parent is None or not shared:
        return "A new history, with none of the messages above" if number else None
    earlier = f"turn {parent['number'] + 1}"
    if shared == parent["length"]:
        return None if parent["number"] == number - 1 else f"A branch after {earlier}"
    if shared == parent["length"] - 1 and not adds:
        return f"Another reply to the prompt of {earlier}"
    return f"A branch: it keeps the first {shared} of the {parent['length']} messages of {earlier}"


def _message(message: Message) -> dict[str, Any]:
    return {
        "role": message.get("role"),
        "name": message.get("name"),
        "reasoning": message.get("reasoning_content") or "",
        "content": MARKER.sub("[an image, not shown]", message.get("content") or ""),
        "calls": list(map(_call_or_tool, message.get("tool_calls") or ())),
    }


def _call_or_tool(given: dict[str, Any]) -> dict[str, Any]:
    rest = dict(given.get("function", {}))
    return {"name": str(rest.pop("name", "")), "details": rest.get("arguments", rest)}
