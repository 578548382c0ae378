"""How TRL, verl and AReaL call a reward function, and how they read its result."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from rollstream.producers.user_code.loading import CallProblem, as_number, show
from rollstream.producers.user_code.parameters import Parameters
from rollstream.schemas.user_input import one_line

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


def ours(_: Parameters, row: Row, transcript: Messages, context: Context) -> RewardCall:
    return RewardCall((row, transcript), {})


def trl(parameters: Parameters, row: Row, transcript: Messages, context: Context) -> RewardCall:
    """A batch of one. What it gives to `log_metric` becomes named parts."""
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
    """In TRL the data decides. A type hint is surer, since here text is made a chat as well."""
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
    """Extras are only for show, so one that is no number costs no rollout."""
    numbers = {str(name): as_number(value) for name, value in extras.items()}
    finite = {name: n for name, n in numbers.items() if n is not None and math.isfinite(n)}
    return {**finite, "reward": score}
