"""Loads a reward function, and adapts one that was written for TRL, verl or AReaL.

Child processes import this, so it stays clear of pydantic and NumPy.
"""

import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from rollstream.producers.user_code.functions import (
    REWARD,
    CallProblem,
    Loaded,
    Parameters,
    as_number,
    is_async,
    returned,
    show,
)
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.user_functions import Function, check_signature, import_named

_TRL = ("prompts", "completions", "completion_ids")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)
Row = dict[str, Any]
Messages = list[dict[str, Any]]

NO_OPINION = object()
"""TRL's None or NaN: the function does not apply to this row."""


class Context(TypedDict):
    """What those libraries pass that neither the row nor the transcript tells."""

    prompt_length: int
    """In messages."""
    conversational: bool
    dataset: str | None
    prompt_text: str | None
    prompt_ids: list[int] | None
    completion_ids: list[int] | None


class RewardCall(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    read: Callable[[Any], object] = lambda result: result


Style = Callable[[Parameters, Row, Messages, Context], RewardCall]


def load_reward(name: str) -> Loaded:
    """Imports one function, or a list of them as in TRL's `reward_funcs`, and adapts it."""
    found = import_named(name, REWARD, lambda each: callable(each) or _lists_functions(each))
    functions = [found] if callable(found) else list(found)
    styles = [_checked_style(function, name) for function in functions]
    if callable(found) and styles == [ours]:
        return Loaded(found)

    parameters = list(map(Parameters, functions))

    def in_turn(row: Row, transcript: Messages, context: Context) -> object:
        """Is awaitable only if a result is, so that other functions run outside any event loop."""
        pairs = zip(styles, parameters, strict=True)
        calls = [style(each, row, transcript, context) for style, each in pairs]
        results = [f(*c.arguments, **c.keywords) for f, c in zip(functions, calls, strict=True)]

        def read(results: list[Any]) -> object:
            scores = [call.read(result) for call, result in zip(calls, results, strict=True)]
            return _alone(scores[0]) if callable(found) else _summed(functions, scores)

        async def finish() -> object:
            return read([await each if isinstance(each, Awaitable) else each for each in results])

        return finish() if any(isinstance(each, Awaitable) for each in results) else read(results)

    async def together(*arguments: Any) -> object:
        result = in_turn(*arguments)
        return await result if inspect.isawaitable(result) else result

    return Loaded(together if all(map(is_async, functions)) else in_turn, foreign=True)


def style_of(parameters: Parameters) -> Style:
    names, first, third = parameters.named, parameters.positional[:1], parameters.positional[2:3]
    takes_four = parameters.take(4, only=False)
    if parameters.take(2):
        # It could be ours. It is, unless the other library could call it too, and names its start.
        if takes_four and first in (["prompt"], ["prompts"]) and third == ["prompt_ids"]:
            return areal
        if first and first[0] in _VERL and "solution_str" in names and parameters.take(0, _VERL):
            return verl
        plural = first and first[0] in _VERL_BATCH and "solution_strs" in names
        if plural and parameters.take(0, _VERL_BATCH):
            return verl_batch
        return trl if first and first[0] in _TRL and parameters.rest else ours
    if "solution_str" in names:
        return verl
    if "solution_strs" in names:
        return verl_batch
    if takes_four and (first == ["prompt"] or third == ["prompt_ids"]):
        return areal
    if names.keys() & set(_TRL):
        return trl
    return areal if len(parameters.positional) >= 4 and parameters.rest else ours


def _lists_functions(found: object) -> bool:
    return isinstance(found, list | tuple) and bool(found) and all(map(callable, found))


def _checked_style(function: Function, name: str) -> Style:
    parameters = Parameters(function)
    style = style_of(parameters)
    if style is ours:
        try:
            check_signature(function, name, REWARD)
        except InputError as error:
            raise InputError(f"{error}; nor is that TRL's, verl's or AReaL's form") from None
    if style is trl and "trainer_state" in parameters.required:
        raise InputError(f"the reward {name} needs TRL's trainer_state, which no worker has")
    return style


def _alone(score: object) -> object:
    if score is NO_OPINION:
        raise CallProblem("returned [None] or [nan], so this reply has no score")
    return score


def _summed(functions: Sequence[Function], scores: list[object]) -> object:
    """Makes each function's score a part, under its name."""
    parts: dict[str, float] = {}
    for number, (function, score) in enumerate(zip(functions, scores, strict=True), start=1):
        if score is NO_OPINION:
            continue
        name, outcome = _name_of(function), returned(score)
        if "error" in outcome:
            raise CallProblem(f"lists {name}, which {outcome['error']}")
        value = outcome["value"]
        total = value.get("reward", sum(value.values())) if isinstance(value, dict) else value
        parts[f"{name}_{number}" if name in (*parts, "reward") else name] = total
    if not parts:
        raise CallProblem("got [None] from each of its functions, so this reply has no score")
    return parts


def ours(_: Parameters, row: Row, transcript: Messages, context: Context) -> RewardCall:
    return RewardCall((row, transcript), {})


def trl(parameters: Parameters, row: Row, transcript: Messages, context: Context) -> RewardCall:
    """Calls with a batch of one. What the function gives to `log_metric` becomes named parts."""
    prompt, completion = _split(transcript, context)
    as_messages = _wants_messages(parameters, context)
    metrics: dict[str, object] = {}
    keywords = {name: [value] for name, value in row.items() if name != "prompt"} | {
        "prompts": [prompt if as_messages else _text(prompt[-1:])],
        "completions": [completion if as_messages else _text(completion)],
        "completion_ids": [context["completion_ids"]],
        "log_metric": lambda name, value: metrics.update({name: value}),
        "log_extra": lambda column, values: None,
    }

    def read(result: Any) -> object:
        score = _only_item(result, "TRL")
        if score is None or (isinstance(score, float) and math.isnan(score)):
            return NO_OPINION
        return _with_extras(score, metrics) if metrics else score

    return RewardCall((), _fitted(parameters, keywords), read)


def verl(parameters: Parameters, row: Row, transcript: Messages, context: Context) -> RewardCall:
    keywords = _verl_keywords(parameters, row, transcript, context)
    return RewardCall((), _fitted(parameters, keywords), _verl_score)


def verl_batch(
    parameters: Parameters, row: Row, transcript: Messages, context: Context
) -> RewardCall:
    keywords = _verl_keywords(parameters, row, transcript, context)
    lists = {f"{name}s": [each] for name, each in keywords.items()}
    return RewardCall(
        (), _fitted(parameters, lists), lambda got: _verl_score(_only_item(got, "verl"))
    )


def areal(parameters: Parameters, row: Row, transcript: Messages, context: Context) -> RewardCall:
    prompt, completion = _split(transcript, context)
    arguments = (
        context["prompt_text"] or _text(prompt),
        _text(completion),
        context["prompt_ids"],
        context["completion_ids"],
    )
    given = parameters.positional[:4]
    data = {
        name: value for name, value in ({"messages": prompt} | row).items() if name not in given
    }
    return RewardCall(arguments, _fitted(parameters, data, given))


def _split(transcript: Messages, context: Context) -> tuple[Messages, Messages]:
    return transcript[: context["prompt_length"]], transcript[context["prompt_length"] :]


def _text(messages: Messages) -> str:
    return "\n".join(message.get("content") or "" for message in messages)


def _wants_messages(parameters: Parameters, context: Context) -> bool:
    """Whether it takes messages or text: by its type hint, or else by the data, as in TRL."""
    completions = parameters.named.get("completions")
    hint = str(completions.annotation).lower() if completions else ""
    messages, text = "[dict" in hint.replace("typing.", ""), "list[str]" in hint
    return context["conversational"] if messages == text else messages


def _fitted(parameters: Parameters, keywords: Row, given: list[str] | None = None) -> Row:
    for name in parameters.required:
        if name not in keywords and name not in (given or ()):
            offered = one_line(", ".join(keywords))
            raise CallProblem(
                f"takes {name!r}, which is no field of the row; it is given {offered}"
            )
    return parameters.accepted(keywords)


def _only_item(result: Any, library: str) -> Any:
    items = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(items, list | tuple) or len(items) != 1:
        raise CallProblem(
            f"has the parameters of a reward for {library}, so it must return a list with a score "
            f"for its one completion, but returned {show(result)}"
        )
    return items[0]


def _verl_keywords(parameters: Parameters, row: Row, transcript: Messages, context: Context) -> Row:
    nested = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
    places = ((nested, "ground_truth"), (row, "ground_truth"), (row, "answer"))
    truths = [place[name] for place, name in places if name in place]
    if not truths and parameters.named.keys() & {"ground_truth", "ground_truths"}:
        raise CallProblem("needs reward_model.ground_truth, ground_truth or answer in the row")
    extra = row.get("extra_info") or {}
    added = {"num_turns": len(transcript), "rollout_reward_scores": {}}
    return {
        "data_source": row.get("data_source", context["dataset"]),
        "solution_str": _text(_split(transcript, context)[1]),
        "ground_truth": truths[0] if truths else None,
        "extra_info": added | extra if isinstance(extra, dict) else extra,
    }


def _verl_score(result: Any) -> object:
    if not isinstance(result, Mapping):
        return result
    if "score" not in result:
        raise CallProblem(f"returned {show(result)}, which lacks verl's key 'score'")
    return _with_extras(result["score"], {k: v for k, v in result.items() if k != "score"})


def _with_extras(score: object, extras: Mapping[Any, object]) -> dict[str, object]:
    """The score with its extras as parts. They are only for show, so non-numbers are left out."""
    numbers = {str(name): as_number(value) for name, value in extras.items()}
    finite = {name: n for name, n in numbers.items() if n is not None and math.isfinite(n)}
    return {**finite, "reward": score}


def _name_of(function: Function) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__name__", type(inner).__name__))
