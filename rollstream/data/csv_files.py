"""Reads CSV and TSV: finds the separator, and splits the text into rows of cells."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TextIO

from rollstream.data import limits
from rollstream.data.columns import Columns
from rollstream.data.tables import Header, Record, find_header, table_rows
from rollstream.data.text_files import lines_of
from rollstream.schemas.errors import InputError, one_line

_SEPARATOR_LINE = re.compile(r'"?sep=([^"\w\n])"?[,;\t ]*\n', re.IGNORECASE)
_EXCEL_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}


def read_csv(
    text: TextIO, name: str, columns: Columns, notes: list[str], *, tabs: bool
) -> Iterator[tuple[object, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    separators = _declared_separator(text) or ("\t,;|" if tabs else ",;\t|")
    starts = {each: _first_rows(text, name, each) for each in separators}
    if (header := find_header(starts, columns.known)) is None:
        return
    merged: set[int] = set()
    errors: set[int] = set()

    def records() -> Iterator[Record]:
        for number, cells in _records(text, name, header.separator, header):
            if _looks_like_rows(cells, header):
                merged.add(number)
            if not _EXCEL_ERRORS.isdisjoint(cells):
                errors.add(number)
            yield number, cells

    yield from table_rows(records, header, name, columns)
    if merged:
        notes.append(
            f"{name}:{min(merged)}: a quoted cell spans lines that look like rows of their "
            f"own ({len(merged):,} such in all): if they are, close its quote"
        )
    if errors:
        notes.append(
            f"{name}:{min(errors)}: a spreadsheet's error, such as #N/A, is read as text "
            f"(in {len(errors):,} of the rows): if it is not meant, mend or clear the cell"
        )


def _looks_like_rows(cells: list[str], header: Header) -> bool:
    """Whether an open quote, and a later one that ends a cell, may have merged several rows."""
    first, *others = header.separator.join(cells).split("\n")
    if not (others := [line for line in others if line.strip()]):
        return False
    counts = [line.count(header.separator) + 1 for line in (first, *others)]
    return min(counts) >= len(cells) and set(counts[1:-1]) <= {len(cells)}


def _declared_separator(text: TextIO) -> str | None:
    text.seek(0)
    found = _SEPARATOR_LINE.fullmatch(text.readline(1000))
    return found[1] if found else None


def _first_rows(text: TextIO, name: str, separator: str) -> list[Record]:
    found: list[Record] = []
    with suppress(csv.Error):  # the wrong separator can make one cell of the whole file
        found.extend(islice(_records(text, name, separator), limits.MAX_ROWS_ABOVE_HEADER + 1))
    return found


def _records(
    text: TextIO, name: str, separator: str, header: Header | None = None
) -> Iterator[Record]:
    """The rows that are not blank. With a header, those from it on, whose quotes must be right."""
    hidden = 1 if _declared_separator(text) else 0  # Excel does not count that line
    lines = islice(lines_of(text, name), hidden, None)
    number = header.number if header else 1
    for _ in islice(csv.reader(lines, delimiter=separator), number - 1):
        pass
    spaced = header is not None and header.spaced
    try:
        for cells in csv.reader(
            lines, delimiter=separator, skipinitialspace=spaced, strict=header is not None
        ):
            if any(map(str.strip, cells)):
                yield number, cells
            number += 1
    except csv.Error as error:
        if header is None:
            raise
        raise InputError(
            f"{name}:{number}: a cell that begins with a quote must end with one, within "
            f"{limits.MAX_ROW_BYTES // 10**6} MB, and a quote inside it is written twice "
            f"({one_line(error)})"
        ) from None
