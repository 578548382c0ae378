"""Records as Kafka messages: one too large for a broker travels as numbered parts."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rollstream.schemas import wire
from rollstream.schemas.base import Record
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.records import Drop, Span

PART_BYTES = 900_000  # leaves room for the key and headers under Kafka's default 1 MB
MAX_PARTS = wire.MAX_COLUMN_BYTES // PART_BYTES + 2
PART_WAIT_SECONDS = 600

Headers = Sequence[tuple[str, bytes | None]]

TOMBSTONE = ("type", b"tombstone")
"""The header of an empty message that erasing or a repair writes, and that is no record."""
FILLER = b"filler"
"""The key of one that only takes up an offset."""

_PART_HEADER = re.compile(rb"(\d{1,6})/(\d{1,6}) (\S{1,64})")


class Message(NamedTuple):
    partition: int
    offset: int
    time: float
    key: bytes | None
    value: bytes | None
    headers: Headers


@dataclass(frozen=True)
class Entry:
    """A whole record and its place on the log, or the reason why it cannot be read."""

    span: Span
    key: str
    time: float
    record: Record | BadRecord

    def rejection(self, stage: str, fault: BadRecord) -> Drop:
        return Drop(
            group=getattr(self.record, "group", self.key),
            scope="record",
            stage=stage,
            reason=fault.reason,
            detail=str(fault),
            span=self.span,
        )

    def fault(self) -> BadRecord:
        """Why a reader that expected another kind of record cannot use this one."""
        if isinstance(self.record, BadRecord):
            return self.record
        return BadRecord("wrong_topic", f"a {self.record.type} does not belong on this topic")


def split(record: Record) -> list[tuple[bytes, Headers]]:
    """The values and headers of the messages that carry a record."""
    data = wire.encode(record)
    headers = [(name, value.encode()) for name, value in record.headers().items()]
    if len(data) <= PART_BYTES:
        return [(data, headers)]
    parts = [data[start : start + PART_BYTES] for start in range(0, len(data), PART_BYTES)]
    whole = uuid.uuid4().hex
    return [
        (part, [*headers, ("part", f"{number}/{len(parts)} {whole}".encode())])
        for number, part in enumerate(parts, 1)
    ]


@dataclass
class _Unfinished:
    first: Message
    time: float = 0.0
    """Of the latest part."""
    parts: list[bytes] = field(default_factory=list)


class Assembler:
    """Turns one partition's messages, in order, into entries."""

    def __init__(self) -> None:
        self._unfinished: dict[bytes, _Unfinished] = {}

    @property
    def first_unfinished(self) -> int | None:
        """The offset of the oldest incomplete record, from which a restart must read."""
        return min((each.first.offset for each in self._unfinished.values()), default=None)

    def add(self, message: Message, *, may_begin: bool = True) -> list[Entry]:
        """Without `may_begin`, a record that begins with this message is left to another reader."""
        # In this order, so that a record whose last part comes late is still whole.
        return self._add(message, may_begin) + self._abandon(message)

    def _add(self, message: Message, may_begin: bool) -> list[Entry]:
        if message.value is None and TOMBSTONE in message.headers:
            return []
        header = next((value for name, value in message.headers if name == "part"), None)
        if header is None:
            return [_entry(message, message, message.value or b"")] if may_begin else []
        match = _PART_HEADER.fullmatch(header)
        if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_PARTS:
            fault = BadRecord("invalid", f"its part header is not 'i/n id' with n <= {MAX_PARTS}")
            return [_entry(message, message, fault)] if may_begin else []

        number, count, whole = int(match[1]), int(match[2]), match[3]
        if number == 1 and may_begin:
            self._unfinished.setdefault(whole, _Unfinished(message))
        record = self._unfinished.get(whole)
        # Otherwise it is a repeat, or the rest of a record that began before this reader did.
        if record is not None and number == len(record.parts) + 1:
            record.parts.append(message.value or b"")
            record.time = message.time
            if number == count:
                del self._unfinished[whole]
                return [_entry(record.first, message, b"".join(record.parts))]
        return []

    def _abandon(self, now: Message) -> list[Entry]:
        """Gives up on records whose producer died between two parts."""
        if not self._unfinished:
            return []
        cutoff = now.time - PART_WAIT_SECONDS
        late = [whole for whole, each in self._unfinished.items() if each.time < cutoff]
        firsts = [self._unfinished.pop(whole).first for whole in late]
        fault = BadRecord("unreadable", "it is truncated: its last parts never came")
        return [_entry(first, first, fault) for first in firsts]


def _entry(first: Message, last: Message, content: bytes | BadRecord) -> Entry:
    try:
        record = wire.decode(content, time=last.time) if isinstance(content, bytes) else content
    except BadRecord as fault:
        record = fault
    span = Span(partition=first.partition, first=first.offset, last=last.offset)
    return Entry(span, (first.key or b"").decode(errors="replace"), last.time, record)
