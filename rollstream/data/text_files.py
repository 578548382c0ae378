"""Reads a data file as text, in the encoding that chardet finds."""

import gzip
import io
import re
from collections.abc import Iterator
from typing import TextIO

import chardet

from rollstream.data import limits
from rollstream.schemas.errors import InputError, one_line

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Excel writes.
_CODE_PAGES = (*(f"cp{n}" for n in (*range(1250, 1258), 874, 932, 949)), "gb18030", "big5hkscs")
# A few accents give scores that are noise, and then Western is by far the likeliest.
_PRIORS: dict[str | None, float] = {"cp1252": 0.035}
_IN_A_WORD = re.compile(rb"[A-Za-z\x80-\xff][\x80-\xff]|[\x80-\xff][A-Za-z]|\0")
_BLOCK_BYTES, _MAX_BLOCKS = 2**17, 512

Stream = io.BufferedReader | gzip.GzipFile


def open_text(stream: Stream, name: str, notes: list[str]) -> io.TextIOWrapper:
    """Opens the stream as text, and adds a note for any encoding but UTF-8."""
    lines = _sample(stream)
    guesses = chardet.detect_all(
        b"".join(lines),
        ignore_threshold=True,
        include_encodings=_UNICODE + _CODE_PAGES,
        compat_names=False,
    )
    found = max(guesses, key=lambda each: each["confidence"] + _PRIORS.get(each["encoding"], 0))
    encoding = (found["encoding"] or "ascii").replace("ascii", "utf-8")
    if encoding in _CODE_PAGES:
        lines = [line for line in lines if not line.isascii()]
        _refuse_a_mix(lines, name)
        example = _excerpt(max((line.decode(encoding, "replace") for line in lines), key=_variety))
        notes.append(
            f"{name} is not UTF-8, and is read as {encoding}, as in {example!r}: "
            'if that looks wrong, save it as UTF-8 (in Excel, "CSV UTF-8")'
        )
    elif not encoding.startswith("utf-8"):
        notes.append(f"{name} is read as {encoding.upper()}")
    stream.seek(0)
    # Bad bytes pass here, so that the check of their row can name it.
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _sample(stream: Stream) -> list[bytes]:
    """Lines of the first block that is not plain ASCII: those with foreign words, if it has any."""
    stream.seek(0)
    blocks = (stream.read(_BLOCK_BYTES) + stream.readline(4096) for _ in range(_MAX_BLOCKS))
    block = next((each for each in blocks if not each.isascii() or b"\0" in each), b"")
    block += stream.read(3) if block else b""  # its only character of UTF-8 may have been cut
    lines = block.splitlines(keepends=True)
    return list(filter(_IN_A_WORD.search, lines)) or lines


def _refuse_a_mix(lines: list[bytes], name: str) -> None:
    """Refuses a code page's file with lines in UTF-8, beyond the few that are so by chance."""
    others = [line for line in lines if line.decode(errors="ignore").encode() != line]
    if len(others) < 0.9 * len(lines):
        example = _excerpt(others[0].decode(errors="replace"))
        raise InputError(
            f"{name} mixes UTF-8 with another encoding, as in {example!r}: save it all as UTF-8"
        )


def _variety(line: str) -> int:
    return sum(not character.isascii() for character in set(line))


def _excerpt(line: str) -> str:
    first = next((place for place, each in enumerate(line) if not each.isascii()), 0)
    return one_line(line[max(first - 30, 0) :], 80)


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
