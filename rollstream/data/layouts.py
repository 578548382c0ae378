"""Tells a row's layout from its columns, and reads the replies that it has for training."""

from contextlib import suppress
from copy import deepcopy

from rollstream.data.columns import Row, how_to_hide, listed, unmapped
from rollstream.data.dialogues import (
    add_reasoning,
    dialogue,
    dialogues_with_one_prompt,
    refuse_broken_calls,
    refuse_empty,
    texts_with_one_prompt,
)
from rollstream.data.examples import Example, PlainText, Tokenized, UnfitRow
from rollstream.data.labels import is_kto_row, pass_over_if_bad
from rollstream.data.media import lists_images, refuse_media_columns
from rollstream.data.messages import (
    ROLES,
    as_messages,
    as_text,
    field,
    is_transcript,
    said,
    transcript_messages,
)
from rollstream.data.prompts import CONVERSATIONS, as_dialogue, instruction_in, without_last_reply
from rollstream.data.questions import complete_question
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.records import Task

_SIDES = ("chosen", "rejected")
# In the order in which they count. `rollstream conversations` has an id in `response`.
_REPLIES = ("input_ids", "chosen", "completion", *CONVERSATIONS, "output", "response", "text")
_MAP_THEM = "data.columns gives a column another name"
_NOT_TRAINED = {
    "segments": "masks pieces of a text, which only input_ids and labels can express here",
    "completions": "holds several replies or steps, as for a process reward model, and not one",
}
_IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks")


def demonstration(task: Task, settings: DataSettings, images: bool = False) -> Example:
    """With `images` the model reads the row's images, and its messages keep their `<image>`."""
    return demonstration_in(task.row, settings.of_set(task.dataset), images)


def preference(task: Task, settings: DataSettings, images: bool = False) -> tuple[Example, Example]:
    """The chosen side and the rejected one."""
    return preference_in(task.row, settings.of_set(task.dataset), images)


def demonstration_in(row: Row, settings: DataSettings, images: bool = False) -> Example:
    _refuse_a_blank(row)
    refuse_media_columns(row, settings, has_images=images and lists_images(row))
    if row.get("completion") and "rejected" not in row and isinstance(row.get("chosen"), list):
        # Axolotl's KTO rows have their prompt there.
        row = {settings.prompt_field: row["chosen"]} | {k: row[k] for k in row if k != "chosen"}
    mapped = tuple(name for name in _REPLIES if name in settings.columns)
    if (name := _first_of(row, mapped or _REPLIES)) is None:
        for other, why in _NOT_TRAINED.items():
            if other in row:
                raise InputError(f"the field {other!r} {why}")
        raise InputError(
            "the row has no reply to learn from: it needs messages, conversations, completion, "
            f"output, chosen, text or input_ids ({_MAP_THEM}); {listed(row)}"
        )
    pass_over_if_bad(row, settings, _last_words(row, name))
    if name == "output" and not mapped and unmapped(row, settings, ["corrected"]):
        raise InputError(
            "the row has an 'output' and a 'corrected' one: set data.columns.completion to the "
            f"one to train on, or {how_to_hide('corrected')}"
        )
    rejected: Example | None = None
    if name == "chosen":
        example, rejected = _sides(row, settings)
    elif name == "input_ids":
        example = tokenized_in(row)
    elif name == "text":
        example = PlainText("", field(row, name, as_text))
    elif name in CONVERSATIONS or _repeats_the_prompt(row, name, settings):
        messages = field(row, name, as_dialogue)
        context = _through_last_question(messages) if is_kto_row(row, settings) else 0
        example = dialogue(messages, context, row, settings)
    elif (prompt := _prompt(row, settings)) is not None:
        example = _answered(prompt, name, row, settings)
    else:
        raise _no_prompt(row, name, settings)
    refuse_empty(example)
    add_reasoning(example, row, settings, "chosen" if rejected else "")
    _refuse_identical(example, rejected)
    refuse_broken_calls(example)
    return example


