"""Turns a run's records into the rows of its index."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import fsum
from statistics import fmean

from rollstream.log.parts import Entry
from rollstream.log.topics import Topic
from rollstream.runs.index_tables import MAX_RECORDS, NO_KEY
from rollstream.runs.joined_group import JoinedGroup, Noted, join, note
from rollstream.runs.task_text import (
    fold,
    prompt_id,
    prompt_of,
    prompt_title,
    storable,
    task_id,
    task_text,
    task_title,
)
from rollstream.schemas.base import ticket_number
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop, Span, Ticket, Weights
from rollstream.schemas.rollouts import Expiry, Failure, Reward, Trajectory
from rollstream.text.decoding import Decoder

_GROUPER = "grouper"
_CONVERSATION = "conv-"
_NOTE = f"INSERT OR IGNORE INTO records VALUES (?{', ?' * len(Noted._fields)})"


def joined_group(db: sqlite3.Connection, name: str, home: int) -> JoinedGroup:
    records = db.execute(
        "SELECT * FROM records WHERE name = ? ORDER BY first LIMIT ?", (name, MAX_RECORDS)
    )
    rejected = db.execute(
        "SELECT first FROM drops WHERE name = ? AND scope = 'record' AND stage = ? "
        "AND partition = ? LIMIT ?",
        (name, _GROUPER, home, MAX_RECORDS),
    )
    return join([Noted._make(row[1:]) for row in records], {row[0] for row in rejected})


def text_of(tokens: Iterable[int], decoder: Decoder | None) -> str:
    return decoder.decode(tokens) if decoder else " ".join(map(str, tokens))


class IndexWriter:
    def __init__(
        self,
        db: sqlite3.Connection,
        recipe: Recipe,
        home: Callable[[str], int],
        decoder: Callable[[], Decoder | None],
    ) -> None:
        self._db, self._recipe, self._home, self._decoder = db, recipe, home, decoder
        self._changed: dict[str, int] = {}
        """The groups to sum up again after this batch, each with its partition."""
        self.rollouts = 0

    def write(self, batch: Iterable[tuple[Topic, Entry]]) -> None:
        for topic, entry in batch:
            with suppress(UnicodeError):  # a name that is not Unicode
                self._add(topic, entry)
        changed, self._changed = self._changed, {}
        for name, home in changed.items():
            self._sum_up(name, joined_group(self._db, name, home))

    def _add(self, topic: Topic, entry: Entry) -> None:
        match topic, entry.record:
            case Topic.TRAJECTORIES, (Trajectory() | Reward() | Failure() | Expiry()) as record:
                self._add_attempt(record, entry.span)
            case Topic.TASKS, Ticket() as ticket:
                self._add_ticket(ticket)
            case Topic.WEIGHTS, Weights() as event:
                self._add_step(event, entry.span)
            case Topic.DROPS, Drop() as drop:
                self._add_drop(drop)

    def _add_attempt(self, record: Trajectory | Reward | Failure | Expiry, span: Span) -> None:
        name = record.group
        # A record on another partition has a forwarded copy.
        if span.partition != (self._changed[name] if name in self._changed else self._home(name)):
            return
        self._db.execute(_NOTE, (name, *note(record, span, self._recipe)))
        if name not in self._changed:
            self._begin(name)
            self._changed[name] = span.partition
        if isinstance(record, Failure):  # the grouper writes the same drop, if it is up
            cause = record.model_dump(include={"group", "time", "reason", "detail"})
            self._add_drop(Drop(scope="rollout", stage=_GROUPER, span=span, **cause))
        elif isinstance(record, Trajectory) and self._is_known_by_prompt(name):
            self._add_prompt(record)

    def _is_known_by_prompt(self, name: str) -> bool:
        # What users say is no task, and must not outlast gateway.max_age here.
        if ticket_number(name) is not None or name.startswith(_CONVERSATION):
            return False
        if self._recipe.gateway and self._recipe.gateway.max_age:
            return False
        query = "SELECT task IS NULL FROM groups WHERE name = ?"
        return bool(self._db.execute(query, (name,)).fetchone()[0])

    def _add_prompt(self, trajectory: Trajectory) -> None:
        task = prompt_id(prompt := prompt_of(trajectory))
        self._db.execute("UPDATE groups SET task = ? WHERE name = ?", (task, trajectory.group))
        if not self._db.execute("SELECT 1 FROM tasks WHERE id = ?", (task,)).fetchone():
            text = text_of([t for each in prompt for t in each.tokens.tolist()], self._decoder())
            self._put_task(task, None, None, 0, prompt_title(text), {"prompt": text})

    def _add_ticket(self, ticket: Ticket) -> None:
        name, task, source = ticket.group, task_id(ticket.task), storable(ticket.task.source)
        self._begin(name)
        (has_records,) = self._db.execute(
            "UPDATE groups SET folded = ?, task = ?, source = ?, ticket_version = ?, "
            "ticket_size = ? WHERE name = ? RETURNING time IS NOT NULL OR closed",
            (fold(f"{name} {source}"), task, source, ticket.min_version, ticket.group_size, name),
        ).fetchone()
        if has_records:
            self._changed[name] = self._home(name)
        # A task's source is where its newest ticket has it.
        known = self._db.execute("SELECT * FROM tasks WHERE id = ?", (task,)).fetchone()
        if known and (known["ticket"] > ticket.number or known["source"] == source):
            query = "UPDATE tasks SET ticket = max(ticket, ?) WHERE id = ?"
            self._db.execute(query, (ticket.number, task))
        else:
            title = task_title(ticket.task, self._recipe.data)
            self._put_task(task, ticket.task.dataset, source, ticket.number, title, ticket.task.row)

    def _put_task(
        self,
        task: str,
        set_name: str | None,
        source: str | None,
        ticket: int,
        title: str,
        row: dict[str, object],
    ) -> None:
        folded = fold(f"{task} {source or ''} {title} {task_text(row)}")
        about = task, set_name, source, ticket, title
        self._db.execute("REPLACE INTO tasks VALUES (?, ?, ?, ?, ?)", about)
        self._db.execute("REPLACE INTO task_search VALUES (?, ?)", (task, folded))
        self._db.execute("REPLACE INTO task_rows VALUES (?, ?)", (task, json.dumps(row)))

    def _add_step(self, event: Weights, span: Span) -> None:
        for name in event.groups:
            self._begin(name)
            self._db.execute(
                "UPDATE groups SET outcome = 'trained', stage = NULL, detail = '', "
                "folded_detail = '', trained_in = ?, step_offset = ? "
                "WHERE name = ? AND trained_in IS NULL",
                (event.version, span.first, name),
            )

    def _add_drop(self, drop: Drop) -> None:
        name, detail = storable(drop.group) or NO_KEY, storable(drop.detail)
        cause, folded = (drop.stage, drop.reason), fold(f"{drop.reason} {detail}")
        self._begin(name)
        query = "UPDATE groups SET time = ? WHERE name = ? AND time IS NULL"
        self._db.execute(query, (drop.time, name))
        if drop.scope == "group":  # as in the ledger, a step or an earlier drop wins
            self._db.execute(
                "UPDATE groups SET stage = ?, outcome = ?, detail = ?, folded_detail = ? "
                "WHERE name = ? AND outcome = 'open'",
                (*cause, detail, folded, name),
            )
        else:
            place = (drop.span.partition, drop.span.first) if drop.span else (-1, -1)
            self._db.execute(
                "INSERT OR IGNORE INTO drops VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (name, drop.scope, *cause, *place, folded, detail),
            )
        if name not in self._changed:
            self._changed[name] = self._home(name)

    def _begin(self, name: str) -> None:
        query = "INSERT OR IGNORE INTO groups (name, folded) VALUES (?, ?)"
        self._db.execute(query, (name, fold(name)))

    def _sum_up(self, name: str, joined: JoinedGroup) -> None:
        before = self._db.execute("SELECT * FROM groups WHERE name = ?", (name,)).fetchone()
        attempts = [each.attempt for each in joined.rollouts]
        rewards = [each.reward for each in joined.rollouts if each.reward is not None]
        versions = [v for a in attempts for v in (a.version, a.last_version) if v is not None]
        version = min(versions, default=before["ticket_version"])
        figures = {
            "time": max((each.time for each in attempts), default=before["time"]),
            "version": version,
            "last_version": max(versions, default=before["ticket_version"]),
            "rollouts": len(attempts),
            "failed": sum(each.failed for each in joined.rollouts),
            "reward": fmean(rewards) if rewards else None,
            "lowest": min(rewards, default=None),
            "highest": max(rewards, default=None),
            "tokens": max((each.sampled for each in attempts), default=0) or None,
            "cut": sum(each.cut for each in attempts),
            "closed": joined.closed,
            "rewards": json.dumps(sorted(set(rewards))),
        }
        changes = ", ".join(f"{field} = ?" for field in figures)
        self._db.execute(f"UPDATE groups SET {changes} WHERE name = ?", (*figures.values(), name))
        self.rollouts += len(attempts) - before["rollouts"]

        if before["closed"]:
            own = "FROM scores WHERE name = ?"
            self._db.execute(f"REPLACE INTO changed_tasks SELECT role, task {own}", (name,))
            self._db.execute(f"DELETE {own}", (name,))
        # As in the terminal, a group counts once the grouper has closed it.
        if joined.closed and before["task"] and not self._recipe.offline:
            failed = (joined.size or before["ticket_size"] or 0) - len(rewards)
            self._score(name, before["task"], version or 0, joined, max(failed, 0))

    def _score(self, name: str, task: str, version: int, joined: JoinedGroup, failed: int) -> None:
        by_role: dict[str, list[float]] = defaultdict(list, {"": []})
        for rollout in joined.rollouts:
            if rollout.reward is not None:
                for role, reward in ({"": rollout.reward} | rollout.role_rewards()).items():
                    by_role[role].append(reward)
        for role, rewards in by_role.items():
            passed = sum(each >= self._recipe.reward.solved_at for each in rewards)
            self._db.execute(
                "INSERT INTO scores VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (role, task, version, name, len(rewards), passed, failed, fsum(rewards)),
            )
            self._db.execute("INSERT OR IGNORE INTO changed_tasks VALUES (?, ?)", (role, task))
