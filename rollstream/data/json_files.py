"""Reads rows from JSONL or a JSON array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from rollstream.data import limits
from rollstream.schemas.errors import InputError, one_line

SUPPORTED = (
    "data must be JSONL (one JSON object a line), a JSON array, Parquet, an .xlsx workbook, "
    "a table named .csv or .tsv, or text named .txt, gzipped or not"
)
# Files that were joined end to end have a byte-order mark in the middle.
_GAP = re.compile(r"[\s,\ufeff]+")
_READ_AHEAD = limits.MAX_ROW_BYTES + 16


def read_json(text: TextIO, name: str) -> Iterator[tuple[object, str]]:
    scanner = _Scanner(text, name)
    first = scanner.peek()
    if first == "[":
        yield from _array_rows(scanner)
    elif first in ("{", ""):
        while scanner.peek():
            source = scanner.source
            yield scanner.value(), source
    else:
        raise InputError(f"{scanner.source}: this is not a JSON object: {SUPPORTED}")


def _array_rows(scanner: "_Scanner") -> Iterator[tuple[object, str]]:
    scanner.skip(1)
    count = 0
    while (character := scanner.peek()) != "]":
        if not character:
            raise InputError(f"{scanner.source}: the file ends before its array does")
        count += 1
        source = f"{scanner.source} (row {count})"  # a whole array may be on one line
        yield scanner.value(), source
    scanner.skip(1)
    if scanner.peek():
        raise InputError(f"{scanner.source}: there is more after the array, but {SUPPORTED}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, value in pairs:
        if field in fields:
            raise ValueError(f"the field {field!r} appears twice")
        fields[field] = value
    return fields


class _Scanner:
    """Walks over JSON values while holding only a few rows' worth of the file."""

    _decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._text = ""
        self._position = 0
        self._line = 1
        self._read = 0
        self._ended = False

    @property
    def source(self) -> str:
        return f"{self._name}:{self._line}"

    def peek(self) -> str:
        """Moves to the next value and returns its first character, or nothing at the end."""
        self._fill()
        while gap := _GAP.match(self._text, self._position):
            self.skip(len(gap[0]))
            self._fill()
        return self._text[self._position : self._position + 1]

    def skip(self, length: int) -> None:
        self._line += self._text.count("\n", self._position, self._position + length)
        self._position += length

    def value(self) -> object:
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.source}: {self._explain(error)}") from None
        except RecursionError:
            raise InputError(f"{self.source}: {limits.ROW_TOO_DEEP}") from None
        except ValueError as error:
            raise InputError(f"{self.source}: {one_line(error)}") from None
        self.skip(end - self._position)
        return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        stopped = len(self._text) if error.msg.startswith("Unterminated") else error.pos
        if stopped - self._position > limits.MAX_ROW_BYTES:
            return limits.ROW_TOO_LARGE
        line = self._line + self._text.count("\n", self._position, error.pos)
        problem = error.msg.removesuffix(" at")
        return f"the row is not valid JSON: {problem} at line {line}, column {error.colno}"

    def _fill(self) -> None:
        if self._ended or len(self._text) - self._position >= _READ_AHEAD:
            return
        more = self._file.read(2 * _READ_AHEAD)
        self._read += len(more)
        if self._read > limits.MAX_DATA_BYTES:
            raise InputError(f"{self._name}: {limits.DATA_TOO_LARGE}")
        self._ended = not more
        self._text, self._position = self._text[self._position :] + more, 0
