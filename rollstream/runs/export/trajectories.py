"""Writing every finished rollout to a file that `datasets` loads."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa  # type: ignore[import-untyped]

from rollstream.algorithms.roles import role_means
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.export.tables import Row, Write, new_table
from rollstream.runs.finished_rollouts import prompt_and_reply, scored_rollouts, scratch_database
from rollstream.schemas.records import Drop, Ticket, Weights
from rollstream.schemas.rollouts import Trajectory
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model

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
_TABLES = """
CREATE TABLE tasks (name TEXT PRIMARY KEY, task TEXT, source TEXT, dataset TEXT);
CREATE TABLE endings (name TEXT PRIMARY KEY, outcome TEXT, reason TEXT, version INTEGER);
"""


def export_trajectories(ref: RunRef, target: Path) -> Counter[str]:
    """Writes the file whole or not at all. Returns the number of rollouts with each outcome."""
    with new_table(target, SCHEMA, size_of) as write:
        return ref.ask(lambda run: _copy(run, write))


def size_of(row: Row) -> int:
    return sum(len(each["tokens"]) for each in row["segments"]) + len(row["task"]) // 64


async def _copy(run: AttachedRun, write: Write) -> Counter[str]:
    model, counts = fetch_model(run.recipe.model.path, weights=False), Counter[str]()
    decoder = Decoder(model)
    with GroupOutcomes.open() as outcomes:
        async for trajectory in scored_rollouts(run, model):
            if not counts:
                # Only now is the scan's end fixed, so no rollout is newer than these tickets.
                await outcomes.read(run.log)
            ending = outcomes.of(trajectory.group)
            write(row_of(trajectory, ending, decoder))
            counts[ending.outcome] += 1
    return counts


class GroupOutcome(NamedTuple):
    outcome: str
    drop_reason: str
    trained_version: int
    task: str
    task_source: str
    dataset: str


class GroupOutcomes:
    """Each group's task and ending."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    @contextmanager
    def open(cls) -> Iterator[Self]:
        with scratch_database(_TABLES, "keep the tasks") as database:
            yield cls(database)

    async def read(self, log: RunLog) -> None:
        # As in the ledger, a step outranks a drop, and the first drop the later ones.
        async for entry in log.scan(Topic.TASKS):
            if isinstance(ticket := entry.record, Ticket):
                task = ticket.task
                row = json.dumps(task.row, ensure_ascii=False)
                self._add("tasks", ticket.group, row, task.source, task.dataset or "")
        async for entry in log.scan(Topic.WEIGHTS):
            if isinstance(step := entry.record, Weights):
                for group in step.groups:
                    self._add("endings", group, "trained", "", step.version)
        async for entry in log.scan(Topic.DROPS):
            if isinstance(drop := entry.record, Drop) and drop.scope == "group":
                self._add("endings", drop.group, "dropped", drop.reason, 0)

    def of(self, group: str) -> GroupOutcome:
        outcome, reason, version = self._find("endings", group) or ("open", "", 0)
        task, source, dataset = self._find("tasks", group) or ("{}", "", "")
        return GroupOutcome(outcome, reason, version, task, source, dataset)

    def _add(self, table: str, *row: str | int) -> None:
        self._database.execute(f"INSERT OR IGNORE INTO {table} VALUES (?, ?, ?, ?)", row)

    def _find(self, table: str, group: str) -> tuple[Any, ...] | None:
        row = self._database.execute(f"SELECT * FROM {table} WHERE name = ?", [group]).fetchone()
        return tuple(row[1:]) if row else None


def row_of(trajectory: Trajectory, outcome: GroupOutcome, decoder: Decoder) -> Row:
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
    prompt, completion = prompt_and_reply(trajectory, _last_reply(trajectory))
    return {
        "group": trajectory.group,
        "rollout": trajectory.rollout,
        "time": float(trajectory.time),
        **outcome._asdict(),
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


def _last_reply(trajectory: Trajectory) -> int:
    """The last sampled segment, or the last of the forced ones that follow it."""
    segments, parents = trajectory.segments, trajectory.parents()
    last = max(index for index, segment in enumerate(segments) if segment.sampled)
    while last + 1 < len(segments) and segments[last + 1].forced and parents[last + 1] == last:
        last += 1
    return last
