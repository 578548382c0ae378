"""Adds the passage and the choices that a row keeps beside its question."""

from typing import Any

from rollstream.data.choices import missing_choices
from rollstream.data.columns import Row, folded, how_to_hide, unmapped
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.user_input import one_line

_PASSAGES = ("passage", "passages", "context", "contexts", "flores_passage")
# In a row with no other answer, such a text may be what the model is to write.
_TEXTS = ("article", "paragraph", "story", "premise")
_DOUBTFUL = ("document", "documents", "evidence", "background", "body")
_COLUMNS = (*_PASSAGES, *_TEXTS, *_DOUBTFUL)
_ANSWERS = {"answer", "answers", "label", "completion", "output", "response", "chosen", "summary"}
_ANSWERS |= {"solution", "ground_truth", "reward_model", "target", "choices", "options"}
_COMPARED = 200  # characters, since a prompt may have cut its passage short


def complete_question(messages: list[Message], row: Row, settings: DataSettings) -> None:
    """The passage goes to the first user message, and the choices to the last."""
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
