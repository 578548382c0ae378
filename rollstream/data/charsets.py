"""Turns a data file's bytes into text, in the encoding that charset-normalizer finds best."""

import gzip
import io
import json
import re

from charset_normalizer import from_bytes

from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

# What Excel writes. The earlier one wins a tie.
_ALPHABETS = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256")
_CODE_PAGES = (*_ALPHABETS, "gb18030", "cp932", "cp949", "cp950")
# By the library's score alone, most French and Italian text is Central European.
_MARGINS = {"cp1252": 0.15}
# The library scores the sign in `£5` better as a Polish letter, so it is shown a no-break space.
_LONE_BYTE = re.compile(rb"(?<![@-\xff])[\x80-\xff](?![@-\xff])")
_BLOCK_BYTES, _MAX_BLOCKS, _SAMPLE_LINES = 2**20, 64, 200
_NOT_ASCII = bytes(range(128, 256))

Stream = io.BufferedReader | gzip.GzipFile


def open_text(stream: Stream, name: str, notes: list[str]) -> io.TextIOWrapper:
    """Adds a note for any encoding but UTF-8."""
    unicode = json.detect_encoding(stream.read(4))
    lines = _sample(stream)
    sample = _LONE_BYTE.sub(b"\xa0", b"\n".join(lines))
    # One at a time, or the library stops at Japanese, in which English with curly quotes is valid.
    scores = {
        each: (each != unicode, match.chaos - _MARGINS.get(each, 0), -match.coherence)
        for each in (unicode, *(_CODE_PAGES if unicode == "utf-8" else ()))
        for match in from_bytes(sample, cp_isolation=[each], preemptive_behaviour=False)
    }
    encoding = min(scores, key=scores.__getitem__, default=unicode)
    if encoding != unicode:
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
    """The first lines that are not ASCII."""
    stream.seek(0)
    blocks = (stream.read(_BLOCK_BYTES) for _ in range(_MAX_BLOCKS))
    block = next((each for each in blocks if not each.isascii()), b"")
    block += stream.readline(_BLOCK_BYTES) if block else b""
    if stream.read(1):
        block = block.rstrip(_NOT_ASCII)  # no half of a character
    return [line for line in block.splitlines() if not line.isascii()][:_SAMPLE_LINES]


def _refuse_a_mix(lines: list[bytes], name: str) -> None:
    """In a code page, the lines that are UTF-8 would be garbled. A few are so by chance."""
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
