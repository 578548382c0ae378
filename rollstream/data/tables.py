"""Makes rows of a table's cells, from CSV or from a sheet: finds the header, types the columns."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rollstream.data.cells import ColumnType
from rollstream.data.columns import Columns, folded
from rollstream.schemas.errors import InputError

Record = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells."""

_USUAL_NAMES = {"id", "index", "answer", "solution", "label", "target", "ground_truth", "source"}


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
    """`records` goes through the rows that are not blank, each time from the start."""
    names = [each for each in _from_header(records(), header)[0] if each]
    for repeated in (each for each, count in Counter(names).items() if count > 1):
        raise InputError(f"{name}:{header.number}: the column {repeated!r} appears twice")

    # A column has one type, so all its cells are seen before the first row is made.
    types = {
        each: ColumnType(
            each, is_text=folded(each) in columns.text, is_answer=folded(each) in columns.answers
        )
        for each in names
    }
    first_cell = source = ""
    for cells, source in _body(records(), name, header):
        first_cell = next(iter(cells.values()), "")
        for column, cell in cells.items():
            types[column].see(cell, source)
    if folded(first_cell) in ("total", "total:", "totals", "grand_total"):
        raise InputError(f"{source}: the last row is a spreadsheet's total, not a task: remove it")
    if header.separator == ";":
        for each in types.values():
            each.refuse_decimal_commas()
    lower_case = {each.lower(): each for each in names if each.lower() not in names}
    for cells, source in _body(records(), name, header):
        row = {column: types[column].value(cell, source) for column, cell in cells.items()}
        yield row | {lower: row[own] for lower, own in lower_case.items()}, source


def _from_header(records: Iterator[Record], header: Header) -> tuple[list[str], Iterator[Record]]:
    """The names, and the rows below them."""
    return _names(next(cells for number, cells in records if number >= header.number)), records


def _body(
    records: Iterator[Record], name: str, header: Header
) -> Iterator[tuple[dict[str, str], str]]:
    names, records = _from_header(records, header)
    width = max(place for place, each in enumerate(names, start=1) if each or place == 1)
    for number, cells in records:
        if _names(cells) == names:  # files joined end to end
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
