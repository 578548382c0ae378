"""What the dashboard would have warned of, at each moment of a finished run."""

from rollstream.dashboard.following import TOPICS, Following
from rollstream.dashboard.warnings import warnings_for
from rollstream.log.topics import Topic
from rollstream.runs.attach import attach


async def warnings_ever(folder):
    async with attach(str(folder), None) as run:
        entries = [(topic, entry) for topic in TOPICS async for entry in run.log.scan(topic)]
    following, found = Following(run.log), {}
    for topic, entry in sorted(entries, key=lambda each: each[1].time):
        following.hear(topic, entry)
        if topic in (Topic.METRICS, Topic.DROPS, Topic.WEIGHTS):
            found |= warnings_for(run.recipe, following.curves, following.index)
    return found
