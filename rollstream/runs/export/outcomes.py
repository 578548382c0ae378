"""Each group's task and ending. They wait on disk, so a run of any length fits."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Self

from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Drop, Ticket, Weights

_SCHEMA = """
CREATE TABLE tasks (name TEXT PRIMARY KEY, task TEXT, source TEXT, dataset TEXT);
CREATE TABLE endings (name TEXT PRIMARY KEY, outcome TEXT, reason TEXT, version INTEGER);
"""


class Fate(NamedTuple):
    outcome: str
    drop_reason: str
    trained_version: int
    task: str
    task_source: str
    dataset: str


class Fates:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    @contextmanager
    def open(cls) -> Iterator[Self]:
        try:
            # With no name, SQLite uses a temporary file that nobody else can open.
            with closing(sqlite3.connect("")) as database:
                database.executescript(_SCHEMA)
                yield cls(database)
        except sqlite3.OperationalError as error:
            raise RollstreamError(
                f"cannot keep the tasks in a temporary file ({error}): "
                "point TMPDIR at a folder with more room"
            ) from error

    async def read(self, log: RunLog) -> None:
        """As in the ledger, a step outranks a drop, and the first drop the later ones."""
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

    def of(self, group: str) -> Fate:
        outcome, reason, version = self._find("endings", group) or ("open", "", 0)
        task, source, dataset = self._find("tasks", group) or ("{}", "", "")
        return Fate(outcome, reason, version, task, source, dataset)

    def _add(self, table: str, *row: str | int) -> None:
        self._database.execute(f"INSERT OR IGNORE INTO {table} VALUES (?, ?, ?, ?)", row)

    def _find(self, table: str, group: str) -> tuple[Any, ...] | None:
        row = self._database.execute(f"SELECT * FROM {table} WHERE name = ?", [group]).fetchone()
        return tuple(row[1:]) if row else None
