"""The user's functions that roles call, and what one did, as plain JSON.

Every child process imports this, so it stays clear of pydantic and NumPy.
"""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any, TypedDict

from rollstream.schemas.user_functions import Contract, Function, describe
from rollstream.schemas.user_input import one_line

REWARD = Contract("reward", "reward.function", ("task", "transcript"))
AGENT = Contract("agent", "agent.function", ("task", "base_url", "api_key"))
REDACTION = Contract("redaction hook", "gateway.redact", ("text",))


class Outcome(TypedDict, total=False):
    """How a call ended: one of these is set."""

    value: float | dict[str, float]
    error: str
    timed_out: bool
    nothing: bool
    """Set beside `error` if it returned None, which an agent may."""


def is_async(function: Function) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def returned(result: object) -> Outcome:
    if not isinstance(result, Mapping):
        if (number := _number(result)) is None:
            problem = f"returned {_show(result)}, not a number or a dict of numbers"
            return {"error": problem, "nothing": result is None}
        return {"value": number}
    parts: dict[str, float] = {}
    for name, value in result.items():
        if not isinstance(name, str):
            return {"error": f"returned a part whose name, {_show(name)}, is not text"}
        if (number := _number(value)) is None:
            return {"error": f"returned {_show(value)} for the part {_show(name)}, not a number"}
        parts[name] = number
    return {"value": parts}


def raised(error: BaseException) -> Outcome:
    return {"error": f"raised {describe(error)}"}


def _number(value: Any) -> float | None:
    # float() would parse text, which NumPy's strings also offer to do.
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _show(value: object) -> str:
    return one_line(reprlib.repr(value))
