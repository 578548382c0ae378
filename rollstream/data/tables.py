"""Makes rows of a table's cells, from CSV or from a sheet: finds the header, types the columns."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from rollstream.data.columns import Columns, folded
from rollstream.schemas.errors import InputError

# Longer digits are an id, and a leading zero makes one too.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE][-+][0-9]{2}")
_WITH_COMMA = re.compile(r"-?[0-9][0-9.]*(,[0-9]+)?")
_MESSAGES = re.compile(r"""\s*(\[\s*)?\{""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
_WORDS = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
_FLAGS = {"true": True, "false": False}
Record = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells."""

_USUAL_NAMES = {"id", "index", "answer", "solution", "label", "target", "ground_truth", "source"}


class NoValue(str):
    """A sheet's cell that has no value. The text says what it holds, and what to do."""


class ColumnType:
    """Infers a column's type. It is text unless each cell is a number, flag, list or object."""

    def __init__(self, name: str, columns: Columns) -> None:
        """An answer that looks like a list or an object, such as `[1, 2]`, is text."""
        self._name = name
        self._is_text = folded(name) in columns.text
        self._is_answer = folded(name) in columns.answers
        self._typed = self._numeric = not self._is_text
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


@dataclass(frozen=True)
class Header:
    separator: str
    """Empty for a sheet."""
    number: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return _names(self.cells)

    @property
    def spaced(self) -> bool:
        """Whether a space follows each separator, as in a table that was typed."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    def has(self, known: set[str]) -> int:
        """How many of these folded names it has."""
        return len(known & {folded(each.strip('"')) for each in self.names})


def find_header(starts: dict[str, list[Record]], known: set[str]) -> Header | None:
    """The row with the most known names. Without any, the first of the table's usual width.

    `starts` has the first rows as each possible separator splits them.
    """
    rows = [Header(separator, *record) for separator in starts for record in starts[separator]]
    if not rows:
        return None

    def known_names(row: Header) -> int:
        # A lone `text` or `history` below two full rows of its width is a cell of the table.
        above = [cells for number, cells in starts[row.separator] if number < row.number][-2:]
        full = [len(cells) == len(row.cells) > 1 and all(map(str.strip, cells)) for cells in above]
        lone = row.has(known | _USUAL_NAMES) == 1
        return 0 if lone and full == [True, True] else row.has(known)

    if known_names(best := max(rows, key=lambda row: (known_names(row), -row.number))):
        return best
    shapes = Counter((row.separator, len(row.cells)) for row in rows if len(row.cells) > 1)
    usual = max(shapes, key=shapes.__getitem__, default=None)
    wide = (row for row in rows if (row.separator, len(row.cells)) == usual)
    return next((row for row in wide if sum(map(bool, row.names)) > 1), rows[0])


def table_rows(
    records: Callable[[], Iterator[Record]], header: Header, name: str, columns: Columns
) -> Iterator[tuple[object, str]]:
    """The table's rows. `records` goes through those that are not blank, anew at each call."""
    heads = _names(next(cells for number, cells in records() if number >= header.number))
    names = [each for each in heads if each]
    for repeated in (each for each, count in Counter(names).items() if count > 1):
        raise InputError(f"{name}:{header.number}: the column {repeated!r} appears twice")

    # A column has one type, so all its cells are seen before the first row is made.
    types = {each: ColumnType(each, columns) for each in names}
    first_cell = source = ""
    for cells, source in _body(records(), name, header, heads):
        first_cell = next(iter(cells.values()), "")
        for column, cell in cells.items():
            types[column].see(cell, source)
    if folded(first_cell) in ("total", "total:", "totals", "grand_total"):
        raise InputError(f"{source}: the last row is a spreadsheet's total, not a task: remove it")
    if header.separator == ";":
        for each in types.values():
            each.refuse_decimal_commas()
    lower_case = {each.lower(): each for each in names if each.lower() not in names}
    for cells, source in _body(records(), name, header, heads):
        row = {column: types[column].value(cell, source) for column, cell in cells.items()}
        yield row | {lower: row[own] for lower, own in lower_case.items()}, source


def _body(
    records: Iterator[Record], name: str, header: Header, names: list[str]
) -> Iterator[tuple[dict[str, str], str]]:
    width = max(place for place, each in enumerate(names, start=1) if each or place == 1)
    for number, cells in records:
        if number < header.number or _names(cells) == names:  # joined files repeat the header
            continue
        # In a sheet no cell can slip into the next column, so one beside the table is a remark.
        if header.separator and (len(cells) < width or any(map(str.strip, cells[width:]))):
            raise InputError(
                f"{name}:{number}: the header in row {header.number} has {width} columns, but "
                f"this row has {len(cells)}: give each column a cell, and put a cell that holds "
                f'{header.separator!r} or a line break in "quotes"'
            )
        named = {n: cell for n, cell in zip(names, cells, strict=False) if n}
        if header.separator or any(map(str.strip, named.values())):
            yield named, f"{name}:{number}"


def _names(cells: list[str]) -> list[str]:
    return [cell.replace("\ufeff", "").strip() for cell in cells]
