"""What the dashboard would have warned of, at each moment of a finished run."""

from rollstream.dashboard.follower import TOPICS, LogFollower
from rollstream.dashboard.warnings import warnings_for
from rollstream.log.topics import Topic
from rollstream.runs.attach import attach


async def warnings_ever(folder):
    async with attach(str(folder), None) as run:
        entries = [(topic, entry) for topic in TOPICS async for entry in run.log.scan(topic)]
    follower, found = LogFollower(run.log), {}
    for topic, entry in sorted(entries, key=lambda each: each[1].time):
        follower.add(topic, entry)
        if topic in (Topic.METRICS, Topic.DROPS, Topic.WEIGHTS):
            found |= warnings_for(run.recipe, follower.curves, follower.index)
    return found
