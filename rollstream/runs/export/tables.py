"""Writing rows to a JSONL or Parquet file, whole or not at all."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rollstream.schemas.errors import InputError

Row = dict[str, Any]
Write = Callable[[Row], object]
Size = Callable[[Row], int]

_ROW_GROUP_TOKENS = 2**18  # bounds the memory


def require_new_table(target: Path) -> None:
    if target.suffix.lower() not in _FORMATS:
        raise InputError(f"{target} must end in {' or '.join(_FORMATS)}, which picks the format")
    if os.path.lexists(target):
        raise InputError(f"{target} exists already: name a new file")


@contextmanager
def new_table(target: Path, schema: pa.Schema, size: Size) -> Iterator[Write]:
    """Yields a function that adds a row. `size` says how many tokens' worth of memory one takes."""
    require_new_table(target)
    folder = target.absolute().parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch:
        draft = Path(scratch, target.name)
        with _FORMATS[target.suffix.lower()](draft, schema, size) as write:
            yield write
        draft.rename(target)


@contextmanager
def _jsonl(path: Path, schema: pa.Schema, size: Size) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        yield lambda row: file.write(json.dumps(row) + "\n")


@contextmanager
def _parquet(path: Path, schema: pa.Schema, size: Size) -> Iterator[Write]:
    rows: list[Row] = []
    tokens = 0

    def write(row: Row) -> None:
        nonlocal tokens
        rows.append(row)
        tokens += size(row)
        if tokens >= _ROW_GROUP_TOKENS:
            writer.write_table(pa.Table.from_pylist(rows, schema))
            rows.clear()
            tokens = 0

    with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        yield write
        if rows:
            writer.write_table(pa.Table.from_pylist(rows, schema))


_FORMATS: dict[str, Callable[[Path, pa.Schema, Size], AbstractContextManager[Write]]] = {
    ".jsonl": _jsonl,
    ".parquet": _parquet,
}
