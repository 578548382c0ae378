"""Records to bytes and back.

Records with tokens are zstandard frames of binary columns, and the others are plain JSON. A
reader also takes any record as JSON, plain or in a frame, which is what outside producers write.
"""

import threading
from contextlib import suppress
from typing import Any

import zstandard
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from rollstream.schemas.base import FORMAT, Part, Record
from rollstream.schemas.columns import MAGIC, pack_columns, unpack_columns
from rollstream.schemas.conversations import (
    GatewayAddress,
    Key,
    Milestone,
    Rating,
    Session,
    Turn,
    Unrecorded,
)
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.held_out import HeldOutRow, HeldOutScores
from rollstream.schemas.records import (
    Crash,
    Drop,
    Ending,
    Erasure,
    Evaluation,
    Extent,
    Inputs,
    LogLoss,
    Metric,
    Promotion,
    RetentionState,
    Rollback,
    SavedCheckpoint,
    Start,
    Stop,
    Ticket,
    Weights,
)
from rollstream.schemas.rollouts import Expiry, Failure, Group, Reward, Sample, Trajectory
from rollstream.schemas.synthesis import Synthesis

MAX_JSON_BYTES = 64 * 2**20
MAX_COLUMN_BYTES = 256 * 2**20

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CHUNK_BYTES = 2**20
_WITH_TOKENS = (Trajectory, Group, Sample, Turn)
_PLAIN = (
    *(Reward, Failure, Expiry, Ticket, Weights, Drop, Metric),
    *(Start, Stop, Inputs, RetentionState, Promotion, Rollback, Erasure, LogLoss, Crash),
    *(Evaluation, HeldOutRow, HeldOutScores, Extent, Ending, Synthesis, SavedCheckpoint),
    *(Session, Rating, Milestone, Unrecorded, Key, GatewayAddress),
)
_TYPES: dict[str, type[Record]] = {
    kind.model_fields["type"].default: kind for kind in (*_WITH_TOKENS, *_PLAIN)
}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # A new one costs nearly as much as its work on a trajectory, and threads cannot share one.
        self.compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_this_thread = _ThreadState()


def to_json(record: Record) -> str:
    return record.model_dump_json(exclude_none=True)


def producer_schema() -> dict[str, Any]:
    """The JSON Schema of what an outside producer may write to `trajectories`."""
    schema = TypeAdapter(Trajectory | Reward | Failure).json_schema()
    for name in ("Trajectory", "Reward", "Failure"):
        record = schema["$defs"][name]
        record["required"] = ["type", "format", *record["required"]]
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": f"Rollstream producer record, format {FORMAT}"} | schema


def encode(record: Record) -> bytes:
    if not isinstance(record, _WITH_TOKENS):
        return to_json(record).encode()
    return _this_thread.compressor.compress(pack_columns(_set_fields(record)))


def decode(data: bytes, *, time: float = 0.0) -> Record:
    """Reads a record, or raises BadRecord and nothing else. `time` is for one that names none."""
    fields = _parse(_decompress(data) if data.startswith(_ZSTD_MAGIC) else data)
    stamp, name = fields.get("format"), fields.get("type")
    if type(stamp) is not int or stamp != FORMAT:
        raise BadRecord("unknown_format", f"its format is {stamp!r:.40}, and we read {FORMAT}")
    if not isinstance(name, str) or name not in _TYPES:
        raise BadRecord("unknown_type", f"no record has the type {name!r:.40}")
    try:
        return _TYPES[name].model_validate({"time": time} | fields)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place = ".".join(map(str, [name, *first["loc"]]))
        problem = first["msg"].removeprefix("Value error, ")
        raise BadRecord("invalid", f"{place}: {problem}") from None


def _set_fields(part: Part) -> dict[str, Any]:
    """Dumps the fields that are not None. Pydantic's own dump is slow to pass over arrays."""
    fields = {name: value for name, value in vars(part).items() if value is not None}
    for children in ("trajectories", "segments"):
        if children in fields:
            fields[children] = list(map(_set_fields, fields[children]))
    return fields


def _parse(body: bytes) -> dict[str, Any]:
    _check_size(len(body), body)
    try:
        if body.startswith(MAGIC):
            fields = unpack_columns(body)
        else:
            fields = from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise BadRecord("unreadable", f"it is no whole JSON or column record: {error}") from None
    if not isinstance(fields, dict):
        raise BadRecord("unreadable", "it is not a JSON object")
    return fields


def _decompress(frame: bytes) -> bytes:
    with suppress(zstandard.ZstdError):  # there may be several frames, or else a fault to name
        if 0 < zstandard.frame_content_size(frame) <= _CHUNK_BYTES:
            return _this_thread.decompressor.decompress(frame, allow_extra_data=False)
    chunks: list[bytes] = []
    size = 0
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(frame, read_across_frames=True)
        while chunk := reader.read(_CHUNK_BYTES):
            chunks.append(chunk)
            size += len(chunk)
            _check_size(size, chunks[0])
        promised = zstandard.frame_content_size(frame)
    except zstandard.ZstdError as error:
        raise BadRecord("unreadable", f"its zstandard frame is damaged: {error}") from None
    if size < promised:
        raise BadRecord("unreadable", f"it is truncated: {size:,} of {promised:,} bytes")
    return b"".join(chunks)


def _check_size(size: int, beginning: bytes) -> None:
    limit = MAX_COLUMN_BYTES if beginning.startswith(MAGIC) else MAX_JSON_BYTES
    if size > limit:
        raise BadRecord("too_large", f"it unpacks to more than {limit:,} bytes")
