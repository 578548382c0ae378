"""What a reward function gives: a score, or a failure that is never taken for a score of 0."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsInt

from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.user_code.functions import Outcome
from rollstream.schemas.errors import one_line
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import MAX_REWARD, MAX_REWARD_PARTS

MAX_PART_NAME = 256

Transcript = list[dict[str, Any]]


@dataclass(frozen=True)
class Score:
    total: float
    parts: dict[str, float]
    by_role: dict[str, float] | None = None
    """An agent's map by role. Each role then gets its own number plus `total`."""


@dataclass(frozen=True)
class Sampled:
    """What the engine was given and gave, which other libraries hand to their rewards."""

    prompt_text: str
    prompt_ids: Iterable[SupportsInt]
    completion_ids: Iterable[SupportsInt]


class RewardFailed(RolloutFailed):
    """A reward gave no score. The reason is `reward_error`, `reward_timeout` or `judge_error`."""


def checked_score(outcome: Outcome, task: Task, who: str = "the reward") -> Score:
    """The score in an outcome. Raises RewardFailed, which names `who` and the task."""
    try:
        return read_score(outcome)
    except ValueError as error:
        raise RewardFailed("reward_error", f"{who} {error}, on {task.source}") from None


def read_score(outcome: Outcome) -> Score:
    """The score in an outcome. Raises ValueError, worded to follow the function's name."""
    if "error" in outcome:
        raise ValueError(outcome["error"])
    value = outcome["value"]
    if not isinstance(value, dict):
        return Score(_in_range(value, "as its result"), {})
    if not 0 < len(value) <= MAX_REWARD_PARTS:
        raise ValueError(f"returned {len(value)} parts, not 1 to {MAX_REWARD_PARTS}")
    for name, part in value.items():
        if not 0 < len(name) <= MAX_PART_NAME or not name.isprintable():
            raise ValueError(
                f"named a part {one_line(repr(name), 40)}, "
                f"not with 1 to {MAX_PART_NAME} printable characters"
            )
        _in_range(part, f"for the part {name!r}")
    return Score(_in_range(value.get("reward", sum(value.values())), "in total"), value)


def _in_range(number: float, role: str) -> float:
    if not abs(number) <= MAX_REWARD:
        raise ValueError(f"returned {number} {role}, not a finite number within ±{MAX_REWARD:g}")
    return number
