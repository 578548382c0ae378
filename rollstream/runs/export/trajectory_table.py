"""The columns of exported rollouts, and the two formats that hold them."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rollstream.algorithms.paths import path_to
from rollstream.algorithms.roles import role_means
from rollstream.runs.export.outcomes import Fate
from rollstream.schemas.rollouts import Trajectory
from rollstream.text.decoding import Decoder

Row = dict[str, Any]
Write = Callable[[Row], object]

_ROW_GROUP_TOKENS = 2**18  # bounds the memory

# Nothing is ever null, and what differs between runs is JSON text: `datasets` takes a JSONL file's
# types from its first rows, and fails on a column that changes later.
_SEGMENT = {
    "parent": pa.int64(),
    "sampled": pa.bool_(),
    "role": pa.string(),
    "version": pa.int64(),
    "temperature": pa.float64(),
    "tokens": pa.list_(pa.int64()),
    "logprobs": pa.list_(pa.float64()),
    "text": pa.string(),
}
SCHEMA = pa.schema(
    {
        "group": pa.string(),
        "rollout": pa.string(),
        "time": pa.float64(),
        "outcome": pa.string(),
        "drop_reason": pa.string(),
        "trained_version": pa.int64(),
        "task": pa.string(),
        "task_source": pa.string(),
        "dataset": pa.string(),
        "reward": pa.float64(),
        "reward_parts": pa.string(),
        "role_rewards": pa.string(),
        "finish": pa.string(),
        "masked": pa.bool_(),
        "versions": pa.list_(pa.int64()),
        "prompt": pa.string(),
        "completion": pa.string(),
        "segments": pa.list_(pa.struct(_SEGMENT)),
    }
)


def row_of(trajectory: Trajectory, fate: Fate, decoder: Decoder) -> Row:
    assert trajectory.reward is not None
    segments = [
        {
            "parent": parent,
            "sampled": segment.sampled,
            "role": segment.role or "",
            "version": -1 if segment.version is None else segment.version,
            "temperature": float(segment.temperature),
            "tokens": segment.tokens.tolist(),
            "logprobs": [] if segment.logprobs is None else segment.logprobs.tolist(),
            "text": decoder.decode(segment.tokens),
        }
        for segment, parent in zip(trajectory.segments, trajectory.parents(), strict=True)
    ]
    prompt, completion = _last_path(trajectory)
    return {
        "group": trajectory.group,
        "rollout": trajectory.rollout,
        "time": float(trajectory.time),
        **fate._asdict(),
        "reward": float(trajectory.reward),
        "reward_parts": json.dumps(trajectory.reward_parts, ensure_ascii=False),
        "role_rewards": json.dumps(role_means([trajectory])),
        "finish": trajectory.finish or "",
        "masked": bool(trajectory.masked),
        "versions": trajectory.versions,
        "prompt": decoder.decode(prompt),
        "completion": decoder.decode(completion),
        "segments": segments,
    }


def _last_path(trajectory: Trajectory) -> tuple[list[int], list[int]]:
    """The tokens up to the end of the last reply, cut where the first one began."""
    segments = trajectory.segments
    last = max(index for index, segment in enumerate(segments) if segment.sampled)
    parents = trajectory.parents()
    while last + 1 < len(segments) and segments[last + 1].forced and parents[last + 1] == last:
        last += 1
    prompt: list[int] = []
    completion: list[int] = []
    for segment in (segments[index] for index in path_to(last, parents)):
        replies = completion or segment.sampled or segment.forced
        (completion if replies else prompt).extend(segment.tokens.tolist())
    return prompt, completion


@contextmanager
def _jsonl(path: Path) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        yield lambda row: file.write(json.dumps(row) + "\n")


@contextmanager
def _parquet(path: Path) -> Iterator[Write]:
    rows: list[Row] = []
    tokens = 0

    def flush() -> None:
        nonlocal tokens
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
        rows.clear()
        tokens = 0

    def write(row: Row) -> None:
        nonlocal tokens
        rows.append(row)
        tokens += sum(len(each["tokens"]) for each in row["segments"]) + len(row["task"]) // 64
        if tokens >= _ROW_GROUP_TOKENS:
            flush()

    with path.open("wb") as file, pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
        yield write
        if rows:
            flush()


FORMATS: dict[str, Callable[[Path], AbstractContextManager[Write]]] = {
    ".jsonl": _jsonl,
    ".parquet": _parquet,
}
