"""What a reward function gives: a score, or a failure that is never taken for a score of 0."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, SupportsInt

from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.user_code.functions import Outcome
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import RewardSettings
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import MAX_REWARD, MAX_REWARD_PARTS
from rollstream.schemas.user_input import one_line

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


class RewardRunner(Protocol):
    async def start(self) -> None:
        """Loads the function, or raises InputError."""

    async def score(
        self, task: Task, transcript: Transcript, sampled: Sampled | None = None
    ) -> Score:
        """Calls the function, or raises RewardFailed."""

    async def close(self) -> None: ...


def function_name(settings: RewardSettings) -> str:
    if settings.function is None:
        raise InputError("reward.function is not set, so there is nothing to score with")
    return settings.function


def to_score(outcome: Outcome, settings: RewardSettings, task: Task) -> Score:
    """The score of a call, or RewardFailed."""
    name = function_name(settings).rpartition("/")[2]
    if "timed_out" in outcome:
        problem = f"ran longer than reward.timeout ({settings.timeout:g} s)"
        raise RewardFailed("reward_timeout", f"the reward {name} {problem}, on {task.source}")
    try:
        return read_score(outcome)
    except ValueError as error:
        raise RewardFailed("reward_error", f"the reward {name} {error}, on {task.source}") from None


def score_of_parts(parts: dict[str, float], task: Task) -> Score:
    """The score of parts that have their total as `reward`. Raises RewardFailed."""
    try:
        return read_score({"value": parts})
    except ValueError as error:
        raise RewardFailed("reward_error", f"the reward {error}, on {task.source}") from None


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
