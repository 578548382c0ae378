"""Distinct rollouts in order of reward. They wait on disk, so any number of them fits."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Self

import xxhash

from rollstream.algorithms.paths import token_paths
from rollstream.schemas import wire
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.rollouts import Trajectory

_SCHEMA = """
CREATE TABLE rollouts (digest BLOB PRIMARY KEY, reward REAL, time REAL, record BLOB);
CREATE INDEX ranks ON rollouts (reward DESC, time DESC, digest);
"""
_BEST_FIRST = "ORDER BY reward DESC, time DESC, digest"
_KEEP_THE_BETTER = """
INSERT INTO rollouts VALUES (?, ?, ?, ?) ON CONFLICT (digest) DO UPDATE
SET reward = excluded.reward, time = excluded.time, record = excluded.record
WHERE (excluded.reward, excluded.time) > (reward, time)
"""


class Ranking:
    """Of equal rewards the newest comes first. Equal tokens come once, at their best reward."""

    def __init__(self, database: sqlite3.Connection, limit: int | None) -> None:
        self._database = database
        self._limit = limit
        self._added = 0

    @classmethod
    @contextmanager
    def open(cls, limit: int | None) -> Iterator[Self]:
        try:
            # With no name, SQLite uses a temporary file that nobody else can open.
            with closing(sqlite3.connect("")) as database:
                database.executescript(_SCHEMA)
                yield cls(database, limit)
        except sqlite3.OperationalError as error:
            raise RollstreamError(
                f"cannot sort the rollouts in a temporary file ({error}): "
                "point TMPDIR at a folder with more room, or narrow them with --top"
            ) from error

    def add(self, trajectory: Trajectory) -> None:
        row = (_digest(trajectory), trajectory.reward, trajectory.time, wire.encode(trajectory))
        self._database.execute(_KEEP_THE_BETTER, row)
        self._added += 1
        if self._limit and self._added % self._limit == 0:
            surplus = f"SELECT rowid FROM rollouts {_BEST_FIRST} LIMIT -1 OFFSET ?"
            self._database.execute(
                f"DELETE FROM rollouts WHERE rowid IN ({surplus})", [self._limit]
            )

    def bar_of_best(self, share: float) -> float | None:
        """The least reward among this share of the rollouts, but above the lowest of all.

        None if all rewards are equal.
        """
        totals = "SELECT count(*), min(reward) FROM rollouts"
        count, lowest = self._database.execute(totals).fetchone()
        best = f"SELECT reward FROM rollouts WHERE reward > ? {_BEST_FIRST} LIMIT ?"
        least = f"SELECT min(reward) FROM ({best})"
        (bar,) = self._database.execute(least, [lowest, math.ceil(count * share)]).fetchone()
        return None if bar is None else float(bar)

    def best(self, min_reward: float) -> Iterator[Trajectory]:
        query = f"SELECT record FROM rollouts WHERE reward >= ? {_BEST_FIRST} LIMIT ?"
        limit = min(self._limit or self._added, self._added)  # SQLite takes 64 bits at most
        for (record,) in self._database.execute(query, [min_reward, limit]):
            trajectory = wire.decode(record)
            assert isinstance(trajectory, Trajectory)
            yield trajectory


def _digest(trajectory: Trajectory) -> bytes:
    """Of whole paths, since a weight swap may cut equal replies into unlike segments."""
    paths = (xxhash.xxh3_128_digest(path.tokens.tobytes()) for path in token_paths(trajectory))
    roles = {each.role.encode() for each in trajectory.segments if each.role}
    return xxhash.xxh3_128_digest(b"".join([*sorted(paths), *sorted(roles)]))
