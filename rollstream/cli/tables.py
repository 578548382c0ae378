"""Printing lists: in aligned columns, and a page at a time."""

from collections.abc import Sequence

from rollstream.terminal import printable, say


def say_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def say_next_page(total: int, skip: int, limit: int) -> None:
    if limit and (more := total - skip - limit) > 0:
        say(f"{more:,} more: add --skip {skip + limit}")
