"""The samples that wait for a step. This has the last word on stale and repeated ones."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

from rollstream.algorithms.admission import group_drop, misfit, version_drop
from rollstream.log.parts import Entry
from rollstream.schemas.base import below_floor, ticket_number
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.recipe import NO_LAG_LIMIT
from rollstream.schemas.records import Drop, Span, TrainerState
from rollstream.schemas.rollouts import Sample
from rollstream.text.model_files import ModelFacts
from rollstream.trainer.outline import SampleOutline

STAGE = "trainer"
# Repeats of an outside group come from a masker's restart, so they are never far behind it.
OUTSIDE_WINDOW, MAX_OUTSIDE_WINDOW = 1_000, 10_000


@dataclass(frozen=True)
class Queued:
    sample: Sample | SampleOutline
    """An outline, if the ranks read the log between them."""
    span: Span


class SampleQueue:
    def __init__(
        self,
        facts: ModelFacts,
        max_lag: int,
        state: TrainerState | None,
        per_step: int = 0,
        untrainable: Callable[[Sample | SampleOutline], BadRecord | None] = lambda _: None,
    ) -> None:
        # A repeat that is older than `max_lag` steps is stale, and needs no remembering.
        steps = 1 if max_lag == NO_LAG_LIMIT else max_lag + 1  # every event carries these ids
        self._window = min(max(OUTSIDE_WINDOW, steps * per_step), MAX_OUTSIDE_WINDOW)
        self._facts = facts
        self._untrainable = untrainable
        self._max_lag = max_lag
        self._floor = state.floor if state else 0
        self._waiting: dict[str, Queued] = {}
        # A group from before a restart has no span until it is met again.
        self._trained: dict[str, Span | None] = dict.fromkeys(state.trained if state else [])
        self._read_before_restart = state.read_to if state else []

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def spans(self) -> set[Span]:
        return {queued.span for queued in self._waiting.values()}

    def offer(self, entry: Entry | Queued) -> Drop | None:
        if isinstance(entry, Queued):
            sample = entry.sample
        elif isinstance(entry.record, Sample):
            sample = entry.record
        else:
            return entry.rejection(STAGE, entry.fault())
        if sample.group in self._trained:
            self._trained[sample.group] = entry.span
            return None
        if sample.group in self._waiting or below_floor(sample.group, self._floor):
            return None
        if isinstance(sample, SampleOutline):
            fault = sample.fault
        else:
            fault = misfit(sample.trajectories, self._facts.vocab_size, self._facts.context_length)
        if fault := fault or self._untrainable(sample):
            return group_drop(sample, STAGE, fault.reason, str(fault))
        self._waiting[sample.group] = Queued(sample, entry.span)
        self._floor = max(self._floor, sample.floor)
        return None

    def has_had(self, groups: Iterable[str]) -> bool:
        """Whether none of these is still to come."""
        known = self._waiting.keys() | self._trained.keys()
        return all(group in known or below_floor(group, self._floor) for group in groups)

    @property
    def closed_tickets(self) -> int:
        """How many tickets have ended. A dropped one counts only once the floor has passed it."""
        numbers = map(ticket_number, self._trained)
        return self._floor + sum(n is not None and n >= self._floor for n in numbers)

    def drop_stale(self, version: int) -> list[Drop]:
        drops = [
            drop
            for group, queued in self._waiting.items()
            if not below_floor(group, self._floor)
            and (drop := version_drop(queued.sample, version, self._max_lag, STAGE))
        ]
        gone = {drop.group for drop in drops}
        self._waiting = {
            group: queued
            for group, queued in self._waiting.items()
            if group not in gone and not below_floor(group, self._floor)
        }
        return drops

    def drop_erased(self, erased: Container[str]) -> list[Drop]:
        gone = [self._waiting.pop(group) for group in list(self._waiting) if group in erased]
        return [group_drop(each.sample, STAGE, "forgotten", "it was erased") for each in gone]

    def take(self, count: int) -> list[Queued]:
        """Takes the oldest samples for a step."""
        by_age = sorted(self._waiting.values(), key=lambda q: (q.sample.versions[0], q.sample.time))
        for queued in by_age[:count]:
            del self._waiting[queued.sample.group]
            self._trained[queued.sample.group] = queued.span
        return by_age[:count]

    def put_back(self, taken: Iterable[Queued]) -> None:
        """Returns samples that no step was made of. One that was taken and dropped stays closed."""
        for queued in taken:
            self._trained.pop(queued.sample.group, None)
            self._waiting[queued.sample.group] = queued

    def state(self, read_to: list[int]) -> TrainerState:
        """What the step's event must hold, given how far each partition has been read."""
        offsets = list(read_to)
        for queued in self._waiting.values():
            offsets[queued.span.partition] = min(offsets[queued.span.partition], queued.span.first)
        self._forget(offsets, read_to)
        furthest = list(map(max, read_to, self._read_before_restart or read_to))
        return TrainerState(
            offsets=offsets, read_to=furthest, floor=self._floor, trained=list(self._trained)
        )

    def _forget(self, offsets: list[int], read_to: list[int]) -> None:
        """Forgets the trained ids that a new trainer could not meet as it reads from `offsets`."""
        rereading = any(map(int.__lt__, read_to, self._read_before_restart))
        outside = [group for group in self._trained if ticket_number(group) is None]
        forgotten = [group for group in self._trained if below_floor(group, self._floor)]
        for group in outside[: -self._window]:
            span = self._trained[group]
            if span.first < offsets[span.partition] if span else not rereading:
                forgotten.append(group)
        for group in forgotten:
            del self._trained[group]
