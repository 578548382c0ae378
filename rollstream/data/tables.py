"""Reads CSV and TSV: finds the header and the separator, and then the rows."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from rollstream.data import limits
from rollstream.data.cells import ColumnType
from rollstream.data.columns import Columns, folded
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

Record = tuple[int, list[str]]
"""The line on which a row begins, and its cells."""

_USUAL_NAMES = {"id", "index", "answer", "solution", "label", "target", "ground_truth", "source"}


@dataclass(frozen=True)
class _Header:
    separator: str
    line: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return _names(self.cells)

    @property
    def spaced(self) -> bool:
        """Whether a space follows each separator, as in a table that was typed."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def read_table(
    text: TextIO, name: str, columns: Columns, *, tabs: bool
) -> Iterator[tuple[object, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    if (header := _find_header(text, name, columns.known, "\t,;|" if tabs else ",;\t|")) is None:
        return
    names = [each for each in _names(next(_from_header(text, name, header))[1]) if each]
    for repeated in (each for each, count in Counter(names).items() if count > 1):
        raise InputError(f"{name}:{header.line}: the column {repeated!r} appears twice")

    # A column has one type, so all its cells are seen before the first row is made.
    types = {each: ColumnType(each, is_text=folded(each) in columns.text) for each in names}
    first_cell = source = ""
    for cells, source in _body(text, name, header):
        first_cell = next(iter(cells.values()), "")
        for column, cell in cells.items():
            types[column].see(cell, source)
    if folded(first_cell) in ("total", "total:", "totals", "grand_total"):
        raise InputError(f"{source}: the last row is a spreadsheet's total, not a task: remove it")
    if header.separator == ";":
        for each in types.values():
            each.refuse_decimal_commas()
    lower_case = {each.lower(): each for each in names if each.lower() not in names}
    for cells, source in _body(text, name, header):
        row = {column: types[column].value(cell, source) for column, cell in cells.items()}
        yield row | {lower: row[own] for lower, own in lower_case.items()}, source


def _find_header(text: TextIO, name: str, known: set[str], separators: str) -> _Header | None:
    """The row with the most known names. Without any, the first of the table's usual width."""
    starts = {separator: _first_rows(text, name, separator) for separator in separators}
    rows = [_Header(separator, *record) for separator in separators for record in starts[separator]]
    if not rows:
        return None

    def known_names(row: _Header) -> int:
        names = {folded(each.strip('"')) for each in row.names}
        count = len(names & known)
        # A lone `text` or `history` below two full rows of its width is a cell of the table.
        above = [cells for line, cells in starts[row.separator] if line < row.line][-2:]
        full = [len(cells) == len(row.cells) > 1 and all(map(str.strip, cells)) for cells in above]
        lone = len(names & (known | _USUAL_NAMES)) == 1
        return 0 if lone and full == [True, True] else count

    if known_names(best := max(rows, key=lambda row: (known_names(row), -row.line))):
        return best
    shapes = Counter((row.separator, len(row.cells)) for row in rows if len(row.cells) > 1)
    usual = max(shapes, key=shapes.__getitem__, default=None)
    wide = (row for row in rows if (row.separator, len(row.cells)) == usual)
    return next((row for row in wide if sum(map(bool, row.names)) > 1), rows[0])


def _first_rows(text: TextIO, name: str, separator: str) -> list[Record]:
    records = _records(text, name, separator, strict=False)
    found: list[Record] = []
    with suppress(csv.Error):  # the wrong separator can make one cell of the whole file
        found.extend(islice(records, limits.MAX_ROWS_ABOVE_HEADER + 1))
    return found


def _from_header(text: TextIO, name: str, header: _Header) -> Iterator[Record]:
    return _records(text, name, header.separator, first=header.line, spaced=header.spaced)


def _body(text: TextIO, name: str, header: _Header) -> Iterator[tuple[dict[str, str], str]]:
    records = _from_header(text, name, header)
    names = _names(next(records)[1])
    width = max(place for place, each in enumerate(names, start=1) if each or place == 1)
    for line, cells in records:
        if _names(cells) == names:  # files joined end to end
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise InputError(
                f"{name}:{line}: the header on line {header.line} has {width} columns, but this "
                f"row has {len(cells)}: give each column a cell, and put a cell that holds "
                f'{header.separator!r} or a line break in "quotes"'
            )
        yield {n: cell for n, cell in zip(names, cells, strict=False) if n}, f"{name}:{line}"


def _records(
    text: TextIO,
    name: str,
    separator: str,
    *,
    first: int = 1,
    spaced: bool = False,
    strict: bool = True,
) -> Iterator[Record]:
    """The rows that are not blank, from line `first` on."""
    lines = islice(_lines(text, name), first - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=strict)
    line = first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if not strict:
            raise
        raise InputError(
            f"{name}:{line}: a cell that begins with a quote must end with one, within "
            f"{limits.MAX_ROW_BYTES // 10**6} MB, and a quote inside it is written twice "
            f"({one_line(error)})"
        ) from None


def _lines(text: TextIO, name: str) -> Iterator[str]:
    text.seek(0)
    size = 0
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW_BYTES + 1), ""), 1):
        size += len(line)
        if len(line) > limits.MAX_ROW_BYTES:
            raise InputError(f"{name}:{number}: {limits.ROW_TOO_LARGE}")
        if size > limits.MAX_DATA_BYTES:
            raise InputError(f"{name}: {limits.DATA_TOO_LARGE}")
        yield line


def _names(cells: list[str]) -> list[str]:
    return [cell.replace("\ufeff", "").strip() for cell in cells]
