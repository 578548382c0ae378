"""Deletes the images that no record names any more, once the log has lost its oldest records."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import NoReturn

from rollstream.images.markers import around_markers
from rollstream.images.store import STORED, ImageStore
from rollstream.log.history import run_files
from rollstream.log.positions import Offsets
from rollstream.log.reader import Reader
from rollstream.log.run_log import RunLog
from rollstream.log.topics import WITH_CONVERSATIONS, Topic
from rollstream.schemas.conversations import Turn
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Start, Ticket
from rollstream.schemas.rollouts import Group, Sample, Trajectory

_TOPICS = (Topic.TASKS, *WITH_CONVERSATIONS)
_SWEEPS_IN_A_GRACE = 10


async def delete_unused_images(recipe: Recipe, log: RunLog, role: str) -> NoReturn:
    """Sweeps for ever, whatever fails, and reports each cause of failure once."""
    reported: set[str] = set()
    while True:
        async with AsyncExitStack() as readers:
            retention = ImageRetention(recipe, log, readers)
            try:
                while True:
                    await asyncio.sleep(retention.store.grace / _SWEEPS_IN_A_GRACE)
                    await retention.sweep()
            except (RollstreamError, OSError) as error:
                # Without the digest, which differs from one try to the next.
                if (cause := str(error).rpartition(": ")[2]) not in reported:
                    await log.report(role, "notice", f"old images were not deleted: {error}")
                    reported.add(cause)


class ImageRetention:
    def __init__(self, recipe: Recipe, log: RunLog, stack: AsyncExitStack) -> None:
        self.store = ImageStore(recipe)
        self._recipe, self._log, self._stack = recipe, log, stack
        self._readers: dict[Topic, Reader] = {}
        self._newest: dict[tuple[Topic, int], dict[str, int]] = {}
        """By partition and digest, where the last record lies that names it."""
        self._done_at: dict[Topic, Offsets] | None = None
        """The topics' starts at the last sweep that left nothing for later."""

    async def sweep(self) -> None:
        starts = {t: await self._log.starts(t) for t in _TOPICS}
        if starts == self._done_at or not any(any(each.values()) for each in starts.values()):
            return
        # Listed first: an image is stored before the record that names it.
        stored = await asyncio.to_thread(self.store.digests)
        unused = stored - await self._named(starts)
        since = await self._ours_since() if unused else 0
        if await asyncio.to_thread(self._delete, unused, since):
            self._done_at = starts

    async def _named(self, starts: dict[Topic, Offsets]) -> set[str]:
        for topic, first in starts.items():
            if topic not in self._readers:
                opened = self._log.reader(topic, first, skip_deleted=True)
                self._readers[topic] = await self._stack.enter_async_context(opened)
            ends = await self._log.ends(topic)
            async for entry in self._readers[topic].until(ends):
                newest = self._newest.setdefault((topic, entry.span.partition), {})
                newest |= dict.fromkeys(images_in(entry.record), entry.span.first)
                await asyncio.sleep(0)  # a gateway serves meanwhile
        for (topic, partition), newest in self._newest.items():
            for digest in [d for d, at in newest.items() if at < starts[topic][partition]]:
                del newest[digest]
        return {digest for newest in self._newest.values() for digest in newest}

    async def _ours_since(self) -> float:
        """The time from which stored images are this run's. Runs of one name share a folder."""
        if self._recipe.store.uri is None:
            return 0
        first = (await self._log.records(Topic.CONTROL, Start))[0]
        place = (await run_files(self._log, self._recipe)).place
        return max(first.time, await asyncio.to_thread(self.store.namesakes_last_write, place))

    def _delete(self, unused: set[str], since: float) -> bool:
        """Deletes the unused images. False if some are too young, and may yet be named."""
        done = True
        for digest in unused:
            if (stored_at := self.store.stored_at(digest)) is None or stored_at < since:
                continue
            if time.time() - stored_at < self.store.grace:
                done = False
            else:
                self.store.delete(digest)
        return done


def images_in(record: object) -> Iterator[str]:
    """The digests that a record names."""
    if isinstance(record, Ticket) and isinstance(sources := record.task.row.get("images"), list):
        yield from (s.removeprefix(STORED) for s in map(str, sources) if s.startswith(STORED))
    if isinstance(record, Turn):
        for message in record.messages:
            yield from around_markers(message["content"])[1]
    if isinstance(record, Turn | Trajectory):
        yield from (image.digest for each in record.segments for image in each.images or ())
    if isinstance(record, Group | Sample):
        for trajectory in record.trajectories:
            yield from images_in(trajectory)
