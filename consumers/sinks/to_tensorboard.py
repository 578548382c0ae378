"""TensorBoard: one event file for the run. What a crash left beyond the offset is rewritten."""

# mypy: disable-error-code="import-untyped"

import os
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rollstream.consumers.sinks.sink import Point, Sink, SinkOffset, Source


def open_sink(source: Source) -> Sink:
    return _EventFile(source.folder / "tensorboard" / source.id)


class _EventFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        sent = SinkOffset.read(folder)
        self._file = (folder / "events.out.tfevents.rollstream").open("ab")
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
            for section in point.sections:
                self._records.write(_event(point, section).SerializeToString())
        self._file.flush()
        os.fsync(self._file.fileno())
        SinkOffset(offset=points[-1].offset + 1, size=self._file.tell()).write(self._folder)

    def close(self) -> None:
        self._file.close()


def _event(point: Point, section: str) -> Event:
    values = [Summary.Value(tag=tag, simple_value=v) for tag, v in point.named(section).items()]
    summary = Summary(value=values)
    return Event(wall_time=point.time, step=point.version_of(section), summary=summary)
