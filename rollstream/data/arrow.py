"""Reads the rows that come through Arrow: Parquet files, and data sets on the Hugging Face hub."""

import io
import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from rollstream.data.limits import DATA_TOO_LARGE, MAX_DATA_BYTES
from rollstream.data.splits import Split
from rollstream.schemas.errors import InputError, one_line, to_install

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20
_OF_MESSAGES_OR_TOOLS = {"role", "from", "function", "parameters"}
HUB_TIMEOUT = 5.0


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
    """Drops the nulls with which Arrow gives all messages, and all tools, one shape."""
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


def read_hub_rows(name: str, subset: str | None, split: Split) -> Iterator[tuple[object, str]]:
    if find_spec("datasets") is None:
        raise InputError(
            f"the data {name} is not a file or folder. Reading it from the hub needs `datasets`: "
            + to_install("hub")
        )
    splits = _load(name, subset, _outage(name))
    chosen = _choose(name, list(splits), split)
    rows = splits[chosen]
    if rows.data.nbytes > MAX_DATA_BYTES:
        raise InputError(f"{name}: {DATA_TOO_LARGE}")
    label = name if chosen == "train" else f"{name}[{chosen}]"
    for number, row in enumerate(rows, start=1):
        yield without_padding(row), f"{label}:{number}"


def _choose(name: str, names: list[str], split: Split) -> str:
    if (usual := split.name or "train") in names and (split.name or not split.held_out):
        return usual
    fitting = [] if split.name else split.among(names)
    if len(fitting) != 1:
        raise InputError(f"{name} has the splits {one_line(names)}: name one in {split.key}")
    return fitting[0]


def _outage(name: str) -> str | None:
    """Why the hub cannot be used now. Asking first spares the long retries of `datasets`."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        api.dataset_info(name, timeout=HUB_TIMEOUT)
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"the data {name} is not a file or folder, and the hub has no such data set "
            "(for a private or gated one, run `hf auth login`)"
        ) from None
    except errors.HfHubHTTPError as error:
        return f"the hub at {api.endpoint} answered with status {error.response.status_code}"
    except Exception as error:  # which errors a connection raises depends on the hub's client
        return f"the hub at {api.endpoint} cannot be reached ({one_line(error, 150)})"
    return None


def _load(name: str, subset: str | None, outage: str | None) -> Any:
    import datasets

    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or outage is not None
    try:
        return datasets.load_dataset(name, subset)
    except Exception as error:  # `datasets` has no common base for its errors
        if outage:
            raise InputError(
                f"the data {name} is not a file or folder, it is not in the cache, and {outage}"
            ) from None
        hint = " (data.subset names the config)" if "config" in str(error).lower() else ""
        raise InputError(f"cannot load the data set {name}: {one_line(error)}{hint}") from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
