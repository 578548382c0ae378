"""Retention on a real broker, with a log that the test writes step by step."""

import json

import pytest
from aiokafka import TopicPartition

from rollstream.log.control import begin_run
from rollstream.log.history import History
from rollstream.log.ledger import read_ledger
from rollstream.log.repair import repair_log
from rollstream.log.retention import Retention
from rollstream.log.topics import STAGE_SOURCES, Topic, changelog_name
from rollstream.runs import held_out
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import (
    Checkpoint,
    DispatcherState,
    Drop,
    RetentionState,
    Snapshot,
    Task,
    Ticket,
    TrainerState,
)
from rollstream.store.run_files import RunFiles
from tests.support.held_out import log_evaluation
from tests.support.kafka import open_log, records
from tests.support.records import group, sample, trajectory, weights


class Run:
    """Each step trains one ticket, drops one outside group, and has a checkpoint."""

    def __init__(self, log, folder):
        self.log, self.folder, self.version, self.checkpoint = log, folder, 0, None
        self.retention = Retention(log, 1, RetentionState())
        self.first_waiting = self.dispatcher_at = None

    async def end(self, topic):
        return (await self.log.ends(topic))[0]

    async def steps(self, count, *, stages=tuple(STAGE_SOURCES)):
        for _ in range(count):
            await self._step()
        for stage in stages:
            await self.snapshot(stage, await self.end(STAGE_SOURCES[stage]))

    async def snapshot(self, stage, position):
        key = json.dumps(f"0/snapshot/{position}").encode()
        value = Snapshot(position=position, reread_from=position).model_dump_json().encode()
        async with self.log.cluster.producer() as producer:
            await producer.send_and_wait(changelog_name(self.log.name, stage), value, key, 0)

    async def trim(self):
        before = await read_ledger(self.log)
        await self.retention.trim(self.version, self.checkpoint)
        assert await read_ledger(self.log) == before

    async def groups_on(self, topic):
        return [record.group for record in await records(self.log, topic)]

    async def _step(self):
        log, number = self.log, self.version
        name, outside = f"ticket-{number}", f"outside-{number}"
        read_to = self.dispatcher_at or number
        offsets = {"weights_offset": read_to, "drops_offsets": [read_to]}
        place = {"number": number, "min_version": number, "trajectories_offset": 0}
        dispatcher = DispatcherState(clock=0, open=[], **offsets)
        task = {"task": Task(row={}, source="row"), "group_size": 2, "deadline": 1}
        await log.write(Topic.TASKS, Ticket(group=name, dispatcher=dispatcher, **place, **task), 0)
        for each in (name, outside):
            await log.write(Topic.TRAJECTORIES, trajectory(each))
        await log.write(Topic.DROPS, Drop(group=outside, stage="grouper", reason="expired"))
        await log.write(Topic.GROUPS, group(name))
        span = await log.write(Topic.SAMPLES, sample(name))

        self.version += 1
        (folder := self.folder / f"v{self.version}").mkdir()
        self.checkpoint = Checkpoint(version=self.version, uri=str(folder))
        offsets = [self.first_waiting or span.last + 1]
        state = TrainerState(offsets=offsets, read_to=offsets, floor=number, trained=[name])
        fields = {"spans": [span], "checkpoint": self.checkpoint, "trainer": state}
        await log.write(Topic.WEIGHTS, weights(self.version, [name]).model_copy(update=fields))


@pytest.fixture
async def run(make_recipe, tmp_path):
    async with open_log(make_recipe(kafka={"partitions": 1})) as log:
        yield Run(log, tmp_path)


async def test_a_log_within_its_limit_is_left_alone(run):
    run.retention = Retention(run.log, 1e6, RetentionState())
    for _ in range(2):
        await run.steps(2)
        await run.trim()
    assert await records(run.log, Topic.CONTROL) == []


async def test_what_is_left_can_be_replayed_and_the_ledger_stays(run):
    for _ in range(3):
        await run.steps(3)
        await run.trim()
    kept = [f"ticket-{number}" for number in range(5, 9)]
    for topic in (Topic.TASKS, Topic.GROUPS, Topic.SAMPLES):
        assert await run.groups_on(topic) == kept
    assert [checkpoint.version for checkpoint in run.retention.checkpoints] == [6, 9]
    history = await History.whole(run.log, RunFiles(run.folder))
    assert min(await history.starting_points()) <= 6 < 9 == history.last.version
    assert 1 not in history.events
    ledger = await read_ledger(run.log)
    assert (ledger.trained, ledger.dropped, ledger.open) == (9, {"expired": 9}, 0)