def preference_in(
    row: Row, settings: DataSettings, images: bool = False
) -> tuple[Example, Example]:
    _refuse_a_blank(row)
    refuse_media_columns(row, settings, has_images=images and lists_images(row))
    for name in _SIDES:
        if name not in row:
            raise InputError(f"the row has no field {name!r} ({_MAP_THEM}); {listed(row)}")
    pass_over_if_bad(row, settings, None)
    chosen, rejected = _sides(row, settings)
    for name, side in zip(_SIDES, (chosen, rejected), strict=True):
        refuse_empty(side, f"{name} answer")
        add_reasoning(side, row, settings, name)
    _refuse_identical(chosen, rejected)
    refuse_broken_calls(chosen)  # a broken call may be why the other was rejected
    return chosen, rejected


def _last_words(row: Row, name: str) -> str | None:
    """The text that a label is about. None in the layouts that have no single reply."""
    if name in ("input_ids", "text", "chosen"):
        return None
    if name not in CONVERSATIONS and not isinstance(row[name], list | dict):
        return str(row[name] if row[name] is not None else "")
    with suppress(InputError, IndexError):  # a bad reply may well be a malformed one
        return str(as_dialogue(row[name])[-1]["content"])
    return ""


def _through_last_question(messages: list[Message]) -> int:
    """How many messages lead up to the last answer."""
    roles = [ROLES.get(each["role"].strip().lower()) for each in messages]
    asked = [n + 1 for n, role in enumerate(roles) if role == "user" and "assistant" in roles[n:]]
    return max(asked, default=0)


def _repeats_the_prompt(row: Row, name: str, settings: DataSettings) -> bool:
    """Whether the reply's column holds the whole conversation."""
    if not (isinstance(row[name], list) and field(row, name, _begins_with_a_prompt)):
        return False
    prompt, own = _prompt(row, settings) or [], field(row, name, as_dialogue)
    texts = [prompt] if isinstance(prompt, str) else [each["content"] for each in prompt]
    return set(texts) <= {each["content"] for each in own}


def _sides(row: Row, settings: DataSettings) -> list[Example]:
    # Some sets have a prompt column although each side begins with the prompt.
    whole = any(field(row, name, _begins_with_a_prompt) for name in _SIDES)
    if not whole and (prompt := _prompt(row, settings)) is not None:
        return [_answered(prompt, name, row, settings) for name in _SIDES]
    if any(isinstance(row.get(name), list | dict) for name in _SIDES) or (whole and settings.chat):
        sides = [field(row, name, as_dialogue) for name in _SIDES]
        return [*dialogues_with_one_prompt(sides, row, settings)]
    chosen, rejected = (field(row, name, as_text) for name in _SIDES)
    # Sides with nothing in common hold no prompt, so it is in a column of another name.
    apart = chosen[:1] != rejected[:1] or any(
        str(row[column]).strip() not in chosen
        for column in unmapped(row, settings, ("question", "input", "query", "problem")).values()
    )
    if chosen.strip() and rejected.strip() and apart:
        raise _no_prompt(row, "chosen", settings)
    return [*texts_with_one_prompt([chosen, rejected])]


def _no_prompt(row: Row, reply: str, settings: DataSettings) -> InputError:
    lacking = f"no field {settings.prompt_field!r} (data.prompt_field)"
    return InputError(f"the row has {reply!r} but {lacking}; {listed(row)}")


def _begins_with_a_prompt(side: object) -> bool:
    if isinstance(side, list) and side:
        return as_messages(side[:1])[0]["role"].lower() in ("system", "developer", "user", "human")
    return is_transcript(side)


