"""A run's committed steps, with the recipes and checkpoints that they name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollstream.log.control import logged_recipes
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.events import Checkpoint, Weights
from rollstream.schemas.recipe import Recipe
from rollstream.store.folders import checkpoint_folders, weight_folders


@dataclass(frozen=True)
class History:
    log: RunLog
    folder: Path
    events: dict[int, Weights]
    """By version, oldest first."""
    recipes: dict[int, Recipe]

    @classmethod
    async def whole(cls, log: RunLog, folder: Path) -> Self:
        return await cls._of(log, folder, [entry async for entry in log.scan(Topic.WEIGHTS)])

    @classmethod
    async def since_checkpoint(cls, log: RunLog, folder: Path) -> Self:
        """Reads no further back than recovery needs, however long the run."""

        def enough(entries: list[Entry]) -> bool:
            events = only(Weights, entries)
            return bool(events) and events[0].version <= version_of(events[-1].checkpoint)

        end = (await log.ends(Topic.WEIGHTS))[0]
        return await cls._of(log, folder, await log.scan_back(Topic.WEIGHTS, 0, end, enough))

    @classmethod
    async def _of(cls, log: RunLog, folder: Path, entries: list[Entry]) -> Self:
        events = {event.version: event for event in only(Weights, entries)}
        return cls(log, folder, events, await logged_recipes(log))

    @property
    def last(self) -> Weights | None:
        return next(reversed(self.events.values()), None)

    def after(self, version: int) -> list[Weights]:
        return [event for event in self.events.values() if event.version > version]

    async def starting_points(self) -> dict[int, Checkpoint | None]:
        """By version, oldest first: the states from which every later step is still on the log."""
        starts = await self.log.starts(Topic.SAMPLES)
        cut_short = [
            event.version
            for event in self.events.values()
            if event.restores is not None
            or any(span.first < starts[span.partition] for span in event.spans)
        ]
        first = next(iter(self.events.values()), None)
        # A fork's first event has no step of its own.
        oldest = max([*cut_short, first.version - bool(first.spans) if first else 0])
        named = {event.checkpoint for event in self.events.values() if event.checkpoint}
        points = {0: None} | {c.version: c for c in named if self.path_of(c).exists()}
        return {version: points[version] for version in sorted(points) if version >= oldest}

    def has_files(self, event: Weights) -> bool:
        return Path(weight_folders(self.folder).locate(event.uri)).exists()

    def path_of(self, checkpoint: Checkpoint) -> Path:
        return Path(checkpoint_folders(self.folder).locate(checkpoint.uri))


def version_of(checkpoint: Checkpoint | None) -> int:
    return checkpoint.version if checkpoint else 0
