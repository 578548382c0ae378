"""Adds the passage and the choices that a row keeps beside its question, but not its answer."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from rollstream.data.columns import Row, folded, how_to_hide, unmapped
from rollstream.data.messages import parsed
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.data import DataSettings

_PASSAGES = ("passage", "passages", "context", "contexts", "flores_passage")
# In a row with no other answer, such a text may be what the model is to write.
_TEXTS = ("article", "paragraph", "story", "premise")
_DOUBTFUL = ("document", "documents", "evidence", "background", "body")
_COLUMNS = (*_PASSAGES, *_TEXTS, *_DOUBTFUL)
_ANSWERS = {"answer", "answers", "label", "completion", "output", "response", "chosen", "summary"}
_ANSWERS |= {"solution", "ground_truth", "reward_model", "target", "choices", "options"}
_COMPARED = 200  # characters, since a prompt may have cut its passage short
_CHOICE_LISTS = ("choices", "options", "endings", "answer_choices", "answer_options")
_ONE_EACH = re.compile(
    r"(|op|answer_?|(?:option|choice|ending)_?)([a-j])|((?:option|choice|ending|mc_answer)_?|sol)(\d)"
)
_KEY_COLUMNS: tuple[str, ...] = ("completion", "answer", "answerkey", "answer_key", "label", "gold")
_KEY_COLUMNS += ("target", "output", "response", "correct", "correct_answer", "chosen")
_DISTRACTORS = ("distractor1", "distractors", "incorrect_answer_1", "incorrect_answers")
_POINTS_AT_CHOICES = re.compile(r"\b(which|one) of (the following|these)\b", re.IGNORECASE)
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[.):]")
_SEVERAL = re.compile(r"[\n,;|/]|\b[Bb2] ?[.):]")
_BEFORE_A_CHOICE = r"""(?:[.):\]\-*•=>|"']|^)[ \t]*"""


def complete_question(messages: list[Message], row: Row, settings: DataSettings) -> None:
    """Adds the passage to the first user message, and the choices to the last."""
    if not (users := [each for each in messages if each["role"] == "user"]):
        return
    prompt = "\n".join(each["content"] for each in messages if each["role"] != "assistant")
    source = folded(settings.columns.get(settings.prompt_field, settings.prompt_field))
    passages = _missing_passages(row, settings, prompt, _answers(row, messages))
    before, after = passages, list[str]()
    if source == "instruction" or (row.get("instruction") and not row.get(settings.prompt_field)):
        before, after = [], passages
    # The column that the recipe calls the prompt may be only the first half of it.
    if rest := "input" if source == "instruction" else "question" if source in _COLUMNS else None:
        texts = [row[column] for column in unmapped(row, settings, [rest]).values()]
        after = after + [t for t in texts if isinstance(t, str) and not _is_in(t, prompt)]
    choices = missing_choices(row, settings, "\n".join([prompt, *after]))
    users[0]["content"] = "\n\n".join([*before, users[0]["content"]])
    users[-1]["content"] = "\n\n".join([users[-1]["content"], *after, *filter(None, [choices])])


def _answers(row: Row, messages: list[Message]) -> list[Any]:
    replies = [each["content"] for each in messages[-1:] if each["role"] == "assistant"]
    return replies + [value for column, value in row.items() if folded(column) in _ANSWERS]


def _missing_passages(
    row: Row, settings: DataSettings, prompt: str, answers: list[Any]
) -> list[str]:
    found: list[str] = []
    for name, column in unmapped(row, settings, _COLUMNS).items():
        if isinstance(value := row[column], int | float):
            continue
        if (texts := _paragraphs(value)) is None:
            raise InputError(
                f"the field {column!r} holds {one_line(repr(value), 60)}, which cannot be read as "
                f"the question's passage: make it text, or {how_to_hide(column)}"
            )
        if all(_is_in(each, "\n".join([prompt, *found])) for each in texts):
            continue
        text = "\n\n".join(each.strip() for each in texts)
        if column not in settings.columns and _is_doubtful(name, text, answers, row, settings):
            raise InputError(
                f"the prompt lacks the text in {column!r}, which the question may need, or which "
                f"may give its answer away: set data.columns.passage={column} to show it, or "
                f"else {how_to_hide(column)}"
            )
        found.append(text)
    return found


def _is_doubtful(
    name: str, text: str, answers: list[Any], row: Row, settings: DataSettings
) -> bool:
    written = [each.strip() for each in answers if isinstance(each, str)]
    if name in _DOUBTFUL or text in written:
        return True
    if name in _TEXTS and not any(folded(column) in _ANSWERS for column in row):
        return True
    if name in ("article", "story") and any(text in each for each in written):  # below a title
        return True
    if name in map(folded, settings.fields):  # the reward's, then
        return True
    # Whoever wrote out the messages may have left it out on purpose.
    holders = (settings.prompt_field, "messages", "conversations")
    return name.startswith("context") and any(isinstance(row.get(n), list) for n in holders)


def _paragraphs(value: Any) -> list[str] | None:
    if isinstance(value, dict) and "contexts" in value:  # PubMedQA
        value = value["contexts"]
    elif isinstance(value, dict) and value.keys() == {"title", "sentences"}:  # HotpotQA
        try:
            pairs = zip(value["title"], value["sentences"], strict=True)
            value = [f"{title}: {''.join(sentences)}" for title, sentences in pairs]
        except (TypeError, ValueError):
            return None
    texts = value if isinstance(value, list) else [value]
    return texts if all(isinstance(each, str) for each in texts) else None


def _is_in(text: str, prompt: str) -> bool:
    return " ".join(text.split())[:_COMPARED] in " ".join(prompt.split())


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
    return next((str(values[name]).strip() for name in _KEY_COLUMNS if name in values), "")


def _of_a_list(row: Row, settings: DataSettings, key: str, prompt: str) -> list[_Choice]:
    columns = unmapped(row, settings, _CHOICE_LISTS)
    if (column := next((columns[name] for name in _CHOICE_LISTS if name in columns), None)) is None:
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
    """Whether these name the choices. A `label` of zeros and a one marks the right choice."""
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
    """Whether the prompt has the choices. In passing is enough if the answer is one of them."""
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
