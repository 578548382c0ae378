"""Where each group lies on the log, and what became of it. It holds no rollout's text."""

import json
import sqlite3
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from rollstream.schemas.records import Drop, Span, Ticket, Weights
from rollstream.schemas.rollouts import Reward, Trajectory

PAGE = 30
_TASK_CHARS = 2000
_TABLES = """
CREATE TABLE groups (
    name TEXT PRIMARY KEY, time REAL, source TEXT, task TEXT, outcome TEXT DEFAULT 'open',
    detail TEXT, trained_in INTEGER, partition INTEGER, first INTEGER, last INTEGER
);
CREATE INDEX by_time ON groups (time);
CREATE TABLE rollouts (
    name TEXT, rollout TEXT, version INTEGER, reward REAL, tokens INTEGER, cut INTEGER,
    partition INTEGER, first INTEGER, last INTEGER, UNIQUE (name, rollout)
);
"""


class Filter(BaseModel):
    """A search for groups. A group fits if one of its rollouts does."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    version: int | None = Field(None, ge=0, lt=2**63)
    min_reward: float | None = None
    max_reward: float | None = None
    task: str = Field("", max_length=_TASK_CHARS)
    outcome: str | None = Field(None, max_length=256)
    skip: int = Field(0, ge=0, lt=2**31)


class RolloutSummary(NamedTuple):
    group: str
    outcome: str
    reward: float | None
    tokens: int
    cut: bool


class Index:
    def __init__(self) -> None:
        # Without a name SQLite keeps it in a temporary file, and 2 MB of it in memory.
        self._db = sqlite3.connect("")
        self._db.row_factory = sqlite3.Row
        self._db.executescript(f"PRAGMA journal_mode = OFF; {_TABLES}")
        self.outcomes = {"open", "trained"}
        self.rollouts = 0

    def close(self) -> None:
        self._db.close()

    def add(self, record: object, span: Span) -> None:
        match record:
            case Ticket():
                task = json.dumps(record.task.row, ensure_ascii=False)[:_TASK_CHARS]
                self._set(record.group, source=record.task.source, task=task)
            case Trajectory():
                self._add_trajectory(record, span)
            case Reward():
                self._db.execute(
                    "INSERT INTO rollouts (name, rollout, reward) VALUES (?, ?, ?) "
                    "ON CONFLICT DO UPDATE SET reward = coalesce(reward, excluded.reward)",
                    (record.group, record.rollout, record.reward),
                )
            case Weights():
                for group in record.groups:
                    first = (self.group(group) or {}).get("trained_in") or record.version
                    self._set(group, outcome="trained", detail="", trained_in=first)
            case Drop() if self.is_ended_by(record):
                self._set(record.group, outcome=record.reason, detail=record.detail)
                if len(self.outcomes) < 100:
                    self.outcomes.add(record.reason)

    def is_ended_by(self, drop: Drop) -> bool:
        """Whether this drop ends its group. As in the ledger, a step or an earlier drop wins."""
        outcome = (self.group(drop.group) or {}).get("outcome", "open")
        return drop.scope == "group" and outcome == "open"

    def add_sample(self, group: str, span: Span) -> None:
        self._set(group, **dict(span))

    def group(self, name: str) -> dict[str, Any] | None:
        row = self._db.execute("SELECT * FROM groups WHERE name = ?", (name,)).fetchone()
        return dict(row) if row else None

    def rollouts_of(self, name: str) -> list[dict[str, Any]]:
        query = "SELECT * FROM rollouts WHERE name = ? AND first IS NOT NULL ORDER BY rowid"
        return list(map(dict, self._db.execute(query, (name,))))

    def find(self, wanted: Filter) -> list[dict[str, Any]]:
        """A page of the groups that fit, the newest first, and one more if there are more."""
        rows = self._db.execute(
            """
            SELECT name, time, source, task, outcome, trained_in FROM groups AS g
            WHERE time IS NOT NULL AND outcome = coalesce(:outcome, outcome)
            AND instr(lower(name || ' ' || coalesce(source || ' ' || task, '')), lower(:task))
            AND EXISTS (
                SELECT 1 FROM rollouts WHERE name = g.name
                AND (:version IS NULL OR version = :version)
                AND (:min_reward IS NULL OR reward >= :min_reward)
                AND (:max_reward IS NULL OR reward <= :max_reward)
            )
            ORDER BY time DESC LIMIT :page + 1 OFFSET :skip
            """,
            dict(wanted) | {"page": PAGE},
        ).fetchall()
        figures = (
            "SELECT min(version) AS version, avg(reward) AS reward, count(first) AS rollouts "
            "FROM rollouts WHERE name = ?"
        )
        return [dict(row) | dict(self._db.execute(figures, row[:1]).fetchone()) for row in rows]

    def recent(self, count: int) -> list[RolloutSummary]:
        """The last rollouts whose group has ended, the newest first."""
        rows = self._db.execute(
            "SELECT name, outcome, reward, tokens, cut "
            "FROM rollouts CROSS JOIN groups USING (name) "
            "WHERE outcome != 'open' AND tokens ORDER BY rollouts.rowid DESC LIMIT ?",
            (count,),
        )
        return [RolloutSummary(*row) for row in rows]

    def _add_trajectory(self, trajectory: Trajectory, span: Span) -> None:
        """Notes where a rollout lies. Of repeats, the first counts."""
        version, cut = next(iter(trajectory.versions), None), trajectory.finish == "length"
        own = trajectory.group, trajectory.rollout, version, trajectory.reward
        self.rollouts += self._db.execute(
            "INSERT INTO rollouts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
            "version = excluded.version, reward = coalesce(reward, excluded.reward), "
            "tokens = excluded.tokens, cut = excluded.cut, partition = excluded.partition, "
            "first = excluded.first, last = excluded.last WHERE first IS NULL",
            (*own, trajectory.sampled_count, cut, span.partition, span.first, span.last),
        ).rowcount
        self._set(trajectory.group, time=trajectory.time)

    def _set(self, name: str, **fields: object) -> None:
        changes = ", ".join(f"{field} = excluded.{field}" for field in fields)
        self._db.execute(
            f"INSERT INTO groups (name, {', '.join(fields)}) VALUES (?{', ?' * len(fields)}) "
            f"ON CONFLICT DO UPDATE SET {changes}",
            (name, *fields.values()),
        )
