"""What keeps a reply out of the loss: a row's label, or the flags on a message.

Labels are those of KTO's data and of exported feedback. Flags are those of other training tools.
"""

from dataclasses import dataclass
from typing import Any

from rollstream.data.columns import Row, folded, unmapped
from rollstream.data.examples import UnfitRow
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.data import DataSettings

REASON = "labelled_bad"

_VERDICTS = {"kto_tag", "kto_label", "desirable", "is_desirable", "is_good", "thumbs_up"}
_VERDICTS |= {"is_correct", "is_accepted", "is_approved", "is_preferred", "is_chosen"}
_VERDICTS_OR_CLASSES = ("label", "good", "correct", "accepted", "approved", "preferred", "liked")
_VERDICTS_OR_SCORES = ("rating", "feedback", "verdict", "vote", "thumbs", "quality")
_OPPOSITES = ("is_bad", "undesirable", "thumbs_down", "is_rejected")
_COLUMNS = frozenset((*_VERDICTS, *_VERDICTS_OR_CLASSES, *_VERDICTS_OR_SCORES, *_OPPOSITES))

# Excel writes booleans in the user's language.
_FALSE = {"false", "falsch", "faux", "falso", "onwaar", "ложь"}
_TRUE = {"true", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "истина"}
_NO, _YES = {"0", "0.0", "no", "n", "f"}, {"1", "1.0", "yes", "y", "t"}
_BAD = {"bad", "undesirable", "rejected", "reject", "incorrect", "wrong", "dislike", "disliked"}
_BAD |= {"thumbs_down", "thumbsdown", "downvote", "👎"}
_GOOD = {"good", "desirable", "chosen", "accepted", "accept", "correct", "right", "like", "liked"}
_GOOD |= {"thumbs_up", "thumbsup", "upvote", "👍", "positive", "up", "pass"}
_MINUS_ONE = {"-1", "-1.0"}
_NEGATIVE = {"negative", "down", "fail"}
_SAME_REPLIES = 8

FLAGS_KEY = "loss_flags"
"""Where a message holds its flags between being read and becoming part of an example."""

# Only these can ask for a loss on another's message. The rest are read on replies alone.
_FOR_ANY_ROLE = ("train", "training")
_TRAINING: tuple[str, ...] = (*_FOR_ANY_ROLE, "weight", "loss", "loss_weight", "loss_scale")
_TRAINING += ("trainable", "loss_mask", "step_loss_mask")
_MASKING = ("masked",)
_LABELS = ("label", "kto_tag")
_RANGES = ("train_detail", "training_detail", "reasoning_training_detail")
_OF_PARTS = (*_TRAINING, *_MASKING)


def truth_of(value: object) -> bool | None:
    """A boolean in any spelling of a table, or None for another value."""
    word = _word(value)
    return True if word in _TRUE or word in _YES else False if word in _FALSE | _NO else None


class LabelledBad(UnfitRow):
    def __init__(self, column: str, value: object, reply: str | None) -> None:
        super().__init__(REASON, f"its {column!r} is {one_line(repr(value), 40)}")
        self.column, self.reply = column, reply
        self.may_be_a_class = folded(column) in _VERDICTS_OR_CLASSES and _is_code(_word(value))


def pass_over_if_bad(row: Row, settings: DataSettings, reply: str | None) -> None:
    """Raises LabelledBad for a bad reply. Without a single `reply`, `label: 0` is a class."""
    for name, column in unmapped(row, settings, _COLUMNS).items():
        word = _word(value := row[column])
        if name in _VERDICTS_OR_SCORES and isinstance(value, dict):  # feedback: {rating: ...}
            pass_over_if_bad(
                {k: v for k, v in value.items() if not isinstance(v, dict)}, settings, reply
            )
        if name in _VERDICTS_OR_CLASSES:
            bad = _is_bad_and_no_class(column, word, reply)
        elif name in _VERDICTS_OR_SCORES:
            bad = word in _FALSE | _BAD | _NEGATIVE | _MINUS_ONE and word != _said(reply or "")
        elif name in _OPPOSITES:
            bad = truth_of(value) is True
        else:
            bad = word in _FALSE | _NO | _BAD | _NEGATIVE | _MINUS_ONE
            if not (bad or word in _TRUE | _YES | _GOOD):
                shown = one_line(repr(value), 60)
                raise InputError(f"the field {column!r} must be true or false, not {shown}")
        if bad:
            raise LabelledBad(column, value, reply)


def is_kto_row(row: Row, settings: DataSettings) -> bool:
    """Whether it has KTO's label, which vouches only for the answer to the last question."""
    columns = unmapped(row, settings, ("label", "kto_tag", "kto_label")).values()
    return any(truth_of(row[column]) for column in columns)


