"""Bringing a new trainer to the last committed version. It publishes nothing."""

from pathlib import Path

from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.events import Span, Weights
from rollstream.schemas.rollouts import Sample
from rollstream.store.folders import checkpoint_folders, weight_folders
from rollstream.trainer import crew as jobs
from rollstream.trainer.crew import Crew


async def recover(log: RunLog, crew: Crew, run_folder: Path) -> Weights | None:
    """Loads the checkpoint that the last event names, and trains the steps since then again."""
    events = await _events_since_checkpoint(log)
    if not events:
        return None
    last = events[-1]
    if last.checkpoint:
        folder = Path(checkpoint_folders(run_folder).locate(last.checkpoint.uri))
        await crew.order(jobs.load_checkpoint, folder)
    to_repeat = [event for event in events if event.version > _checkpointed(last)]
    message = f"resuming at version {last.version}; logged steps to train again: {len(to_repeat)}"
    await log.report("trainer", "notice", message)
    for event in to_repeat:
        await crew.order(jobs.step, [await _read_sample(log, span) for span in event.spans])
    if await crew.order(jobs.weights_checksum) != last.checksum:
        await crew.order(jobs.adopt, weight_folders(run_folder).locate(last.uri), last.checksum)
        await log.report(
            "trainer",
            "notice",
            f"training again did not give version {last.version} bit for bit, as happens when "
            "settings or hardware change: going on from its published weights",
        )
    return last


def _checkpointed(event: Weights) -> int:
    return event.checkpoint.version if event.checkpoint else 0


async def _events_since_checkpoint(log: RunLog) -> list[Weights]:
    def enough(entries: list[Entry]) -> bool:
        events = only(Weights, entries)
        return bool(events) and events[0].version <= _checkpointed(events[-1]) + 1

    end = (await log.ends(Topic.WEIGHTS))[0]
    return only(Weights, await log.scan_back(Topic.WEIGHTS, 0, end, enough))


async def _read_sample(log: RunLog, span: Span) -> Sample:
    starts, ends = {span.partition: span.first}, {span.partition: span.last + 1}
    for entry in [entry async for entry in log.scan(Topic.SAMPLES, starts, ends)]:
        if entry.span == span and isinstance(entry.record, Sample):
            return entry.record
    raise RollstreamError(f"a trained sample is missing from {Topic.SAMPLES} at {span}")
