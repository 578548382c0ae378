"""Reads the choices of a multiple-choice question, and nothing that tells which is right."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from rollstream.data.columns import Row, folded, how_to_hide, unmapped
from rollstream.data.messages import parsed
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.user_input import one_line

_LISTS = ("choices", "options", "endings", "answer_choices", "answer_options")
_ONE_EACH = re.compile(
    r"(|op|answer_?|(?:option|choice|ending)_?)([a-j])|((?:option|choice|ending|mc_answer)_?|sol)(\d)"
)
_KEYS: tuple[str, ...] = (
    "completion",
    "answer",
    "answerkey",
    "answer_key",
    "label",
    "gold",
    "target",
    "output",
)
_KEYS += ("response", "correct", "correct_answer", "chosen")
_DISTRACTORS = ("distractor1", "distractors", "incorrect_answer_1", "incorrect_answers")
_POINTS_AT_CHOICES = re.compile(r"\b(which|one) of (the following|these)\b", re.IGNORECASE)
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[.):]")
_SEVERAL = re.compile(r"[\n,;|/]|\b[Bb2] ?[.):]")
_BEFORE_A_CHOICE = r"""(?:[.):\]\-*•=>|"']|^)[ \t]*"""


class _Choice(NamedTuple):
    label: str
    text: str


def missing_choices(row: Row, settings: DataSettings, prompt: str) -> str:
    """The lines to add to the question: none if the row has no choices, or `prompt` lists them."""
    key = _key(row)
    choices = _of_a_list(row, settings, key, prompt) or _of_columns(row, settings, key)
    if not choices:
        _refuse_sorted_choices(row, settings, prompt)
    if not choices or _are_in(prompt, [each.text for each in choices], key):
        return ""
    return "\n".join(f"{label}. {text}" if label else text for label, text in choices)


def _key(row: Row) -> str:
    """The right answer, which decides only whether the choices get letters or numbers."""
    values = {folded(name): value for name, value in row.items() if type(value) in (str, int)}
    return next((str(values[name]).strip() for name in _KEYS if name in values), "")


def _of_a_list(row: Row, settings: DataSettings, key: str, prompt: str) -> list[_Choice]:
    columns = unmapped(row, settings, _LISTS)
    if (column := next((columns[name] for name in _LISTS if name in columns), None)) is None:
        return []
    if not isinstance(value := parsed(row[column]), list | dict):
        if not isinstance(value, str):
            return []
        if _SEVERAL.search(value) or value.strip() in prompt:
            return [_Choice("", value.strip())]
    labels, texts = _labels_and_texts([] if isinstance(value, str) else value)
    if not 1 < len(texts) <= 1000 or any(isinstance(each, list | dict) for each in texts):
        raise InputError(
            f"the field {column!r} holds {one_line(repr(value), 60)}, which cannot be read as the "
            f"question's choices: make it a list of 2 to 1,000 texts, or {how_to_hide(column)}"
        )
    texts = ["" if each is None else str(each).strip() for each in texts]
    own = "".join(found[1] for each in texts if (found := _OWN_LABEL.match(each))).upper()
    if len(own) == len(texts) and ascii_uppercase.startswith(own):
        return [_Choice("", each) for each in texts]
    if not _are_labels(labels, len(texts)):
        if key == str(len(texts)) and key not in texts and not _are_in(prompt, texts, key):
            raise InputError(
                f"the answer {key} counts the choices in {column!r} from 1, and they would be "
                "numbered from 0: give it as a letter, or list the choices in the prompt"
            )
        labels = _new_labels(len(texts), key, f"{prompt} {settings.system} {settings.suffix}")
    return [_Choice(str(label), text) for label, text in zip(labels, texts, strict=True) if text]


def _labels_and_texts(value: list[Any] | dict[str, Any]) -> tuple[Any, list[Any]]:
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):
            return value.get("label"), value["text"]
        return list(value), list(value.values()) if _are_labels(list(value), len(value)) else []
    if not all(isinstance(each, dict) for each in value):
        return None, value
    labels = [each.get("label", each.get("key")) for each in value]
    return labels, [each.get("text", each.get("value", each)) for each in value]


def _are_labels(labels: Any, count: int) -> bool:
    """A `label` of zeros and a one marks the right choice."""
    if not isinstance(labels, list) or len(labels) != count:
        return False
    names = [str(each).upper() for each in labels]
    return sorted(names) == [*ascii_uppercase[:count]] or names == [*map(str, range(1, count + 1))]


def _new_labels(count: int, key: str, wording: str) -> list[str]:
    """Numbers where the answer is a position, so that a right reply equals it."""
    numbers = [*map(str, range(count))]
    by_number = key in numbers and not re.search(r"\b(the|a|its|one) letter\b(?! ['\"])", wording)
    return numbers if by_number or count > len(ascii_uppercase) else [*ascii_uppercase[:count]]


def _of_columns(row: Row, settings: DataSettings, key: str) -> list[_Choice]:
    names = [name for name in map(folded, row) if _ONE_EACH.fullmatch(name)]
    families: dict[str, dict[str, str]] = {}
    for name, column in unmapped(row, settings, names).items() if names else ():
        if not isinstance(row[column], list | dict):
            families.setdefault(name[:-1], {})[name[-1].upper()] = str(row[column]).strip()
    for prefix, texts in families.items():
        labels = sorted(texts)
        if len(labels) < 2 or labels[:2] not in (["A", "B"], ["0", "1"], ["1", "2"]):
            continue
        # `a` and `b` may be a sum's operands, and `answer_a` and `answer_b` two models' replies.
        plain = prefix in ("", "answer", "answer_")
        capitals = len(labels) > 2 and (prefix or all(label in row for label in labels))
        if plain and not capitals and key.strip("()").upper() not in labels:
            continue
        shown = labels
        if prefix == "sol":  # PIQA's answer counts from 0
            if key not in ("0", "1") and "label" not in map(folded, row):
                continue  # they are solutions
            shown = [str(int(label) - 1) for label in labels]
        return [_Choice(each, texts[label]) for each, label in zip(shown, labels, strict=True)]
    return []


def _are_in(prompt: str, texts: list[str], key: str) -> bool:
    """A question may name its choices in passing, which is enough if the answer is one of them."""
    if len(texts) == 1:
        return " ".join(texts[0].split()) in " ".join(prompt.split())
    before = r"(?<!\w)" if key in texts else _BEFORE_A_CHOICE
    patterns = (r"\s+".join(map(re.escape, each.split())) for each in texts)
    return all(re.search(rf"{before}{each}(?!\w)", prompt, re.M | re.I) for each in patterns)


def _refuse_sorted_choices(row: Row, settings: DataSettings, prompt: str) -> None:
    for column in unmapped(row, settings, _DISTRACTORS).values():
        first = row[column][0] if isinstance(row[column], list) else row[column]
        if _POINTS_AT_CHOICES.search(prompt) and str(first).strip() not in prompt:
            raise InputError(
                f"the question needs its choices, but {column!r} keeps the wrong ones apart from "
                f"the right one: shuffle them into a column 'choices', or {how_to_hide(column)}"
            )
