"""TensorBoard: one event file for the run. What a crash left beyond the offset is rewritten."""

# mypy: disable-error-code="import-untyped"

import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rollstream.consumers.sinks.sink import Sink, SinkOffset, Source, sink_names
from rollstream.monitor.points import Point

_FILE = "events.out.tfevents.rollstream.2"
_FORMAT_1_FILE = "events.out.tfevents.rollstream"
_FRAME = struct.Struct("<QI")  # a record's length and that length's checksum


def open_sink(source: Source) -> Sink:
    return _EventFile(source.folder / "tensorboard" / source.id)


class _EventFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        sent = SinkOffset.read(folder)
        if sent.format == 1:
            (sent := _convert(folder, sent)).write(folder)
        (folder / _FORMAT_1_FILE).unlink(missing_ok=True)
        self._file = (folder / _FILE).open("ab")
        if self._file.tell() < sent.size:  # somebody has deleted it
            (sent := SinkOffset()).write(folder)
        self._file.truncate(sent.size)
        self._file.seek(sent.size)
        self._records = RecordWriter(self._file)
        if not sent.size:
            self._records.write(Event(file_version="brain.Event:2").SerializeToString())
        self.resume_at = sent.offset
        self.where = str(folder)

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._records.write(_event(point).SerializeToString())
        self._file.flush()
        os.fsync(self._file.fileno())
        SinkOffset(offset=points[-1].offset + 1, size=self._file.tell()).write(self._folder)

    def close(self) -> None:
        self._file.close()


def _event(point: Point) -> Event:
    values = [Summary.Value(tag=tag, simple_value=v) for tag, v in sink_names(point).items()]
    return Event(wall_time=point.time, step=point.version, summary=Summary(value=values))


def _convert(folder: Path, sent: SinkOffset) -> SinkOffset:
    """Copies a format 1 file with `rollout/` at its step. The log may no longer hold its start."""
    old = folder / _FORMAT_1_FILE
    if not old.exists() or old.stat().st_size < sent.size:
        return SinkOffset()
    with (folder / _FILE).open("wb") as file:
        records, step = RecordWriter(file), 0
        for event in _events(old, sent.size):
            if any(value.tag.startswith("rollout/") for value in event.summary.value):
                event.step = step  # it follows its step's own event
            step = event.step
            records.write(event.SerializeToString())
        file.flush()
        os.fsync(file.fileno())
        return SinkOffset(offset=sent.offset, size=file.tell())


def _events(path: Path, size: int) -> Iterator[Event]:
    with path.open("rb") as file:
        while file.tell() < size:
            length, _ = _FRAME.unpack(file.read(_FRAME.size))
            yield Event.FromString(file.read(min(length, size)))
            file.seek(4, os.SEEK_CUR)  # the record's checksum
