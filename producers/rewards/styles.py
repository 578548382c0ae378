"""Tells from its signature which library a reward function was written for, and adapts it.

Every child process imports this, so it stays clear of pydantic and NumPy.
"""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rollstream.producers.rewards import foreign
from rollstream.producers.rewards.foreign import NO_OPINION, Context, RewardCall, Style
from rollstream.producers.user_code.loading import REWARD, CallProblem, Loaded, is_async, returned
from rollstream.producers.user_code.parameters import Parameters
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import Function, check_signature, import_named

_TRL = ("prompts", "completions", "completion_ids")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)


def load_reward(name: str) -> Loaded:
    """One function, or a list of them as in TRL's `reward_funcs`."""
    found = import_named(name, REWARD, lambda each: callable(each) or _lists_functions(each))
    functions = [found] if callable(found) else list(found)
    styles = [_checked_style(function, name) for function in functions]
    if callable(found) and styles == [foreign.ours]:
        return Loaded(found)

    def in_turn(row: dict[str, Any], transcript: list[Any], context: Context) -> object:
        calls = [
            style(each, row, transcript, context)
            for style, each in zip(styles, parameters, strict=True)
        ]
        return _run(functions, calls, _alone if callable(found) else _summed)

    async def together(*arguments: Any) -> object:
        result = in_turn(*arguments)
        return await result if inspect.isawaitable(result) else result

    parameters = list(map(Parameters, functions))
    return Loaded(together if all(map(is_async, functions)) else in_turn, foreign=True)


def style_of(parameters: Parameters) -> Style:
    names, first, third = parameters.named, parameters.positional[:1], parameters.positional[2:3]
    areal = parameters.take(4, only=False)
    if parameters.take(2):
        # It could be ours. It is, unless the other library could call it too, and names its start.
        if areal and first in (["prompt"], ["prompts"]) and third == ["prompt_ids"]:
            return foreign.areal
        if first and first[0] in _VERL and "solution_str" in names and parameters.take(0, _VERL):
            return foreign.verl
        plural = first and first[0] in _VERL_BATCH and "solution_strs" in names
        if plural and parameters.take(0, _VERL_BATCH):
            return foreign.verl_batch
        return foreign.trl if first and first[0] in _TRL and parameters.rest else foreign.ours
    if "solution_str" in names:
        return foreign.verl
    if "solution_strs" in names:
        return foreign.verl_batch
    if areal and (first == ["prompt"] or third == ["prompt_ids"]):
        return foreign.areal
    if names.keys() & set(_TRL):
        return foreign.trl
    return foreign.areal if len(parameters.positional) >= 4 and parameters.rest else foreign.ours


def _lists_functions(found: object) -> bool:
    return isinstance(found, list | tuple) and bool(found) and all(map(callable, found))


def _checked_style(function: Function, name: str) -> Style:
    parameters = Parameters(function)
    style = style_of(parameters)
    if style is foreign.ours:
        try:
            check_signature(function, name, REWARD)
        except InputError as error:
            raise InputError(f"{error}; nor is that TRL's, verl's or AReaL's form") from None
    if style is foreign.trl and "trainer_state" in parameters.required:
        raise InputError(f"the reward {name} needs TRL's trainer_state, which no worker has")
    return style


Combine = Callable[[Sequence[Function], list[object]], object]


def _run(functions: Sequence[Function], calls: list[RewardCall], combine: Combine) -> object:
    """Awaitable only if a function's result is, so that the others run outside any event loop."""
    results = [
        f(*call.arguments, **call.keywords) for f, call in zip(functions, calls, strict=True)
    ]

    def read(results: list[Any]) -> object:
        return combine(functions, [c.read(r) for c, r in zip(calls, results, strict=True)])

    async def finish() -> object:
        return read([await each if isinstance(each, Awaitable) else each for each in results])

    return finish() if any(isinstance(each, Awaitable) for each in results) else read(results)


def _alone(_: Sequence[Function], scores: list[object]) -> object:
    if scores[0] is NO_OPINION:
        raise CallProblem("returned [None] or [nan], so this reply has no score")
    return scores[0]


def _summed(functions: Sequence[Function], scores: list[object]) -> object:
    """Each function's score is a part, under its name."""
    parts: dict[str, float] = {}
    for number, (function, score) in enumerate(zip(functions, scores, strict=True), start=1):
        if score is NO_OPINION:
            continue
        name, outcome = getattr(function, "__name__", "function"), returned(score)
        if "error" in outcome:
            raise CallProblem(f"lists {name}, which {outcome['error']}")
        value = outcome["value"]
        total = value.get("reward", sum(value.values())) if isinstance(value, dict) else value
        parts[f"{name}_{number}" if name in (*parts, "reward") else name] = total
    if not parts:
        raise CallProblem("got [None] from each of its functions, so this reply has no score")
    return parts
