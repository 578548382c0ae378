"""Opens a data file and hands it to its reader. Only CSV and plain text are known by name."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rollstream.data.arrow import read_parquet
from rollstream.data.columns import Columns, folded
from rollstream.data.csv_files import read_csv
from rollstream.data.json_files import SUPPORTED, read_json
from rollstream.data.splits import Split
from rollstream.data.text_files import open_text, read_lines
from rollstream.data.workbooks import is_workbook, read_workbook
from rollstream.schemas.errors import InputError

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_ZIP = b"PK\x03\x04"
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    _ZIP: "a zip archive, or a spreadsheet that is not .xlsx",
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    b"\x28\xb5\x2f\xfd": "zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
}
_ENDING = re.compile(r"\.(csv|tsv|txt)(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_TRAINING = Split(None, held_out=False)


def read_rows(
    path: Path,
    name: str,
    columns: Columns,
    split: Split = _TRAINING,
    notes: list[str] | None = None,
) -> Iterator[tuple[object, str]]:
    """Each row with its source, in which the file is called `name`.

    `split` picks a workbook's sheet. What the user should know is added to `notes`.
    """
    notes = [] if notes is None else notes
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            head = stream.peek(64)
            if head.startswith(_ZIP) and is_workbook(stream, name):
                yield from read_workbook(stream, name, columns, split, notes)
                return
            _refuse_other_formats(head, name)
            if head.startswith(_PARQUET):
                yield from read_parquet(stream, name)
                return
            with open_text(stream, name, notes) as text:
                ending = found[1].lower() if (found := _ENDING.search(path.name)) else None
                yield from _text_rows(text, ending, name, columns, notes)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: the gzip file is damaged or cut off: {error}") from None
    except UnicodeError:
        raise InputError(f"{name}: this is not valid text: save the file as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read the data file {path}: {error.strerror or error}") from None


def _text_rows(
    text: TextIO, ending: str | None, name: str, columns: Columns, notes: list[str]
) -> Iterator[tuple[object, str]]:
    start = text.read(4096)
    text.seek(0)
    if ending is None or _JSON_START.match(start):
        return read_json(text, name)
    # Excel names its tab-separated files .txt.
    names = set(map(folded, start.partition("\n")[0].split("\t")))
    if ending == "txt" and not (len(names) > 1 and names & columns.known):
        return read_lines(text, name)
    return read_csv(text, name, columns, notes, tabs=ending != "csv")


def _refuse_other_formats(head: bytes, name: str) -> None:
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer: fetch the data with `git lfs pull`")
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {what}, but {SUPPORTED}")
