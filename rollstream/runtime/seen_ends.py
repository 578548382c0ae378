"""`ends.json`: how long `up` last saw each partition, which shows what a broker has lost since."""

import asyncio
from contextlib import suppress
from typing import Literal

from pydantic import ValidationError

from rollstream.consumers.sinks.sink import SinkOffset
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.base import Count, Part
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import write_atomically
from rollstream.store.run_folder import RunFolder

_FILE = "ends.json"
_SINK_LEAD = 10_000


class TailLost(RollstreamError):
    """A partition has become shorter while the run was up."""


class _SeenEnds(Part):
    format: Literal[1] = 1
    run: str
    bootstrap: str | None
    ends: dict[str, Count]


def seen_ends(folder: RunFolder, recipe: Recipe) -> dict[str, int]:
    """By `TOPIC/PARTITION`. Empty if they are unknown, or were seen on another broker."""
    with suppress(OSError, ValidationError):
        seen = _SeenEnds.model_validate_json((folder.path / _FILE).read_bytes())
        if (seen.run, seen.bootstrap) == (recipe.run.name, recipe.kafka.bootstrap):
            return seen.ends
    return {}


def with_sinks_places(folder: RunFolder, ends: dict[str, int]) -> dict[str, int]:
    """Raises the end of `metrics` to what a sink has read, or it would pass over new points."""
    place, further = f"{Topic.METRICS}/0", []
    for each in folder.path.glob("sinks/**/") if place in ends else ():
        with suppress(InputError, OSError):  # the sink reports it
            further.append(SinkOffset.read(each).offset)
    # One that is far ahead is from before a `--fresh`.
    near = [offset for offset in further if 0 < offset - ends[place] < _SINK_LEAD]
    return ends | {place: max(near)} if near else ends


async def note_ends(log: RunLog, folder: RunFolder, recipe: Recipe) -> None:
    """Saves the ends. If one has fallen, raises TailLost and leaves the file for the repair."""
    before, ends = seen_ends(folder, recipe), await log.all_ends()
    if any(end < before.get(place, 0) for place, end in ends.items()):
        raise TailLost("the broker has lost its last writes")
    await save_ends(folder, recipe, ends)


async def save_ends(folder: RunFolder, recipe: Recipe, ends: dict[str, int]) -> None:
    seen = _SeenEnds(run=recipe.run.name, bootstrap=recipe.kafka.bootstrap, ends=ends)
    with suppress(OSError):  # a full disk is reported elsewhere
        await asyncio.to_thread(write_atomically, folder.path / _FILE, [seen.model_dump_json()])
