"""Tells whether the user's data is a classification task, and which columns make it one."""

import json
import re
from contextlib import suppress

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rollstream.config.starter.labels import Classes, Label, labels_among
from rollstream.config.starter.objective import (
    Choice,
    has_judged_replies,
    is_final_answer,
    prompt_roles,
)
from rollstream.config.starter.survey import ANSWER, CHOSEN, CLASS, PROMPT, TEXT, DataSurvey
from rollstream.data.columns import folded
from rollstream.data.prompts import CONVERSATIONS
from rollstream.producers.rewards.labels import label_key
from rollstream.schemas.errors import InputError

MAX_LABELS = 200
_MAX_UNDECLARED = 30  # in a column such as `answer`, whose name does not say that it has classes
_CLASS_NAME = re.compile(rf"(?:.*_)?(?:{'|'.join(CLASS)})(?:_(?:id|index|name|text))?|is_.+")
_NO_CLASS_NAME = re.compile(r"(?:.*_)?(?:id|source|url|lang|language|split|date|year|author|meta)")
_CHOICES = re.compile(r"(?:answer_)?(?:choices|options|endings)|(?:option|choice|ending|sol)_?\w|b")
_FORMULA = re.compile(r"[\\^=]|\d ?[a-z]\b|[a-z] ?\+ ?\w|^[(\[].*\d")
_PAIRS = [("premise", "hypothesis"), ("text_a", "text_b"), ("question", "sentence")]
_PAIRS += [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]
_TITLES = ("title", "subject", "headline")


def classification(data: DataSurvey) -> Choice | None:
    if any(_CHOICES.fullmatch(name) for name in data.spellings) or _has_replies(data):
        return None
    try:
        asked, answer = prompt_roles(data), data.column(ANSWER, "the answer")
    except InputError:
        return None  # the other choices explain it
    prompt = _pair(data) or asked or _text(data, answer)
    is_text = not asked or any(folded(each) in TEXT for each in asked.values())
    answer = answer or _class_column(data, prompt, is_text)
    prompt = prompt or _only_other_column(data, answer)
    if not (answer and prompt and (labels := _labels(data, answer, is_text))):
        return None
    if all(_is_integer(each.name) for each in labels):
        if names := _column_of_names(data, answer, prompt):
            answer, labels = names, labels_among(data.tally(names))
        else:
            labels = _named_by_parquet(data, answer, labels)
    name = folded(answer)
    by = f' by "{answer}"' if _CLASS_NAME.fullmatch(name) and "label" not in name else ""
    why = f"RL for classification, because {answer!r} holds {len(labels)} labels"
    classes = Classes(labels, f"Classify the text above{by}. " if is_text else "")
    return Choice("grpo", why, prompt | {"label": answer}, own_reward=True, classes=classes)


def _has_replies(data: DataSurvey) -> bool:
    """Whether a label is a verdict on a reply. Not if the user says that it is the answer."""
    if ANSWER in data.named:
        return False
    if data.spellings.keys() & {*CONVERSATIONS, "input_ids", "kto_tag", *CHOSEN[0], *CHOSEN[1]}:
        return True
    return has_judged_replies(data)


def _pair(data: DataSurvey) -> dict[str, str]:
    """Two texts that are judged together. Alpaca's layout joins them."""
    for first, second in _PAIRS if PROMPT not in data.named else ():
        if first in data.spellings and second in data.spellings:
            return {"instruction": data.spellings[first], "input": data.spellings[second]}
    return {}


def _text(data: DataSurvey, answer: str | None) -> dict[str, str]:
    found = [data.spellings[name] for name in (*TEXT, *_TITLES) if name in data.spellings]
    found = [each for each in found if each != answer]
    if titles := [each for each in found[1:] if folded(each) in _TITLES]:
        return {"instruction": found[0], "input": titles[0]}
    return {"prompt": found[0]} if found else {}


