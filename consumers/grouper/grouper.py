"""The grouper: from trajectories to finished groups with advantages. A pure function of its log."""

from collections.abc import Callable
from functools import partial

from rollstream.algorithms.admission import misfit
from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.consumers.cursor import Output
from rollstream.consumers.faust.stage import run_stage
from rollstream.consumers.grouper.group import STAGE, OpenGroup, as_failure, close_group
from rollstream.consumers.poison_pills import PoisonPillHandler
from rollstream.log.attempts import Attempts
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.base import below_floor, ticket_number
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Expiry, Failure, Reward, Trajectory
from rollstream.text.model_files import ModelFacts, fetch_model, read_facts

MAX_OPEN_TOKENS = 100_000_000

Incoming = Trajectory | Reward | Failure | Expiry


async def run_grouper(recipe: Recipe, log: RunLog) -> None:
    facts = read_facts(fetch_model(recipe.model.path, weights=False))
    home = partial(log.partition_of, Topic.TRAJECTORIES)
    logic = partial(Grouper, recipe, facts, home)
    await run_stage(log, STAGE, partial(PoisonPillHandler, Attempts(recipe, log, STAGE), logic))


class Grouper:
    name, tries = STAGE, 1

    def __init__(
        self, recipe: Recipe, facts: ModelFacts, home: Callable[[str], int], closed: ClosedGroups
    ) -> None:
        self._recipe = recipe
        self._facts = facts
        self._home = home
        self._closed = closed
        self._open: dict[str, OpenGroup] = {}
        self._held = 0

    async def handle(self, entry: Entry) -> list[Output]:
        record = entry.record
        try:
            if not isinstance(record, Incoming):
                raise entry.fault()
            # Clients hash keys differently, and only one partition may own a group.
            if entry.span.partition != self._home(record.group):
                return [(Topic.TRAJECTORIES, record)]
            if record.group in self._closed:
                return self._after_close(record)
            return self._accept(entry, record)
        except BadRecord as fault:
            return [(Topic.DROPS, entry.rejection(STAGE, fault))]

    def first_open_offset(self) -> int | None:
        return min((group.first_offset for group in self._open.values()), default=None)

    def abandon(self, group: str) -> None:
        self._open.pop(group, None)
        self._held = sum(each.weight for each in self._open.values())

    def due(self, now: float) -> list[Output]:
        """Expires outside groups. The dispatcher does that for tickets, on its own clock."""
        cutoff = now - self._recipe.rollout.deadline
        return [
            (Topic.TRAJECTORIES, Expiry(group=name))
            for name, group in self._open.items()
            if group.first_time < cutoff and ticket_number(name) is None
        ]

    def _accept(self, entry: Entry, record: Incoming) -> list[Output]:
        if isinstance(record, Trajectory) and (
            fault := misfit([record], self._facts.vocab_size, self._facts.context_length)
        ):
            raise fault
        group = self._open.get(record.group) or OpenGroup(entry.span.first, entry.time)
        weight_before = group.weight if record.group in self._open else 0
        is_new = isinstance(record, Expiry) or group.add(record)
        if is_new and isinstance(record, Trajectory):
            group.spans[record.rollout] = entry.span
        self._open[record.group] = group
        self._held += group.weight - weight_before
        self._raise_floor(record.floor)

        outputs: list[Output] = []
        if is_new and (failure := as_failure(record)):
            drop = entry.rejection(STAGE, BadRecord(failure.reason, failure.detail))
            outputs.append((Topic.DROPS, drop.model_copy(update={"scope": "rollout"})))
        if isinstance(record, Expiry) or group.complete:
            self._forget(record.group, entry)
            outputs += close_group(record.group, group, self._recipe)
        return outputs + self._make_room(entry) if self._held > MAX_OPEN_TOKENS else outputs

    def _raise_floor(self, floor: int) -> None:
        if floor > self._closed.floor:
            self._closed.raise_floor(floor)
            self._open = {n: g for n, g in self._open.items() if not below_floor(n, floor)}
            self._held = sum(group.weight for group in self._open.values())

    def _after_close(self, record: Incoming) -> list[Output]:
        mark = self._closed.mark(record.group)
        if isinstance(record, Expiry):
            if mark is not None:
                return []
            # The dispatcher still waits for it, so the floor may have come from another run.
            detail = f"a record put the floor at {self._closed.floor}, above this open ticket"
            drop = Drop(group=record.group, stage=STAGE, reason="below_floor", detail=detail)
            return [(Topic.DROPS, drop)]
        if mark is not None and (
            record.rollout not in mark.rewards
            or (isinstance(record, Reward) and record.reward != mark.rewards[record.rollout])
        ):
            raise BadRecord("late", f"a {record.type} found its group closed: {record.rollout}")
        return []

    def _make_room(self, entry: Entry) -> list[Output]:
        """Drops the oldest outside groups while too much is held. The dispatcher bounds tickets."""
        outputs: list[Output] = []
        outside = (name for name in list(self._open) if ticket_number(name) is None)
        while self._held > MAX_OPEN_TOKENS and (name := next(outside, None)):
            self._forget(name, entry)
            detail = f"unfinished groups hold over {MAX_OPEN_TOKENS:,} tokens, and it is the oldest"
            drop = Drop(group=name, stage=STAGE, reason="crowded_out", detail=detail)
            outputs.append((Topic.DROPS, drop))
        return outputs

    def _forget(self, name: str, entry: Entry) -> None:
        group = self._open.pop(name)
        self._held -= group.weight
        self._closed.close(name, Mark(offset=entry.span.last, rewards=group.rewards))
