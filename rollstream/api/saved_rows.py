"""Saves the rows that a dict recipe holds as a JSONL file, which any recipe can name."""

import io
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from rollstream.data import limits
from rollstream.data.arrow import without_padding
from rollstream.data.splits import SAVED_ROWS
from rollstream.data.tasks import encode_row
from rollstream.images.files import as_data_url
from rollstream.schemas.errors import InputError, one_line


def save_rows(key: str, rows: Any, folder: Path) -> str:
    """Returns the file's path. The same rows give the same name."""
    digest, draft = xxhash.xxh3_64(), folder / "draft"
    with draft.open("wb") as file:
        for number, row in enumerate(_rows_in(key, rows), start=1):
            try:
                if not isinstance(row, Mapping):
                    raise InputError(f"a row is a dict, such as {{'prompt': ...}}: {one_line(row)}")
                line = encode_row(_plain(row, limits.MAX_ROW_DEPTH)) + b"\n"
            except InputError as error:
                raise InputError(f"{key}, row {number}: {error}") from None
            digest.update(line)
            file.write(line)
            if number > limits.MAX_ROWS or file.tell() > limits.MAX_DATA_BYTES:
                raise InputError(f"{key} has more than {limits.MAX_ROWS:,} rows, or 200 GB")
        if not file.tell():
            raise InputError(f"{key} has no rows")
    name = f"{key.replace('.', '_')}_{digest.hexdigest()[:12]}{SAVED_ROWS}"
    return str(draft.rename(folder / name))


def has_sets(given: Any) -> bool:
    """Whether these are named sets, and not all splits of a data set, of which one trains."""
    is_splits = any(_is(given, "datasets", each) for each in ("DatasetDict", "IterableDatasetDict"))
    return isinstance(given, Mapping) and not (is_splits and "train" in given)


def _rows_in(key: str, given: Any) -> Any:
    if _is(given, "pandas", "DataFrame"):
        return (without_padding(row) for row in given.to_dict("records"))
    if _is(given, "datasets", "Dataset") and given.format["type"] != "custom":
        given = given.with_format(None)  # a tensor would have NaN for a missing value
    if _is(given, "datasets", "Dataset") or _is(given, "datasets", "IterableDataset"):
        return map(without_padding, given)
    if isinstance(given, Mapping):
        raise InputError(
            f"{key} takes rows, not a dict of {one_line(list(given))}: pick one if they are "
            "splits, or give columns as pandas.DataFrame(columns)"
        )
    try:
        return iter(given)
    except TypeError:
        raise InputError(f"{key} takes a path or rows, not a {type(given).__name__}") from None


def _plain(value: Any, levels: int) -> Any:
    """With what a file would hold in place of arrays, paths and images."""
    if levels < 0:
        raise InputError(limits.ROW_TOO_DEEP)
    if isinstance(value, Mapping):
        return {name: _plain(each, levels - 1) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, levels - 1) for each in value]
    if "pandas" in sys.modules and (value is (pd := sys.modules["pandas"]).NaT or value is pd.NA):
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is(value, "PIL.Image", "Image"):
        value.save(encoded := io.BytesIO(), value.format or "PNG", quality=95)
        return as_data_url(encoded.getvalue())
    if isinstance(value, bytes):  # in a row, only an image may be bytes
        return as_data_url(value)
    return _plain(value.tolist(), levels - 1) if hasattr(value, "tolist") else value


def _is(value: object, module: str, kind: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))