class LabelSurvey:
    """Refuses a set in which, over several rows, `label: 0` turns out to be a class."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._with_classes: set[str] = set()
        self._replies: dict[str, list[str | None]] = {}

    def add(self, row: Row, unfit: UnfitRow | None) -> None:
        for column in unmapped(row, self._settings, _VERDICTS_OR_CLASSES).values():
            if (word := _word(row[column])).isdigit() and word not in ("0", "1"):
                self._with_classes.add(column)
        if isinstance(unfit, LabelledBad) and unfit.may_be_a_class:
            replies = self._replies.setdefault(unfit.column, [])
            if len(replies) < _SAME_REPLIES:
                replies.append(unfit.reply)
        for column, replies in self._replies.items():
            if column in self._with_classes or replies == replies[:1] * _SAME_REPLIES:
                raise _unclear(column)


def _is_bad_and_no_class(column: str, word: str, reply: str | None) -> bool:
    if reply is None:
        return word in _FALSE | _BAD
    said = _said(reply)
    if said == word or not (word in _FALSE | _BAD or _is_code(word)):
        return False
    if said in _FALSE | _NO | _NEGATIVE or (_is_code(word) and len(reply.split()) == 1):
        raise _unclear(column)
    return True


def _said(reply: str) -> str:
    return _word(reply.strip().rstrip("."))


def _is_code(word: str) -> bool:
    return word in _NO or word in _MINUS_ONE


def _word(value: object) -> str:
    if not isinstance(value, str | int | float) or len(text := str(value).strip()) > 40:
        return "?"
    return "_".join((text[:1] + text[1:].replace("-", " ")).casefold().split())


def _unclear(column: str) -> InputError:
    return InputError(
        f"the field {column!r} may mark bad replies, or be the class that a reply names: set "
        f"data.columns.kto_tag={column} to pass over the bad ones, or data.columns.class={column} "
        "to train on all"
    )


@dataclass(frozen=True)
class Flags:
    own: dict[str, Any]
    of_parts: list[dict[str, Any]]


def flags_of_part(part: object) -> dict[str, Any]:
    items = part.items() if isinstance(part, dict) else ()
    return {name: value for name, value in items if name in _OF_PARTS and value is not None}


def gather_flags(message: Message) -> None:
    """Moves a message's flags under FLAGS_KEY, unjudged, since they mean nothing in a prompt."""
    own = {name: message.pop(name) for name in (*_OF_PARTS, *_LABELS, *_RANGES) if name in message}
    of_parts: list[dict[str, Any]] = []
    for value in message.get("reasoning_content"), message.get("content"):
        of_parts += map(flags_of_part, value if isinstance(value, list) else [value] * bool(value))
    if own or any(of_parts):
        message[FLAGS_KEY] = Flags(own, of_parts)


def take_mask(message: Message) -> bool:
    """Removes the flags, and tells whether they mask the message. Errors follow "a message"."""
    if (flags := message.pop(FLAGS_KEY, None)) is None:
        return False
    if (role := message["role"]) != "assistant":
        for name in _asking_for_a_loss(flags):
            raise InputError(f"has {name!r} set for the role {role}, but only replies are trained")
        return False
    if not _trains(flags.own) or any(_is_bad_label(flags.own.get(name)) for name in _LABELS):
        return True
    parts = set(map(_trains, flags.of_parts))
    if len(parts) > 1:
        name = next(name for each in flags.of_parts for name in each)
        raise _partly(f"{name!r} on its parts")
    for name in _RANGES:
        if ranges := flags.own.get(name):
            text = message.get("reasoning_content" if "reasoning" in name else "content") or ""
            parts.add(trained := _ranges_train(name, ranges, len(text)))
            if not trained and "reasoning" in name:
                raise _partly(repr(name))
    return False in parts


def _is_bad_label(label: object) -> bool:
    return truth_of(label) is False or _word(label) in _BAD


def _asking_for_a_loss(flags: Flags) -> list[str]:
    names = [
        n for own in (flags.own, *flags.of_parts) for n in _FOR_ANY_ROLE if truth_of(own.get(n))
    ]
    for name in _RANGES:
        if isinstance(ranges := flags.own.get(name), list):
            names += [name for each in ranges if truth_of(flags_of_part(each).get("train"))]
    return names


def _trains(flags: dict[str, Any]) -> bool:
    trains = True
    for name in _OF_PARTS:
        if flags.get(name, "") == "":
            continue
        if (truth := truth_of(flags[name])) is None:
            raise InputError(
                f"has {name!r}: {one_line(repr(flags[name]), 60)}, but a reply is trained in full "
                "or not at all: make it 0 or 1"
            )
        trains &= truth != (name in _MASKING)
    return trains


def _ranges_train(name: str, ranges: object, length: int) -> bool:
    """Whether Axolotl's ranges train the text. They include their ends; the rest has no loss."""
    ends = ("begin_offset", "end_offset")
    if not isinstance(ranges, list) or not all(
        isinstance(each, dict) and all(type(each.get(end)) is int for end in ends)
        for each in ranges
    ):
        raise InputError(f"has a {name!r} that is no list of begin_offset, end_offset and train")
    trained = [(each[ends[0]], each[ends[1]]) for each in ranges if _trains(flags_of_part(each))]
    covered = 0
    for begin, end in sorted(trained):
        covered = max(covered, end + 1) if begin <= covered else covered
    if trained and (covered < length or len(trained) < len(ranges)):
        raise _partly(repr(name))
    return bool(trained)


def _partly(flag: str) -> InputError:
    return InputError(
        f"has {flag}, which trains only some of its text, but a reply is trained in full or not at "
        "all: flag the whole message, or give the row as input_ids and labels"
    )
