"""Writing held-out replies to a file that `datasets` loads, one reply to a line."""

import json
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa  # type: ignore[import-untyped]

from rollstream.runs import held_out
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.export.tables import Row, Write, new_table

_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
# Only `reward` is ever null, since 0 would be a score. What differs between runs is JSON text.
SCHEMA = pa.schema(
    {
        "version": pa.int64(),
        "row": pa.int64(),
        "dataset": pa.string(),
        "task": pa.string(),
        "task_source": pa.string(),
        "outcome": pa.string(),
        "figures": pa.string(),
        "prompt": _MESSAGES,
        "completion": _MESSAGES,
        "label": pa.string(),
        "reward": pa.float64(),
        "reward_parts": pa.string(),
        "finish": pa.string(),
        "failure": pa.string(),
        "error": pa.string(),
    }
)


def export_held_out(ref: RunRef, target: Path, version: held_out.Version = None) -> int:
    """Writes one version's replies, or for None those of all. Returns how many there are."""

    async def copy(run: AttachedRun) -> int:
        versions = [version]
        if version is None:
            found = await held_out.measured(run.log)
            # With none, asking for the newest names the cause.
            versions = [each["version"] for each in found if each["has_replies"]] or versions
            if lacking := len(found) - sum(each["has_replies"] for each in found):
                run.notify(f"the log lacks the replies of {lacking} of {len(found)} versions")
        count = 0
        for each in versions:
            async for row in held_out.every_row(run.log, each):
                count += _write_replies(row, write)
        return count

    with new_table(target, SCHEMA, _size) as write:
        return ref.ask(copy)


def write_rows(rows: Iterable[Row], target: Path) -> int:
    """Writes the replies of rows as `runs.held_out` gives them. Returns how many there are."""
    with new_table(target, SCHEMA, _size) as write:
        return sum(_write_replies(row, write) for row in rows)


def _write_replies(row: Row, write: Write) -> int:
    shared = {
        "version": row["version"],
        "row": row["row"],
        "dataset": row["set"] or "",
        "task": json.dumps(row["task"], ensure_ascii=False),
        "task_source": row["source"],
        "outcome": "left_out" if row["left_out"] else "passed" if row["passed"] else "not_passed",
        "figures": json.dumps(row["figures"]),
        "prompt": row["prompt"],
    }
    for reply in row["replies"]:
        own = {
            "completion": reply["messages"],
            "reward": reply["reward"],
            "reward_parts": json.dumps(reply["reward_parts"], ensure_ascii=False),
        }
        write(shared | own | {n: reply[n] or "" for n in ("label", "finish", "failure", "error")})
    return len(row["replies"])


def _size(line: Row) -> int:
    texts = [line["task"], *(each["content"] for each in line["prompt"] + line["completion"])]
    return 32 + sum(map(len, texts)) // 64