def _class_column(data: DataSurvey, prompt: dict[str, str], is_text: bool) -> str | None:
    free = [each for each in data.columns if each not in prompt.values()]
    found = [each for each in free if _CLASS_NAME.fullmatch(folded(each))]
    if not found and len(plain := _plain_columns(data)) == 2:
        found = [each for each in plain if each in free]
    found = [each for each in found if _labels(data, each, is_text)]
    if len(found) == 2:  # numbers and their names are one column
        for numbers, names in (found, found[::-1]):
            if _column_of_names(data, numbers, prompt) == names:
                return names
    if len(found) > 1 and prompt:
        raise data.cannot_choose(f"{' and '.join(map(repr, found))} could each be the label")
    return found[0] if len(found) == 1 else None


def _only_other_column(data: DataSurvey, answer: str | None) -> dict[str, str]:
    others = [each for each in _plain_columns(data) if each != answer]
    if len(others) == 1 and all(isinstance(value, str) for value, _ in data.values(others[0])):
        return {"prompt": others[0]}
    return {}


def _plain_columns(data: DataSurvey) -> list[str]:
    return [each for each in data.columns if not _NO_CLASS_NAME.fullmatch(folded(each))]


def _labels(data: DataSurvey, column: str, is_text: bool) -> list[Label]:
    """The column's labels, if it has a few values that recur, and are no answers to sums."""
    labels, name = labels_among(data.tally(column)), folded(column)
    rows, count = sum(each.rows for each in labels), len(labels)
    declared = bool(_CLASS_NAME.fullmatch(name))
    if not 2 <= count <= (MAX_LABELS if declared or ANSWER in data.named else _MAX_UNDECLARED):
        return []
    lone = sum(each.rows == 1 for each in labels)
    if rows < 1.5 * count if declared else rows < 3 * count or 10 * lone > rows:
        return []
    sums = [each for each in labels if is_final_answer(each.name) or _FORMULA.search(each.name)]
    if 2 * len(sums) < count:
        return labels
    if any(re.fullmatch(r"-?\d*\.\d+", each.name) for each in labels):
        return []  # a measure
    if name in ("label", "target"):  # maths sets use these names too
        codes = {each.name for each in labels} <= {"-1", "0", "1", "2"}
        return labels if is_text or codes else []
    named_as_answer = any(name in rank for rank in ANSWER)
    return labels if declared or (is_text and not named_as_answer) else []


def _column_of_names(data: DataSurvey, numbers: str, prompt: dict[str, str]) -> str | None:
    """A column of words that go one to one with the numbers."""
    sizes = [each.rows for each in labels_among(data.tally(numbers))]
    for column in _plain_columns(data):
        names = labels_among(data.tally(column))
        if column in (numbers, *prompt.values()) or [each.rows for each in names] != sizes:
            continue
        name_of = {text: each.name for each in names for text in each.spellings}
        pairs = {
            (label_key(row[folded(numbers)]), name_of.get(str(row.get(folded(column)))))
            for row, _ in data.sample
            if folded(numbers) in row
        }
        one_to_one = len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
        # In a sorted file the sample has one class, and then only the name speaks for a column.
        likely = len(pairs) > 1 or _CLASS_NAME.fullmatch(folded(column))
        if one_to_one and likely and not any(_is_integer(each.name) for each in names):
            return column
    return None


def _named_by_parquet(data: DataSurvey, column: str, labels: list[Label]) -> list[Label]:
    """Names numbered labels from the file's metadata, where `datasets` keeps a ClassLabel's."""
    with suppress(pa.ArrowException, OSError, LookupError, TypeError, ValueError):
        stored = json.loads(pq.read_schema(data.first_file).metadata[b"huggingface"])
        names = dict(enumerate(stored["info"]["features"][column]["names"]))
        named = [Label(str(names[int(each.name)]), each.spellings) for each in labels]
        if not any(_is_integer(each.name) for each in named):
            return named
    return labels


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"-?\d+", text) is not None
