"""Dropping the group whose record runs a stage out of memory, or ends it again and again."""

from collections.abc import Callable
from typing import Protocol

from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.consumers.cursor import Logic, Output
from rollstream.log.attempts import Attempts, may_be_item_fault
from rollstream.log.parts import Entry
from rollstream.log.topics import Topic
from rollstream.schemas.base import GroupRecord
from rollstream.schemas.errors import BadRecord, RollstreamError, out_of_memory
from rollstream.schemas.records import Drop


class StageLogic(Logic, Protocol):
    """A stage's decisions, with what is needed to drop a group in the middle."""

    name: str
    tries: int
    """At a record that runs out of memory. More than one, if a failed one changes nothing."""

    def abandon(self, group: str) -> None:
        """Lets go of all that it holds of the group."""


class PoisonPillHandler:
    """Wraps a stage's logic: counts the attempts at each record, and drops a group that fails."""

    def __init__(
        self, attempts: Attempts, make: Callable[[ClosedGroups], StageLogic], closed: ClosedGroups
    ) -> None:
        self._attempts, self._closed, self._stage = attempts, closed, make(closed)

    async def handle(self, entry: Entry) -> list[Output]:
        if not isinstance(record := entry.record, GroupRecord):
            return await self._stage.handle(entry)
        group, was_closed = record.group, record.group in self._closed
        item, name = f"{group}/{entry.span.partition}/{entry.span.first}", f"the group {group}"
        if (fault := await self._attempts.verdict(item, name)) is None:
            if not isinstance(outcome := await self._attempt(item, entry), BadRecord):
                return outcome
            fault = await self._attempts.blame(item, name, outcome)
        if was_closed:
            return [(Topic.DROPS, entry.rejection(self._stage.name, fault))]
        self._stage.abandon(group)
        self._closed.close(group, Mark(offset=entry.span.last))
        drop = Drop(group=group, stage=self._stage.name, reason=fault.reason, detail=str(fault))
        return [(Topic.DROPS, drop)]

    def first_open_offset(self) -> int | None:
        return self._stage.first_open_offset()

    def due(self, now: float) -> list[Output]:
        return self._stage.due(now)

    async def _attempt(self, item: str, entry: Entry) -> list[Output] | BadRecord:
        for _ in range(self._stage.tries):
            try:
                with self._attempts.at(item, alone=True, blames=may_be_item_fault):
                    return await self._stage.handle(entry)
            except Exception as error:
                if (words := out_of_memory(error)) is None:
                    raise
                cause = f"{error} ({words})" if isinstance(error, RollstreamError) else words
        return BadRecord("out_of_memory", cause)
