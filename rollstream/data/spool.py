"""Keeps checked rows in a temporary file, so that memory holds only where each one begins."""

import datetime
import decimal
import json
import os
import tempfile
import weakref
from array import array

from rollstream.data import limits
from rollstream.data.columns import Row
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import deeper_than

_FLUSH_BYTES = 2**20


class Spool:
    """The rows as they were checked, whatever becomes of the user's file."""

    def __init__(self) -> None:
        # The file has no name, so it goes with the process however that ends.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q", [0])
        self._unwritten = bytearray()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def append(self, encoded_row: bytes, source: str) -> None:
        entry = b"%b\0%b" % (encoded_row, source.encode())
        self._unwritten += entry
        self._offsets.append(self.size + len(entry))
        if len(self._unwritten) >= _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        try:
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            raise InputError(
                f"cannot keep a copy of the data in {tempfile.gettempdir()}: {error.strerror} "
                "(TMPDIR names another folder)"
            ) from None

    def read(self, index: int) -> tuple[Row, str]:
        start, end = self._offsets[index], self._offsets[index + 1]
        row, _, source = os.pread(self._file.fileno(), end - start, start).partition(b"\0")
        return json.loads(row), source.decode()


def encode_row(row: Row) -> bytes:
    """The row as JSON, which is also how it travels in a ticket."""
    try:
        encoded = _encode(row).encode()
    except (TypeError, ValueError, RecursionError):
        raise InputError(_why_not_json(row)) from None
    if len(encoded) > limits.MAX_ROW_BYTES:
        raise InputError(limits.ROW_TOO_LARGE)
    may_be_deep = encoded.count(b"[") + encoded.count(b"{") > limits.MAX_ROW_DEPTH
    if may_be_deep and deeper_than(row, limits.MAX_ROW_DEPTH):
        raise InputError(limits.ROW_TOO_DEEP)
    return encoded


def _from_arrow(value: object) -> object:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return int(value) if value == int(value) else float(value)
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_from_arrow
).encode


def _why_not_json(row: Row) -> str:
    for field, value in row.items():
        try:
            _encode({field: value}).encode()
        except UnicodeError:
            return f"the field {field!r} is not valid Unicode: save the file as UTF-8"
        except ValueError:
            return f"the field {field!r} holds NaN or infinity, which JSON does not have: use null"
        except TypeError as error:
            return f"the field {field!r} cannot travel as JSON: {error}"
        except RecursionError:
            break
    return limits.ROW_TOO_DEEP
