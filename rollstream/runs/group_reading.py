"""Fetches the records of one group from where the index says that they lie."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, Literal, TypeVar, cast

from rollstream.log.parts import Assembler, Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.explain import TRIMMED, with_mask
from rollstream.runs.group_search import group_row
from rollstream.runs.index import GroupIndex
from rollstream.runs.index_writer import joined_group
from rollstream.runs.joined_group import JoinedRollout, Noted
from rollstream.schemas.errors import RecordsGone
from rollstream.schemas.records import Weights
from rollstream.schemas.rollouts import Failure, Group, Reward, Sample, Trajectory

MAX_ROLLOUTS, MAX_TOKENS = 64, 200_000
"""More would stall a browser."""
_CLOCK_SKEW_SECONDS = 5

R = TypeVar("R")
Order = Literal["log", "worst", "best", "longest"]


@dataclass(frozen=True)
class ReadGroup:
    row: dict[str, Any]
    rollouts: list[tuple[JoinedRollout, Trajectory | Failure]]
    """Each trajectory has the reward that the grouper gave it."""
    left_out: int
    """How many more there are, beyond the limits."""
    missing: str | None
    """Why some rollouts are no longer on the log."""


async def read_group(index: GroupIndex, log: RunLog, name: str, order: Order = "log") -> ReadGroup:
    home = index.home(name)

    def look_up(db: Connection) -> tuple[dict[str, Any] | None, list[JoinedRollout]]:
        return group_row(db, name), joined_group(db, name, home).rollouts

    row, rollouts = await index.ask(look_up)
    if row is None:
        raise RecordsGone(f"the log has no group {name!r:.300}")
    chosen = _within_limits(_in_order(rollouts, order))
    noted = [record for each in chosen for record in (each.attempt, each.score) if record]
    records = await _fetch(log, home, noted)
    found: list[tuple[JoinedRollout, Trajectory | Failure]] = []
    for each in chosen:
        record = records.get(each.attempt.first)
        score = records.get(each.score.first) if each.score else None
        if isinstance(record, Trajectory):
            parts = score.reward_parts if isinstance(score, Trajectory | Reward) else {}
            record = record.model_copy(update={"reward": each.reward, "reward_parts": parts})
        if isinstance(record, Trajectory | Failure):
            found.append((each, record))
    is_gone = len(found) < len(chosen) or (row["trained_in"] and not rollouts)
    return ReadGroup(row, found, len(rollouts) - len(chosen), TRIMMED if is_gone else None)


async def read_judged(log: RunLog, row: dict[str, Any]) -> Group | Sample | None:
    """The group as the last stage had it that scored it, if it got past the grouper."""
    name, stage = row["name"], row["stage"]
    is_sample = stage == "trainer" or row["trained_in"] is not None
    if stage in ("grouper", "gateway") or not (row["closed"] or is_sample):
        return None
    topics = [Topic.GROUPS] if stage == "masker" else [Topic.SAMPLES, Topic.GROUPS]
    for topic in topics[: 1 if is_sample else 2]:
        home = log.partition_of(topic, name)
        since = min(max(row["time"] - _CLOCK_SKEW_SECONDS, 0), 2**40)
        near = {home: (await log.offsets_at(topic, since))[home]}
        found: Any = await _first(log.scan(topic, near, key=name), Group, Sample)
        if found is None and (is_sample or stage == "masker"):  # the producer's clock is wrong
            start = {home: (await log.starts(topic))[home]}
            found = await _first(log.scan(topic, start, near, key=name), Group, Sample)
        if found:
            return with_mask(found, row["outcome"])
    return None


async def read_step(log: RunLog, row: dict[str, Any]) -> Weights | None:
    """The event of the step that trained the group, if the log still has it."""
    offset = row["step_offset"]
    if offset is None or offset < (await log.starts(Topic.WEIGHTS))[0]:
        return None
    return await _first(log.scan(Topic.WEIGHTS, {0: offset}), Weights)


async def _first(entries: AsyncIterator[Entry], *kinds: type[R]) -> R | None:
    async with aclosing(cast(AsyncGenerator[Entry, None], entries)):
        async for entry in entries:
            if isinstance(entry.record, kinds):
                return entry.record
    return None


async def _fetch(log: RunLog, home: int, noted: list[Noted]) -> dict[int, object]:
    """By offset, those of the records that are not deleted."""
    if not noted:
        return {}
    start = (await log.starts(Topic.TRAJECTORIES))[home]
    if not (places := {(each.first, each.last) for each in noted if each.first >= start}):
        return {}
    found: dict[int, object] = {}
    assembler, end = Assembler(), max(last for _, last in places) + 1
    async with log.reader(Topic.TRAJECTORIES, {home: min(places)[0]}) as reader:
        async for message in reader.messages_until({home: end}):
            # Many other groups may lie between, and decoding them would hold up the event loop.
            if any(first <= message.offset <= last for first, last in places):
                found |= {entry.span.first: entry.record for entry in assembler.add(message)}
    return found


def _in_order(rollouts: list[JoinedRollout], order: Order) -> list[JoinedRollout]:
    if order == "longest":
        return sorted(rollouts, key=lambda each: -each.attempt.sampled)
    sign = {"log": 0, "worst": 1, "best": -1}[order]
    return sorted(rollouts, key=lambda each: (each.reward is None, sign * (each.reward or 0)))


def _within_limits(rollouts: list[JoinedRollout]) -> list[JoinedRollout]:
    chosen: list[JoinedRollout] = []
    room = MAX_TOKENS
    for each in rollouts:
        if each.attempt.tokens <= room and len(chosen) < MAX_ROLLOUTS:
            chosen.append(each)
            room -= each.attempt.tokens
    return chosen
