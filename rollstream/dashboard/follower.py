"""Keeps one run's curves up to date with its topics."""

from rollstream.dashboard.curves import Curves
from rollstream.dashboard.following import Follower
from rollstream.dashboard.index import Index
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.records import Drop, Metric
from rollstream.schemas.rollouts import Trajectory

# A drop is placed among the steps, so those come first. What takes longest comes last.
TOPICS = (Topic.METRICS, Topic.WEIGHTS, Topic.DROPS, Topic.TASKS, Topic.TRAJECTORIES, Topic.SAMPLES)


class LogFollower(Follower):
    topics = TOPICS

    def __init__(self, log: RunLog) -> None:
        super().__init__(log)
        self.curves, self.index = Curves(), Index()

    def close(self) -> None:
        self.index.close()

    def add(self, topic: Topic, entry: Entry) -> None:
        record = entry.record
        if topic == Topic.SAMPLES:
            self.index.add_sample(entry.key, entry.span)
        elif isinstance(record, Metric):
            self.curves.add_metric(record)
        else:
            if isinstance(record, Drop) and self.index.is_ended_by(record):
                self.curves.add_drop(record)
            elif isinstance(record, Trajectory):
                self.curves.add_trajectory(record)
            self.index.add(record, entry.span)
