"""The user's functions that roles call: their parameters, and what a call gave, as plain JSON.

Child processes import this, so it stays clear of pydantic and NumPy.
"""

import asyncio
import inspect
import reprlib
from collections.abc import Iterable, Mapping
from functools import cache
from inspect import Parameter
from typing import Any, NamedTuple, TypedDict

from rollstream.schemas.errors import one_line
from rollstream.schemas.user_functions import Contract, Function, describe

REWARD = Contract("reward", "reward.function", ("task", "transcript"))
AGENT = Contract("agent", "agent.function", ("task", "base_url", "api_key"))
REDACTION = Contract("redaction hook", "gateway.redact", ("text",))
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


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
    """A fault that an adapter found, worded to follow the function's name."""


_loop = cache(asyncio.new_event_loop)


def is_async(function: Function) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def awaited(result: Any) -> Any:
    """Finishes a result that is awaitable, on the one event loop that this process keeps for it."""
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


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


class Parameters:
    def __init__(self, function: Function) -> None:
        self._signature = _signature(function)
        every = self._signature.parameters.values()
        self.named = {each.name: each for each in every if each.kind not in _VARIADIC}
        self.positional = [each.name for each in every if each.kind in _POSITIONAL]
        self.required = [name for name, each in self.named.items() if each.default is each.empty]
        self.rest = next((each.name for each in every if each.kind is each.VAR_KEYWORD), None)
        """The name of its `**kwargs`."""

    def take(self, count: int, keywords: Iterable[str] = (), *, only: bool = True) -> bool:
        """Whether so many positional arguments and these keywords fit, alone or among others."""
        bind = self._signature.bind if only else self._signature.bind_partial
        try:
            bind(*range(count), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True

    def accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if self.rest or name in self.named}


def _signature(function: Function) -> inspect.Signature:
    """Looks through a decorator only if that names no parameters of its own."""
    try:
        own = inspect.signature(function, follow_wrapped=False)
        passes_on = all(each.kind in _VARIADIC for each in own.parameters.values())
        return inspect.signature(function) if passes_on else own
    except ValueError:  # compiled functions may not tell
        return inspect.Signature([Parameter("arguments", Parameter.VAR_POSITIONAL)])
