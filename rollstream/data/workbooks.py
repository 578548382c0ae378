"""Reads one sheet of an Excel workbook as a table, with the text that its cells have in CSV."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from xml.etree.ElementTree import iterparse

from rollstream.data import limits
from rollstream.data.columns import Columns, folded
from rollstream.data.splits import Split
from rollstream.data.tables import Header, NoValue, Record, find_header, table_rows
from rollstream.schemas.errors import InputError, one_line

_WORKBOOK = "xl/workbook.xml"
_NOT_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')
_LAST_ROW = 2**20
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
_UNCALCULATED = NoValue(
    "a formula whose result was not saved: have a spreadsheet program calculate and save the file"
)


def is_workbook(file: io.BufferedIOBase, name: str) -> bool:
    with _reading(name):
        return _WORKBOOK in zipfile.ZipFile(file).namelist()


def read_workbook(
    file: io.BufferedIOBase, name: str, columns: Columns, split: Split, notes: list[str]
) -> Iterator[tuple[object, str]]:
    import openpyxl  # slow to import

    with _reading(name):
        archive = zipfile.ZipFile(file)
        # zipfile unpacks no more than a part declares.
        if sum(part.file_size for part in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise InputError(f"{name}: {limits.WORKBOOK_TOO_LARGE}")
        calculated = not _NOT_CALCULATED.search(archive.read(_WORKBOOK))
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet, among_several = _choose(book.worksheets, name, columns, split)
        if among_several:
            notes.append(f"{name}: only the sheet {sheet.title!r} is read ({split.key})")
            name = f"{name}[{sheet.title}]"
        records = sheet_records(sheet, name, calculated=calculated)
    if header := _header(records, columns):
        yield from table_rows(lambda: iter(records), header, name, columns)


def _choose(sheets: list[Any], name: str, columns: Columns, split: Split) -> tuple[Any, bool]:
    """The sheet that is meant, and whether there was a choice."""
    if not sheets:  # as openpyxl sees Strict Open XML
        raise InputError(f'{name} has no sheet that can be read: save it as "Excel Workbook"')
    for sheet in sheets:
        if split.name and folded(sheet.title) == folded(split.name):
            return sheet, len(sheets) > 1
    shown = {sheet.title: sheet for sheet in sheets if sheet.sheet_state == "visible"}
    starts = {title: sheet_records(sheet, name, start_only=True) for title, sheet in shown.items()}
    if not (filled := [title for title in shown if starts[title]]):
        raise InputError(f"{name} has no rows")
    if len(filled) == 1:
        return shown[filled[0]], False
    fitting = split.among(filled)
    if len(fitting) > 1:  # a sheet of notes has none of the columns
        headers = {title: _header(starts[title], columns) for title in fitting}
        fitting = [title for title, each in headers.items() if each and each.has(columns.known)]
    if len(fitting) != 1:
        raise InputError(
            f"{name} has the sheets {one_line(', '.join(map(repr, filled)))}: name one in "
            f"{split.key}, or rename it to {'test' if split.held_out else 'train'!r}"
        )
    return shown[fitting[0]], True


def _header(records: list[Record], columns: Columns) -> Header | None:
    return find_header({"": records[: limits.MAX_ROWS_ABOVE_HEADER + 1]}, columns.known)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it drops
            yield
    except InputError:
        raise
    except Exception as error:  # openpyxl has no common base for its errors
        cause = one_line(error.__cause__ or error, 150)
        raise InputError(f"{name} is a workbook or zip archive, but damaged: {cause}") from None


@dataclass
class _SheetLayout:
    """What openpyxl leaves out when it streams a sheet's values."""

    merged: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """By first row, the column and the last row of each merged range."""
    uncalculated: set[str] = field(default_factory=set)


def sheet_records(
    sheet: Any, name: str, *, calculated: bool = True, start_only: bool = False
) -> list[Record]:
    """The rows that are not blank, all of one width."""
    rows = _rows(sheet, name, _SheetLayout() if start_only else _layout(sheet, calculated))
    records = list(islice(rows, limits.MAX_ROWS_ABOVE_HEADER + 1 if start_only else None))
    width = max((len(cells) for _, cells in records), default=0)
    if width * len(records) > limits.MAX_SHEET_CELLS:
        raise InputError(f"{name}: {limits.WORKBOOK_TOO_LARGE}")
    for _, cells in records:
        cells += [""] * (width - len(cells))
    return records


def _rows(sheet: Any, name: str, layout: _SheetLayout) -> Iterator[Record]:
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some programs declare too few rows
    spanning: dict[int, tuple[str, int]] = {}
    count = 0
    for number, row in enumerate(sheet.iter_rows(), start=1):
        count += max(len(row), len(spanning), 1)
        if count > limits.MAX_SHEET_CELLS or number > _LAST_ROW:
            raise InputError(f"{name}: {limits.WORKBOOK_TOO_LARGE}")
        cells = {n: _text(cell, layout) for n, cell in enumerate(row) if cell is not EMPTY_CELL}
        cells = {column: text for column, text in cells.items() if text}
        has_own = any(map(str.strip, cells.values()))
        spanning = {column: span for column, span in spanning.items() if span[1] >= number}
        cells |= {column: text for column, (text, _) in spanning.items()}
        for column, last in layout.merged.get(number, ()):
            spanning[column] = cells.get(column, ""), last
        if has_own:
            count += max(max(cells) - len(row), 0)
            yield number, [cells.get(column, "") for column in range(max(cells) + 1)]


def _layout(sheet: Any, calculated: bool) -> _SheetLayout:
    from openpyxl.utils import range_boundaries

    layout = _SheetLayout()
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "c" and element.find("{*}f") is not None:
                value = element.findtext("{*}v") or element.findtext("{*}is/{*}t")
                # XlsxWriter saves 0 for every result, and asks to have them calculated.
                if not (value or element.get("t") == "str") or (value == "0" and not calculated):
                    layout.uncalculated.add(element.get("r", ""))
            elif tag == "mergeCell":
                column, first, _, last = range_boundaries(element.get("ref"))
                if first and column:
                    layout.merged.setdefault(first, []).append((column - 1, last))
            if tag in ("row", "mergeCell"):
                element.clear()
    return layout


def _text(cell: Any, layout: _SheetLayout) -> str:
    if layout.uncalculated and cell.coordinate in layout.uncalculated:
        return _UNCALCULATED
    if cell.data_type == "e":
        return NoValue(f"the error {cell.value}: mend or clear the cell {cell.coordinate}")
    match value := cell.value:
        case None:
            return ""
        case str():
            text = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
            return re.sub(r"\r\n?", "\n", text)
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, _LITERAL.sub("", cell.number_format).partition(";")[0])
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case _:
            return str(value).removesuffix(" 00:00:00")


def _number(value: float, form: str) -> str:
    """A number's text, with Excel's 15 digits and never rounded to what the cell shows."""
    if "%" in form:
        exact = f"{value * 100:.15g}"
        shown = f"{value * 100:.{form.partition('.')[2].count('0')}f}"
        return f"{shown if float(shown) == float(exact) else exact}%"
    if value == int(value) and (isinstance(value, int) or abs(value) < 1e15):
        return str(int(value)).zfill(len(form) if set(form) == {"0"} else 0)
    return f"{value:.15g}"