async def test_old_held_out_replies_go_but_not_version_0s_or_any_scores(make_recipe, tmp_path):
    settings = make_recipe(kafka={"partitions": 1}, algorithm="sft", data={"eval": "held.jsonl"})
    async with open_log(settings) as log:
        run = Run(log, tmp_path)
        await log_evaluation(log, 0, [0, 0])
        for rewards in ([1, 0], [1, 1], [0, 1], [0, 1]):
            await run.steps(2)
            await log_evaluation(log, run.version, rewards)
            await run.trim()
        found = await held_out.measured(log)
        assert [each["version"] for each in found if not each["has_replies"]] == [2, 4]
        (row, *_) = (await held_out.compare(log, 0, 2))["rows"]
        assert (row["change"], row["before"]["version"], row["after"]) == ("fixed", 0, None)
        with pytest.raises(InputError, match=r"kafka\.keep_gb has deleted"):
            await held_out.rows(log, 2)


async def test_a_stage_that_is_behind_keeps_its_records(run):
    await run.steps(1)
    for _ in range(3):
        await run.steps(2, stages=["masker"])
        await run.trim()
    assert (await run.groups_on(Topic.TRAJECTORIES))[0] == "ticket-1"
    assert (await run.groups_on(Topic.GROUPS))[0] == "ticket-4"
    assert "waits for the grouper" in (await records(run.log, Topic.METRICS))[-1].message


async def test_an_outside_reader_keeps_its_records(run):
    await run.steps(4)
    place = TopicPartition(run.log.full_name(Topic.SAMPLES), 0)
    async with run.log.cluster.consumer(group_id=f"{run.log.name}.audit") as reader:
        reader.assign([place])
        await reader.commit({place: 1})
    await run.trim()
    await run.steps(1)
    await run.trim()
    assert (await run.groups_on(Topic.SAMPLES))[0] == "ticket-1"
    assert (await run.groups_on(Topic.GROUPS))[0] == "ticket-3"


async def test_a_sample_that_waited_at_the_checkpoint_is_kept(run):
    await run.steps(4)
    run.first_waiting = 1
    for _ in range(2):
        await run.steps(1)
        await run.trim()
    assert (await run.groups_on(Topic.SAMPLES))[0] == "ticket-1"
    assert (await run.groups_on(Topic.GROUPS))[0] == "ticket-4"


async def test_a_dispatcher_that_is_behind_keeps_its_records(run):
    run.dispatcher_at = 2
    for _ in range(2):
        await run.steps(5)
        await run.trim()
    assert (await run.groups_on(Topic.DROPS))[0] == "outside-2"
    assert (await records(run.log, Topic.WEIGHTS))[0].version == 3
    assert (await run.groups_on(Topic.GROUPS))[0] == "ticket-4"


async def test_without_a_checkpoint_every_step_is_kept(run, monkeypatch):
    monkeypatch.setattr("rollstream.log.retention._CHECKPOINT_WAIT_SECONDS", 0)
    for _ in range(3):
        await run.steps(2)
        run.checkpoint = None
        await run.trim()
    assert (
        len(await run.groups_on(Topic.SAMPLES)) == len(await records(run.log, Topic.WEIGHTS)) == 6
    )


async def test_a_replaced_trainer_deletes_nothing(run):
    await run.steps(2)
    await run.trim()
    await run.steps(2)
    await run.retention.trim(3, Checkpoint(version=3, uri="v3"))
    assert len(await run.groups_on(Topic.SAMPLES)) == 4


async def test_a_reader_beyond_its_topics_end_gets_the_next_record(run, make_recipe):
    await begin_run(run.log, make_recipe())
    await run.steps(2)
    assert await repair_log(run.log, make_recipe(), {}, leads=False) == []
    await run.snapshot("masker", 5)
    (said,) = await repair_log(run.log, make_recipe(), {}, leads=False)
    assert "3 of groups" in said
    assert (await run.log.write(Topic.GROUPS, group("next"))).first == 5
    assert await repair_log(run.log, make_recipe(), {}, leads=False) == []
