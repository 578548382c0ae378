"""Every rollout on a log that got a reward, whatever became of its group."""

import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rollstream.algorithms.admission import misfit
from rollstream.algorithms.prefixes import path_to
from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.consumers.grouper.group import OpenGroup
from rollstream.consumers.grouper.grouper import MAX_OPEN_TOKENS, Incoming
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.base import below_floor
from rollstream.schemas.errors import BadRecord, InputError, RollstreamError
from rollstream.schemas.records import Erasure
from rollstream.schemas.rollouts import Expiry, Trajectory
from rollstream.text.model_files import ModelFacts, read_facts


async def scored_rollouts(run: AttachedRun, model: Path) -> AsyncIterator[Trajectory]:
    """The finished rollouts, less those whose 0 is no reward. Raises if there is none."""
    if any((await run.log.starts(Topic.TRAJECTORIES)).values()):
        run.notify("forget, gateway.max_age or kafka.keep_gb has deleted the oldest rollouts")
    has_any = False
    async for trajectory in finished_rollouts(run.log, read_facts(model)):
        if not trajectory.unscored:
            has_any = True
            yield trajectory
    if not has_any:
        raise InputError(f"the log of {run.log.name!r} has no finished rollout with a reward")


@contextmanager
def scratch_database(schema: str, purpose: str, advice: str = "") -> Iterator[sqlite3.Connection]:
    """A database on disk, so that what is noted of each rollout fits for a run of any length."""
    try:
        # With no name, SQLite uses a temporary file that nobody else can open.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.executescript(schema)
            yield database
    except sqlite3.OperationalError as error:
        raise RollstreamError(
            f"cannot {purpose} in a temporary file ({error}): "
            f"point TMPDIR at a folder with more room{advice}"
        ) from error


def prompt_and_reply(trajectory: Trajectory, last: int) -> tuple[list[int], list[int]]:
    """The tokens on the path to segment `last`, cut where the first reply began."""
    prompt: list[int] = []
    reply: list[int] = []
    for index in path_to(last, trajectory.parents()):
        segment = trajectory.segments[index]
        is_replying = reply or segment.sampled or segment.forced
        (reply if is_replying else prompt).extend(segment.tokens.tolist())
    return prompt, reply


async def finished_rollouts(log: RunLog, facts: ModelFacts) -> AsyncIterator[Trajectory]:
    """Yields each rollout once, with its reward joined, unless the grouper would refuse it."""
    erased = {group for each in await log.records(Topic.CONTROL, Erasure) for group in each.groups}
    partitions: dict[int, _Partition] = defaultdict(_Partition)
    async for entry in log.scan(Topic.TRAJECTORIES):
        record = entry.record
        if not isinstance(record, Incoming) or record.group in erased:
            continue
        # A record on another partition has a forwarded copy.
        if entry.span.partition != log.partition_of(Topic.TRAJECTORIES, record.group):
            continue
        own = [record] if isinstance(record, Trajectory) else []
        if not misfit(own, facts.vocab_size, facts.context_length):
            for trajectory in partitions[entry.span.partition].add(entry, record):
                yield trajectory
    for partition in partitions.values():
        for trajectory in partition.close_all():
            yield trajectory


class _Partition:
    """Holds what a grouper would: the open groups, and the names of those closed lately."""

    def __init__(self) -> None:
        self._open: dict[str, OpenGroup] = {}
        self._closed = ClosedGroups()
        self._held = 0
        self._offset = 0

    def add(self, entry: Entry, record: Incoming) -> list[Trajectory]:
        """Returns the rollouts of the groups that this record closes."""
        if record.group in self._closed:
            return []
        self._offset = entry.span.last
        if (group := self._open.get(record.group)) is None:
            group = self._open[record.group] = OpenGroup(entry.span.first, entry.time)
            self._held += group.weight
        finished = []
        if not isinstance(record, Expiry):
            weight_before = group.weight
            with suppress(BadRecord):
                group.add(record)
            self._held += group.weight - weight_before
        if isinstance(record, Expiry) or group.complete:
            finished += self._close(record.group)
        if record.floor > self._closed.floor:
            self._closed.raise_floor(record.floor)
            for name in [name for name in self._open if below_floor(name, record.floor)]:
                finished += self._close(name)
        while self._held > MAX_OPEN_TOKENS:
            finished += self._close(next(iter(self._open)))
        return finished

    def close_all(self) -> list[Trajectory]:
        return [trajectory for name in list(self._open) for trajectory in self._close(name)]

    def _close(self, name: str) -> list[Trajectory]:
        group = self._open.pop(name)
        self._held -= group.weight
        self._closed.close(name, Mark(offset=self._offset))
        self._closed.take_unsaved()
        self._closed.forget(self._offset)
        filled = group.slots.values()
        return [each for each in filled if isinstance(each, Trajectory) and each.sampled_count]
