import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rollstream.consumers.sinks.sink import SinkOffset, Source, open_sink
from rollstream.monitor.points import Point
from tests.support.records import recipe
from tests.support.sink_readers import tensorboard_curves


@pytest.mark.integration
def test_a_first_release_file_keeps_its_points_and_has_its_rewards_at_their_steps(tmp_path):
    source = Source(recipe(run={"name": "test", "dir": tmp_path}), "id")
    (folder := tmp_path / "sinks/tensorboard/id").mkdir(parents=True)
    old = [(0, "eval/reward", 1), (1, "train/loss", 4), (0, "rollout/reward", 0.25)]
    old += [(2, "train/loss", 3), (1, "rollout/reward", 0.5)]
    with (folder / "events.out.tfevents.rollstream").open("wb") as file:
        records = RecordWriter(file)
        records.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, tag, value in old:
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
            records.write(Event(step=step, summary=summary).SerializeToString())
        SinkOffset(format=1, offset=7, size=file.tell()).write(folder)
        file.write(b"half a record")

    for version in (3, 4):
        sink = open_sink("tensorboard", source)
        assert sink.resume_at == version + 4
        sink.send([Point("step", version, {"reward": 1, "drops/stale": 2}, 0, version + 4)])
        sink.close()
    assert tensorboard_curves(tmp_path) == {
        "eval/reward": [(0, 1)],
        "train/loss": [(1, 4), (2, 3)],
        "rollout/reward": [(1, 0.25), (2, 0.5), (3, 1), (4, 1)],
        "drops/stale": [(3, 2), (4, 2)],
    }
