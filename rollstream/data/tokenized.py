"""Reads a row that was tokenised beforehand."""

from rollstream.data.columns import Row
from rollstream.data.examples import Tokenized
from rollstream.data.messages import as_text, field
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

_IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks")


def tokenized_in(row: Row) -> Tokenized:
    """A token is trained if every mask that the row has says so."""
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
    try:
        if isinstance(value, str | int | float) and int(value) == float(value):
            return int(value)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"must be a list of whole numbers, but holds {one_line(repr(value), 60)}")
