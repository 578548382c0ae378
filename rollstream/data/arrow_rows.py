"""Reads Parquet, and undoes what Arrow adds to rows."""

import io
import math
from collections.abc import Iterator
from typing import Any

from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20
_OF_MESSAGES_OR_TOOLS = {"role", "from", "function", "parameters"}


def read_parquet(file: io.BufferedIOBase, name: str) -> Iterator[tuple[object, str]]:
    import pyarrow.parquet  # type: ignore[import-untyped]  # slow to import

    try:
        # Without a buffer a whole row group is read at once, and many files have only one.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(rows, start=1):
            yield without_padding(row), f"{name}:{number}"
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is Parquet, but damaged or cut off: {one_line(error)}") from None


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives all messages, and all tools, one shape, and fills the gaps with nulls."""
    return {name: _unpadded(value) for name, value in row.items()}


def _unpadded(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):  # what pandas has for a missing number
        return None
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and first.keys() & _OF_MESSAGES_OR_TOOLS:
        return without_nulls(value)
    return value


def without_nulls(value: Any, but: tuple[str, ...] = ()) -> Any:
    if isinstance(value, list):
        return [without_nulls(item, but) for item in value]
    if isinstance(value, dict):
        return {k: without_nulls(v, but) for k, v in value.items() if v is not None or k in but}
    return value
