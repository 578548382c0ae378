"""Gives a table's cells the values that the same rows would have in JSON."""

import ast
import json
import re
from contextlib import suppress

from rollstream.schemas.errors import InputError

# Longer digits are an id, and a leading zero makes one too.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE][-+][0-9]{2}")
_WITH_COMMA = re.compile(r"-?[0-9][0-9.]*(,[0-9]+)?")
_MESSAGES = re.compile(r"""\s*(\[\s*)?\{""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
_WORDS = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
_FLAGS = {"true": True, "false": False}


class NoValue(str):
    """A sheet's cell that has no value. The text says what it holds, and what to do."""


class ColumnType:
    """A column stays text unless every cell of it is a number, a flag, or a list or object."""

    def __init__(self, name: str, *, is_text: bool, is_answer: bool) -> None:
        """An answer that looks like a list or an object, such as `[1, 2]`, is text."""
        self._name = name
        self._is_text = is_text
        self._is_answer = is_answer
        self._typed = not is_text
        self._numeric = not is_text
        self._first_comma: tuple[str, str] | None = None

    def see(self, cell: str, source: str) -> None:
        if isinstance(cell, NoValue):
            raise InputError(f"{source}: the column {self._name!r} holds {cell}")
        if not (self._typed or self._numeric) or not (cell := cell.strip()):
            return
        if self._is_answer and cell[0] in "[{":
            self._typed = False
        self._typed = self._typed and _typed(cell) is not None
        self._numeric = self._numeric and bool(_WITH_COMMA.fullmatch(cell))
        if self._numeric and "," in cell:
            self._first_comma = self._first_comma or (source, cell)

    def refuse_decimal_commas(self) -> None:
        if self._numeric and self._first_comma:
            source, cell = self._first_comma
            raise InputError(
                f"{source}: the comma in {cell!r} (column {self._name!r}) may mark decimals or "
                "thousands: save numbers as 1234.5, or use JSONL if this is text"
            )

    def value(self, cell: str, source: str) -> object:
        if not cell.strip():
            return "" if self._is_text else None
        if self._typed:
            return _typed(cell.strip())
        if not (_MESSAGES.match(cell) and _SPEAKER.search(cell) and _WORDS.search(cell)):
            return cell
        if (messages := _nested(cell.strip())) is None:
            raise InputError(
                f"{source}: the column {self._name!r} holds messages that are not valid JSON"
            )
        return messages


def _typed(cell: str) -> object | None:
    digits = cell.replace("\N{MINUS SIGN}", "-")
    if _SCIENTIFIC.fullmatch(digits):
        return float(digits)
    if _NUMBER.fullmatch(digits):
        number = json.loads(digits)
        # Only if nothing is lost: 1.10 may be a version.
        return number if str(number) == digits else None
    return _nested(cell) if cell[0] in "[{" else _FLAGS.get(cell.lower())


def _nested(cell: str) -> object | None:
    """JSON, or Python's notation, in which pandas writes lists."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(cell), list | dict):
                return value
    return None
