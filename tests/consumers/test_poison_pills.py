"""Items that end a role, through the stages' handler and the worker's quarantine."""

import asyncio
import shutil
from contextlib import suppress
from functools import partial

import pytest

from rollstream.consumers.closed import ClosedGroups
from rollstream.consumers.grouper import grouper
from rollstream.consumers.poison_pills import PoisonPillHandler
from rollstream.log.attempts import Attempts, attempts_folder
from rollstream.log.topics import Topic
from rollstream.producers.inbox import Claim
from rollstream.producers.rollout.worker import Quarantine
from rollstream.schemas.errors import Hung, RollstreamError, RunFailed
from rollstream.schemas.records import DispatcherState, Span, Task, Ticket
from rollstream.schemas.rollouts import Segment
from tests.support.kafka import records
from tests.support.records import FACTS, entry, recipe, trajectory


class Killed(BaseException):
    pass


class Lives:
    """Groupers, one after the other, each of which reads the same groups of one."""

    def __init__(self, recipe, log, monkeypatch):
        self.recipe, self.log, self.faults = recipe, log, {}
        self.folder = attempts_folder(recipe, "grouper")
        self.at_the_kill = self.folder.with_name("copy")
        close = grouper.close_group

        def closing(name, *rest):
            if (fault := self.faults.get(name)) is Killed:
                shutil.copytree(self.folder, self.at_the_kill)
            if fault:
                raise fault
            return close(name, *rest)

        monkeypatch.setattr(grouper, "close_group", closing)

    async def read(self, *names):
        """What became of each group, or None if it was killed, and so cleaned nothing up."""
        logic = partial(grouper.Grouper, self.recipe, FACTS, lambda _: 0)
        handler = PoisonPillHandler(
            Attempts(self.recipe, self.log, "grouper"), logic, ClosedGroups()
        )
        try:
            entries = [entry(trajectory(name, size=1), n) for n, name in enumerate(names)]
            return [(await handler.handle(each))[0][1] for each in entries]
        except Killed:
            shutil.rmtree(self.folder)
            self.at_the_kill.rename(self.folder)


@pytest.fixture
def lives(make_recipe, log, monkeypatch):
    return Lives(make_recipe(), log, monkeypatch)


def fates(outputs):
    return [getattr(each, "reason", each.type) for each in outputs]


async def test_chance_and_outages_drop_nothing_and_a_fourth_crash_does(lives, log):
    for _ in range(2):
        lives.faults = {"b": Killed}
        assert [await lives.read("a", "b", "c") for _ in range(3)] == [None] * 3
        for blameless in (RollstreamError("the broker is away"), asyncio.CancelledError()):
            lives.faults = {"b": blameless}
            with pytest.raises(type(blameless)):
                await lives.read("a", "b", "c")
        lives.faults = {}
        assert fates(await lives.read("a", "b", "c")) == ["group"] * 3
    assert not any(lives.folder.iterdir())

    for fault in (Killed, Hung("slow"), Killed, ZeroDivisionError("of its own")):
        lives.faults = {"b": fault}
        with suppress(Hung, ZeroDivisionError):
            assert await lives.read("a", "b", "c") is None
    for _ in range(2):
        outputs = await lives.read("a", "b", "c")
        assert fates(outputs) == ["group", "crashed", "group"]
    assert (outputs[1].group, outputs[1].scope) == ("b", "group")
    assert "ZeroDivisionError: of its own" in outputs[1].detail
    (notice,) = [m.message for m in await records(log, Topic.METRICS) if m.name == "notice"]
    assert notice.startswith("dropped the group b (crashed): the process ended 4 times")


async def test_lack_of_memory_drops_at_once_unless_every_group_has_it(lives):
    names = [f"g{number}" for number in range(30)]
    lives.faults = dict.fromkeys(names[:7] + names[8:15], MemoryError("12 GB"))
    assert fates(await lives.read(*names[:16])) == (["out_of_memory"] * 7 + ["group"]) * 2
    lives.faults = dict.fromkeys(names, RuntimeError("DefaultCPUAllocator: can't allocate memory"))
    with pytest.raises(
        RunFailed, match=r"8 items in a row have failed, the last the group g23.*allo"
    ):
        await lives.read(*names[16:])


@pytest.mark.parametrize(
    ("logprob", "fate"),
    [(0.0, "group"), (1e-4, "group"), (None, "group"), (0.3, "bad_logprob"), (1e39, "bad_logprob")],
)
async def test_a_logprob_above_zero_is_refused_beyond_rounding(logprob, fate):
    reply = Segment(tokens=[8, 9], logprobs=[-1.0, logprob], version=0)
    rollout = trajectory(size=1, segments=[Segment(tokens=[2]), reply])
    stage = grouper.Grouper(recipe(), FACTS, lambda _: 0, ClosedGroups())
    assert fates([(await stage.handle(entry(rollout)))[0][1]]) == [fate]


def claim(number):
    ticket = Ticket(
        group=f"ticket-{number}",
        number=number,
        task=Task(row={}, source=f"rows.jsonl:{number}"),
        group_size=2,
        min_version=0,
        deadline=0.0,
        trajectories_offset=0,
        dispatcher=DispatcherState(clock=0.0, open=[], weights_offset=0, drops_offsets=[]),
    )
    return Claim(ticket, Span(partition=0, first=number, last=number), [0, 1])


async def test_of_the_tasks_that_fail_together_only_the_cause_is_given_up(make_recipe, log):
    unfinished, at_once = {number: claim(number) for number in range(4)}, []

    async def life():
        quarantine, running = Quarantine(make_recipe(), log), set()

        async def roll_out(number):
            running.add(number)
            await asyncio.sleep(0)
            at_once.append(len(running))
            if 2 in running:
                raise RuntimeError("the engine has failed")
            running.remove(number)

        async def serve(number):
            await quarantine.run(unfinished[number], partial(roll_out, number))
            del unfinished[number]

        async with asyncio.TaskGroup() as tasks:
            for number in list(unfinished):
                tasks.create_task(serve(number))

    for _ in range(5):
        with pytest.raises(ExceptionGroup):
            await life()
    await life()
    assert (unfinished, at_once[:12], set(at_once[12:])) == ({}, [4] * 12, {1})
    failures = await records(log, Topic.TRAJECTORIES)
    assert [(f.group, f.slot, f.reason) for f in failures] == [
        ("ticket-2", n, "crashed") for n in (0, 1)
    ]
    assert "the task rows.jsonl:2" in failures[0].detail


async def test_an_outage_does_not_count_against_a_task(make_recipe, log):
    async def roll_out():
        raise ExceptionGroup("its rollouts", [RollstreamError("the broker is away")])

    for _ in range(7):
        with pytest.raises(ExceptionGroup):
            await Quarantine(make_recipe(), log).run(claim(0), roll_out)
    assert await records(log, Topic.TRAJECTORIES) == []
