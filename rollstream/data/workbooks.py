"""Reads one sheet of an Excel workbook as a table."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollstream.data import limits
from rollstream.data.columns import Columns, folded
from rollstream.data.sheets import sheet_records
from rollstream.data.splits import Split
from rollstream.data.tables import Header, Record, find_header, table_rows
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

_WORKBOOK = "xl/workbook.xml"
_NOT_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')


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
