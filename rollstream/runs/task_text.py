"""A task's identity, and its row as text for a person."""

import hashlib
import json
import unicodedata
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from rollstream.data.prompts import prompt_if_any
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Segment, Trajectory

TITLE_CHARS = 200
MAX_TEXT_CHARS = 100_000
"""So much of a task is shown and searched."""
_SPEAKER_AND_TEXT = (("role", "content"), ("from", "value"))


def task_id(task: Task) -> str:
    """A hash of its set and row, which holds when the file is renamed or its rows are moved."""
    return _digest(json.dumps([task.dataset, task.row], sort_keys=True).encode())


def prompt_of(trajectory: Trajectory) -> list[Segment]:
    """The segments before its first reply."""
    first, *others = trajectory.segments
    return [first, *takewhile(lambda each: each.logprobs is None and not each.forced, others)]


def prompt_id(prompt: list[Segment]) -> str:
    images = "".join(image.digest for each in prompt for image in each.images or ())
    tokens = b"".join(each.tokens.astype("<i4").tobytes() for each in prompt)
    return _digest(tokens + images.encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def fold(text: str) -> str:
    """The text as a search compares it: whatever its case, its accents' encoding or its spacing."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(storable(folded).replace("\0", " ").split())


def storable(text: str) -> str:
    """The text less any half of a surrogate pair, which JSON can hold and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def task_text(row: dict[str, Any]) -> str:
    """One field below the other, with nothing quoted or escaped."""
    text = storable("\n".join(_lines(row, "")))
    if (more := len(text) - MAX_TEXT_CHARS) > 0:
        return f"{text[:MAX_TEXT_CHARS]}\n[{more:,} more characters are left out]"
    return text


def task_title(task: Task, settings: DataSettings) -> str:
    """One line: what the user asks, or else how the row begins."""
    asked = [m["content"] for m in prompt_if_any(task, settings) or () if m["role"] == "user"]
    line = " ".join(storable(asked[-1] if asked else "").split())
    line = line or " ".join(task_text(task.row).split())
    return line if len(line) <= TITLE_CHARS else f"{line[: TITLE_CHARS - 1]}…"


def prompt_title(text: str) -> str:
    """One line. It is the prompt's end, since prompts tend to begin alike."""
    line = " ".join(text.split())
    return line if len(line) <= TITLE_CHARS else f"…{line[1 - TITLE_CHARS :]}"


def _lines(value: object, indent: str) -> Iterator[str]:
    for label, inner in _labelled(value):
        if isinstance(inner, dict | list) and inner:
            yield f"{indent}{label}"
            yield from _lines(inner, f"{indent}  ")
        else:
            yield f"{indent}{label} {inner if isinstance(inner, str) else json.dumps(inner)}"


def _labelled(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"{name}:", inner) for name, inner in value.items())
    elif isinstance(value, list):
        yield from map(_item, value)


def _item(item: object) -> tuple[str, object]:
    """An item of a list. A plain message goes under its speaker."""
    for speaker, text in _SPEAKER_AND_TEXT:
        if isinstance(item, dict) and item.keys() == {speaker, text}:
            return f"{item[speaker]}:", item[text]
    return "-", item
