"""The user's functions that roles call, and what one did, as plain JSON.

Every child process imports this, so it stays clear of pydantic and NumPy.
"""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from rollstream.schemas.user_functions import Contract, Function, describe
from rollstream.schemas.user_input import one_line

REWARD = Contract("reward", "reward.function", ("task", "transcript"))
AGENT = Contract("agent", "agent.function", ("task", "base_url", "api_key"))
REDACTION = Contract("redaction hook", "gateway.redact", ("text",))


class Outcome(TypedDict, total=False):
    """How a call ended: one of the first three is set."""

    value: float | dict[str, float]
    error: str
    timed_out: bool
    nothing: bool
    """Set beside `error` if it returned None, which an agent may."""
    reason: str
    """Set beside `error` if that is a whole sentence about something else than the agent."""
    counts: dict[str, float]
    """Metrics of the episode, which are no part of its reward."""
    masked: bool
    transcript: list[dict[str, Any]]
    """What is to be scored, if that is not the agent's last call."""


class Chosen(NamedTuple):
    """What a scaffold gives in the place of a reward."""

    transcript: list[dict[str, Any]]


class Loaded(NamedTuple):
    function: Function
    foreign: bool = False
    """Written for another library. It then takes one more argument, with what that one passes."""


class CallProblem(Exception):
    """Found by an adapter, and worded to follow the function's name."""


def is_async(function: Function) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def returned(result: object) -> Outcome:
    if isinstance(result, Chosen):
        problem = "is a scaffold, and needs reward.function or a judge to score its answer"
        return {"error": problem, "nothing": True, "transcript": result.transcript}
    if not isinstance(result, Mapping):
        if (number := as_number(result)) is None:
            problem = f"returned {show(result)}, not a number or a dict of numbers"
            return {"error": problem, "nothing": result is None}
        return {"value": number}
    parts: dict[str, float] = {}
    for name, value in result.items():
        if not isinstance(name, str):
            return {"error": f"returned a part whose name, {show(name)}, is not text"}
        if (number := as_number(value)) is None:
            return {"error": f"returned {show(value)} for the part {show(name)}, not a number"}
        parts[name] = number
    return {"value": parts}


def raised(error: BaseException) -> Outcome:
    return {"error": str(error) if isinstance(error, CallProblem) else f"raised {describe(error)}"}


def as_number(value: Any) -> float | None:
    # float() would parse text, which NumPy's strings also offer to do.
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def show(value: object) -> str:
    return one_line(reprlib.repr(value))
