"""Finds the rows whose reply is labelled bad, as in KTO's data and in exported feedback."""

from rollstream.data.columns import Row, folded, unmapped
from rollstream.data.examples import UnfitRow
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.user_input import one_line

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


def truth_of(value: object) -> bool | None:
    """A boolean in any spelling of a table, or None for another value."""
    word = _word(value)
    return True if word in _TRUE or word in _YES else False if word in _FALSE | _NO else None


def is_bad_word(value: object) -> bool:
    return _word(value) in _BAD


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
