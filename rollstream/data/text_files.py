"""Reads text line by line."""

from collections.abc import Iterator
from typing import TextIO

from rollstream.data import limits
from rollstream.schemas.errors import InputError


def read_lines(text: TextIO, name: str) -> Iterator[tuple[object, str]]:
    """A row with the field `text` for each line that is not blank."""
    for number, line in enumerate(lines_of(text, name), start=1):
        if line.strip():
            yield {"text": line.removesuffix("\n")}, f"{name}:{number}"


def lines_of(text: TextIO, name: str) -> Iterator[str]:
    text.seek(0)
    size = 0
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW_BYTES + 1), ""), 1):
        size += len(line)
        if len(line) > limits.MAX_ROW_BYTES:
            raise InputError(f"{name}:{number}: {limits.ROW_TOO_LARGE}")
        if size > limits.MAX_DATA_BYTES:
            raise InputError(f"{name}: {limits.DATA_TOO_LARGE}")
        yield line
