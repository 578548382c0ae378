"""A run's best-rated trajectories, as rows of exact tokens for SFT."""

import json
import math
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from rollstream.algorithms.prefixes import token_paths
from rollstream.algorithms.roles import role_views
from rollstream.data.limits import MAX_ROW_BYTES, ROW_TOO_LARGE
from rollstream.events import Notify
from rollstream.images.files import as_data_url
from rollstream.images.store import ImageStore
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.finished_rollouts import scored_rollouts, scratch_database
from rollstream.schemas import wire
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Trajectory
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model, vocabulary_digest

Row = dict[str, Any]

DEFAULT_SHARE = 0.1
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
    """Rollouts by reward, and then the newest first. Equal tokens come once, at their best."""

    def __init__(self, database: sqlite3.Connection, limit: int | None) -> None:
        self._database = database
        self._limit = limit
        self._added = 0

    @classmethod
    @contextmanager
    def open(cls, limit: int | None) -> Iterator[Self]:
        advice = ", or narrow them with --top"
        with scratch_database(_SCHEMA, "sort the rollouts", advice) as database:
            yield cls(database, limit)

    def add(self, trajectory: Trajectory) -> None:
        row = (_digest(trajectory), trajectory.reward, trajectory.time, wire.encode(trajectory))
        self._database.execute(_KEEP_THE_BETTER, row)
        self._added += 1
        if self._limit and self._added % self._limit == 0:
            surplus = f"SELECT rowid FROM rollouts {_BEST_FIRST} LIMIT -1 OFFSET ?"
            delete = f"DELETE FROM rollouts WHERE rowid IN ({surplus})"
            self._database.execute(delete, [self._limit])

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
    """Hashes whole paths, since a weight swap may cut equal replies into unlike segments."""
    paths = (
        xxhash.xxh3_128_digest(path.tokens.tobytes() + "".join(path.images).encode())
        for path in token_paths(trajectory)
    )
    roles = {each.role.encode() for each in trajectory.segments if each.role}
    return xxhash.xxh3_128_digest(b"".join([*sorted(paths), *sorted(roles)]))


def best_rows(ref: RunRef, top: int | None, min_reward: float | None) -> Iterator[Row]:
    """The rows of the best rollouts, the best first. By default those are the best tenth."""
    if min_reward is not None and math.isnan(min_reward):
        raise InputError("--min-reward must be a number")
    bar = -math.inf if min_reward is None else min_reward
    with Ranking.open(top) as ranking:
        recipe, model, highest = ref.ask(lambda run: _rank(run, ranking, bar))
        least = ranking.bar_of_best(DEFAULT_SHARE) if top is None and min_reward is None else bar
        if least is None:
            raise InputError(
                f"every distinct rollout is rated {highest:g}, so none is best: "
                "choose with --top or --min-reward"
            )
        yield from _rows(ranking.best(least), recipe, model, ref.notify)


async def _rank(run: AttachedRun, ranking: Ranking, bar: float) -> tuple[Recipe, Path, float]:
    """Fills the ranking. Returns the recipe, the model's folder, and the highest reward."""
    name, recipe = run.log.name, run.recipe
    if recipe.offline:
        raise InputError(f"the run {name!r} is offline ({recipe.algorithm}): it has no rollouts")
    model, highest = fetch_model(recipe.model.path, weights=False), -math.inf
    async for trajectory in scored_rollouts(run, model):
        for view in role_views(trajectory).values():  # or a loser's moves would be imitated too
            assert view.reward is not None
            highest = max(highest, view.reward)
            if view.reward >= bar:
                ranking.add(view)
    if highest < bar:
        raise InputError(f"no rollout is rated {bar:g} or more: the best has {highest!r}")
    return recipe, model, highest


def with_whole_replies(trajectory: Trajectory) -> Trajectory:
    """Makes targets of a trained reply's forced tokens, since SFT has no grammar to write them."""
    segments, edges = list(trajectory.segments), list(enumerate(trajectory.parents()))
    # Those after a free token, then those before one.
    for own, neighbour in (*edges, *((parent, child) for child, parent in reversed(edges))):
        if min(own, neighbour) >= 0 and segments[own].forced and segments[neighbour].sampled:
            certain = np.zeros(len(segments[own].tokens), np.float32)
            fields = {"logprobs": certain, "temperature": 1.0, "forced": None}
            segments[own] = segments[own].model_copy(update=fields)
    return trajectory.model_copy(update={"segments": segments})


def _with_images(row: Row, digests: list[str], store: ImageStore) -> Row:
    """Adds the images themselves, since the run's go with its records. Raises InputError."""
    try:
        row = row | {"images": [as_data_url(store.get(each)) for each in digests]}
    except InputError:
        raise InputError("an image is no longer stored") from None
    if len(json.dumps(row)) > MAX_ROW_BYTES:
        raise InputError(f"with its images {ROW_TOO_LARGE}")
    return row


def _rows(
    trajectories: Iterable[Trajectory], recipe: Recipe, model: Path, notify: Notify
) -> Iterator[Row]:
    decoder, tokenizer = Decoder(model), vocabulary_digest(model)
    rollouts = rows = cut_short = 0
    lowest, left_out = None, Counter[str]()
    store = ImageStore(recipe) if recipe.model.images else None
    for trajectory in trajectories:
        for path in token_paths(with_whole_replies(trajectory)):
            row = {
                "input_ids": path.tokens.tolist(),
                "completion_mask": path.trained.astype(int).tolist(),
                "tokenizer": tokenizer,
                "reward": trajectory.reward,
                "rollout": trajectory.rollout,
                "decoded": decoder.decode(path.tokens),
            }
            if store and path.images:
                store.require_in_reach()
                try:
                    row = _with_images(row, path.images, store)
                except InputError as error:
                    left_out[str(error)] += 1
                    continue
            yield row
            rows += 1
        rollouts += 1
        cut_short += trajectory.finish == "length"
        lowest = trajectory.reward
    notify(f"rollouts: {rollouts:,}, rated {lowest:g} or more; rows: {rows:,}")
    for cause, count in left_out.items():
        notify(f"rows left out because {cause}: {count:,}")
    if cut_short:
        notify(f"cut at the length limit, and so without an end token: {cut_short:,}")
