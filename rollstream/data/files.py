"""Opens a data file and hands it to its reader. Only a table is known by its name."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from rollstream.data.arrow_rows import read_parquet
from rollstream.data.columns import Columns
from rollstream.data.json_files import SUPPORTED, read_json
from rollstream.data.tables import read_table
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import encoding_of

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
}
_TABLE_NAME = re.compile(r"\.([ct]sv)(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')


def read_rows(path: Path, name: str, columns: Columns) -> Iterator[tuple[object, str]]:
    """Each row with its source, in which the file is called `name`."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            head = stream.peek(64)
            _refuse_other_formats(head, name)
            if head.startswith(_PARQUET):
                yield from read_parquet(stream, name)
                return
            # Bad bytes pass here, so that the check of their row can name its line.
            with io.TextIOWrapper(stream, encoding_of(head), errors="surrogateescape") as text:
                if (table := _TABLE_NAME.search(path.name)) and not _JSON_START.match(head):
                    yield from read_table(text, name, columns, tabs=table[1].lower() == "tsv")
                else:
                    yield from read_json(text, name)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: the gzip file is damaged or cut off: {error}") from None
    except UnicodeError:
        raise InputError(f"{name}: this is not valid text: save the file as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read the data file {path}: {error.strerror or error}") from None


def _refuse_other_formats(head: bytes, name: str) -> None:
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer: fetch the data with `git lfs pull`")
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {what}, but {SUPPORTED}")