def _prompt(row: Row, settings: DataSettings) -> str | list[Message] | None:
    name = _first_of(row, (settings.prompt_field, *CONVERSATIONS, "instruction"))
    if name is None:
        return None
    if name in CONVERSATIONS:
        return without_last_reply(field(row, name, as_dialogue))
    if name == "instruction" and not isinstance(row[name], list):
        messages = instruction_in(row)
        return messages if len(messages) > 1 else str(messages[0]["content"])
    if isinstance(row[name], list):
        return field(row, name, as_messages)
    return field(row, name, as_text)


def _answered(prompt: str | list[Message], name: str, row: Row, settings: DataSettings) -> Example:
    if isinstance(row.get(name), list | dict):
        reply = field(row, name, as_messages)
    else:
        text = field(row, name, as_text)
        if isinstance(prompt, str) and not settings.chat:
            question = said("user", prompt)
            complete_question([question], row, settings)
            return PlainText(question["content"] + settings.suffix, text)
        reply = [said("assistant", text.removeprefix(" ") if is_transcript(prompt) else text)]
    if isinstance(prompt, list):
        opening = deepcopy(prompt)
    elif is_transcript(prompt):
        opening = transcript_messages(prompt.rstrip(" ").removesuffix("\n\nAssistant:"))
    else:
        opening = [said("user", prompt)]
    return dialogue([*opening, *reply], len(opening), row, settings)


def _first_of(row: Row, names: tuple[str, ...]) -> str | None:
    """The first of these columns with a value: a table that joins layouts has empty ones."""
    present = [name for name in names if name in row]
    filled = [name for name in present if _has_value(row[name])]
    return next(iter(filled or present), None)


def _has_value(value: object) -> bool:
    return value not in (None, "", [])


def _refuse_a_blank(row: Row) -> None:
    if not any(map(_has_value, row.values())):
        raise UnfitRow("empty", "the row is empty")


def _refuse_identical(chosen: Example, rejected: Example | None) -> None:
    if chosen == rejected:
        raise UnfitRow("identical", "the chosen and the rejected answer are the same")


def tokenized_in(row: Row) -> Tokenized:
    """Reads a row that was tokenised beforehand. A token is trained if every mask says so."""
    ids = field(row, "input_ids", _as_whole_numbers)
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        raise InputError("the field 'input_ids' holds an id outside any vocabulary")
    trained = [True] * len(ids)
    for name in (*_MASKS, "labels"):
        if row.get(name) is not None:
            trained = [a and b for a, b in zip(trained, _mask(row, name, ids), strict=True)]
    if row.get("attention_mask") is not None:  # marks the padding of rows of one length
        attended = _mask(row, "attention_mask", ids)
        ids = [each for each, real in zip(ids, attended, strict=True) if real]
        trained = [each for each, real in zip(trained, attended, strict=True) if real]
    return Tokenized(ids, trained, field(row, "tokenizer", as_text) or None)


def _mask(row: Row, name: str, ids: list[int]) -> list[bool]:
    values = field(row, name, _as_whole_numbers)
    if len(values) != len(ids):
        raise InputError(f"the field {name!r} has {len(values)} entries for {len(ids)} input_ids")
    if name != "labels":
        if not set(values) <= {0, 1}:
            raise InputError(f"the field {name!r} may hold only 0 and 1")
        return list(map(bool, values))
    if any(label not in (_IGNORED, each) for label, each in zip(values, ids, strict=True)):
        raise InputError(f"the field 'labels' must repeat input_ids, unshifted, or hold {_IGNORED}")
    return [label != _IGNORED for label in values]


def _as_whole_numbers(value: object) -> list[int]:
    if not isinstance(value, list):
        raise InputError("must be a list of whole numbers")
    return value if set(map(type, value)) <= {int} else list(map(_as_whole_number, value))


def _as_whole_number(value: object) -> int:
    with suppress(ValueError, OverflowError):
        if isinstance(value, str | int | float) and int(value) == float(value):
            return int(value)
    raise InputError(f"must be a list of whole numbers, but holds {one_line(repr(value), 60)}")
