"""A held-out row's task, prompt and replies as text, cut to what one record may hold."""

import json
from collections.abc import Sequence
from typing import Any

from rollstream.schemas.conversations import Message
from rollstream.schemas.held_out import TextMessage
from rollstream.schemas.records import Task

MAX_TASK_CHARS = 100_000
MAX_PROMPT_CHARS = 200_000
MAX_REPLY_CHARS = 700_000
"""Of all of a row's replies together."""
_MAX_MESSAGES = 1000
_LEAST_CHARS = 100


def shown_task(task: Task) -> Task:
    """The task, with its longest fields cut if it is too large, as images make it."""
    texts = {name: _as_text(value) for name, value in task.row.items()}
    limit = _limit(list(texts.values()), MAX_TASK_CHARS)
    cut = {name: _cut(text, limit) for name, text in texts.items() if len(text) > limit}
    return task.model_copy(update={"row": task.row | cut})


def shown_prompt(messages: Sequence[Message]) -> list[TextMessage]:
    return _shown(messages, MAX_PROMPT_CHARS)


def shown_reply(messages: Sequence[Message], replies: int) -> list[TextMessage]:
    """One of so many replies."""
    return _shown(messages, MAX_REPLY_CHARS // replies)


def _shown(messages: Sequence[Message], room: int) -> list[TextMessage]:
    half = max(1, min(_MAX_MESSAGES, room // _LEAST_CHARS) // 2)
    if (extra := len(messages) - 2 * half) > 0:
        mark = {"role": "note", "content": f"[{extra:,} messages cut]"}
        messages = [*messages[:half], mark, *messages[-half:]]
    texts = list(map(_text_of, messages))
    limit = _limit(texts, room)
    return [
        TextMessage(role=_cut(_as_text(each.get("role")), _LEAST_CHARS), content=_cut(text, limit))
        for each, text in zip(messages, texts, strict=True)
    ]


def _text_of(message: Message) -> str:
    """Its reasoning, text and calls. An agent's own transcript may hold anything."""
    thought, calls = message.get("reasoning_content"), message.get("tool_calls") or []
    parts = [thought and f"({_as_text(thought)})", message.get("content")]
    for call in calls if isinstance(calls, list) else [calls]:
        parts.append(call.get("function", call) if isinstance(call, dict) else call)
    return " ".join(_as_text(each) for each in parts if each not in (None, ""))


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()  # JSON cannot hold half a surrogate pair


def _limit(texts: list[str], room: int) -> int:
    """The length at which to cut the longest texts, so that all of them fit."""
    lengths = sorted(map(len, texts))
    for index, length in enumerate(lengths):
        if length > (share := room // (len(lengths) - index)):
            return max(share, _LEAST_CHARS)
        room -= length
    return max([_LEAST_CHARS, *lengths])


def _cut(text: str, limit: int) -> str:
    """Takes out the middle, since a reply's answer is at its end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters cut] {text[-half:]}"
