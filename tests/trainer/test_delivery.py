"""The publisher and followers around a store, on a real broker and with a scripted learner."""

import asyncio
import os
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import torch

from rollstream.engines.follower import Follower
from rollstream.log.commits import fence
from rollstream.log.control import begin_run
from rollstream.log.history import History, run_files
from rollstream.log.retention import Retention
from rollstream.log.topics import Topic
from rollstream.schemas.errors import InputError, RunFailed, StoreUnreachable, WeightsUnreadable
from rollstream.schemas.records import Span, TrainerState
from rollstream.store.client import StoreClient
from rollstream.store.tensors import read_tensors
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.queue import Queued
from rollstream.trainer.step import run_step
from tests.support.kafka import records, wait_for_records
from tests.support.records import sample
from tests.support.stores import saver_of, weights_of

PART = "part-0/model.safetensors"


class ScriptedWorkers:
    """Has a method for each job that a step and the publisher execute."""

    def __init__(self):
        self.steps, self.fails_at, self.metrics = 0, None, {}
        self.weights = weights_of
        saver = saver_of(lambda: self.weights(self.steps))
        self.begin_storing, self._begin_repair = saver.begin, saver.begin_repair

    async def execute(self, job, *arguments):
        return getattr(self, job.__name__)(*arguments)

    def train(self, step):
        self.steps += 1
        if self.steps == self.fails_at:
            raise RunFailed("diverged")
        return dict(self.metrics)

    async def begin_repair(self, files, stored):
        return self._begin_repair(files, stored)


@pytest.fixture
async def recipe(log, make_recipe, tmp_path):
    (tmp_path / "store").mkdir()
    recipe = make_recipe(store={"uri": str(tmp_path / "store"), "shard_gb": 1e-5})
    await begin_run(log, recipe)
    return recipe


@pytest.fixture
def uploads(monkeypatch):
    """They wait while this event is clear."""
    (gate := threading.Event()).set()
    put = StoreClient.put
    monkeypatch.setattr(StoreClient, "put", lambda *arguments: (gate.wait(60), put(*arguments)))
    yield gate
    gate.set()


@asynccontextmanager
async def trainer(log, recipe, workers=None):
    (files := await run_files(log, recipe)).prepare()
    last = (await History.since_checkpoint(log, files)).last
    async with fence(log) as commit:
        retention = await Retention.open(log, 10)
        publisher = Publisher(
            recipe, 0, log, files, workers or ScriptedWorkers(), commit, retention, last
        )
        async with publisher.running():
            yield publisher


async def step(publisher, checkpoint=False):
    batch = [Queued(sample(f"g{publisher.version}"), Span(partition=0, first=0, last=0))]
    state = TrainerState(offsets=[0, 0], read_to=[0, 0], floor=0, trained=[])
    await run_step(
        publisher._recipe, publisher._workers, publisher, batch, state, checkpoint=checkpoint
    )


async def test_the_next_step_runs_during_an_upload_and_the_commit_needs_no_batch(
    log, recipe, uploads
):
    async with trainer(log, recipe, workers := ScriptedWorkers()) as publisher:
        uploads.clear()
        await step(publisher, checkpoint=True)
        second = asyncio.create_task(step(publisher))
        assert await records(log, Topic.WEIGHTS) == []
        assert (workers.steps, second.done()) == (2, False)
        uploads.set()
        await second
        first, last = await wait_for_records(log, Topic.WEIGHTS, 2)
    assert (first.version, last.version, last.checkpoint) == (1, 2, first.checkpoint)
    assert Path(first.checkpoint.uri, PART).exists()
    assert last.metrics["delta_bytes"] > last.metrics["snapshot_bytes"] == 0


@pytest.mark.parametrize("in_store", [False, True])
async def test_every_nth_version_is_kept_whole_also_after_the_setting_has_changed(
    log, make_recipe, tmp_path, in_store
):
    (tmp_path / "store").mkdir()
    store = {"uri": str(tmp_path / "store"), "snapshot_every": 4} if in_store else {}
    workers = ScriptedWorkers()
    for every, last in ((3, 7), (None, 16)):
        recipe = make_recipe(store=store, train={"keep_every": every, "keep_versions": 2})
        await begin_run(log, recipe)
        async with trainer(log, recipe, workers) as publisher:
            while publisher.version < last:
                await step(publisher)
    files = await run_files(log, recipe)
    assert {own for own in files.weights.versions().values() if own < 12} == {3, 6}
    for event in (await records(log, Topic.WEIGHTS))[2:6:3]:
        assert read_tensors(str(files.fetch(event)), event.checksum)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
async def test_the_version_before_last_leaves_the_page_cache_before_one_is_written(
    log, make_recipe, monkeypatch
):
    def note(descriptor, start, length, advice):
        folder = Path(f"/proc/self/fd/{descriptor}").readlink().parent
        newest = max(each.name for each in folder.parent.iterdir())
        freed.append((folder.name[:7], newest[:7], advice))

    freed = []
    monkeypatch.setattr(os, "posix_fadvise", note)
    await begin_run(log, recipe := make_recipe())
    async with trainer(log, recipe) as publisher:
        for _ in range(4):
            await step(publisher)
    unneeded = os.POSIX_FADV_DONTNEED
    assert freed == [("v000001", "v000002", unneeded), ("v000002", "v000003", unneeded)]


async def test_a_stop_saves_a_checkpoint_once_and_the_next_step_names_it(log, recipe):
    async with trainer(log, recipe) as publisher:
        await publisher.save_at_stop()  # of nothing
        await step(publisher, checkpoint=True)
        await step(publisher)
        await publisher.save_at_stop()
        await publisher.save_at_stop()
    async with trainer(log, recipe) as publisher:
        await step(publisher)
    saved = (await records(log, Topic.WEIGHTS))[-1].checkpoint
    assert (await run_files(log, recipe)).checkpoints.versions() == {saved.uri: 2}
    notices = [m.message for m in await records(log, Topic.METRICS) if m.name == "notice"]
    assert notices == ["saved a checkpoint of version 2"]


async def test_a_checkpoint_that_fails_at_a_stop_leaves_the_one_before(log, recipe, monkeypatch):
    def full(*_):
        raise RunFailed("no room")

    async with trainer(log, recipe, ScriptedWorkers()) as publisher:
        await step(publisher, checkpoint=True)
        await step(publisher)
        await publisher.settle()
        monkeypatch.setattr("rollstream.store.checkpoints.write_shard", full)
        await publisher.save_at_stop()
    history = await History.since_checkpoint(log, await run_files(log, recipe))
    assert history.files.checkpoints.versions() == {history.last.checkpoint.uri: 1}
    assert "saved no checkpoint" in (await records(log, Topic.METRICS))[-1].message


async def test_smaller_passes_are_announced_once(log, recipe):
    async with trainer(log, recipe, workers := ScriptedWorkers()) as publisher:
        await step(publisher)
        workers.metrics = {"pass_limit": 1024.0}
        await step(publisher)
        await step(publisher)
    (notice,) = [m.message for m in await records(log, Topic.METRICS) if m.name == "notice"]
    assert "ran out of memory, so passes now take at most 1,024 tokens" in notice


async def test_a_step_that_fails_leaves_the_one_before_committed(log, recipe, uploads):
    (workers := ScriptedWorkers()).fails_at = 2
    with pytest.raises(RunFailed):
        async with trainer(log, recipe, workers) as publisher:
            uploads.clear()
            await step(publisher)
            asyncio.get_running_loop().call_soon(uploads.set)
            await step(publisher)
    assert [event.version for event in await records(log, Topic.WEIGHTS)] == [1]


async def test_a_version_that_cannot_be_written_does_not_count(log, recipe):
    workers = ScriptedWorkers()
    workers.weights = lambda _: {name: each * torch.nan for name, each in weights_of(0).items()}
    with pytest.raises(RunFailed, match="not finite"):
        async with trainer(log, recipe, workers) as publisher:
            await step(publisher)
    assert (publisher.version, await records(log, Topic.WEIGHTS)) == (0, [])


async def test_files_in_the_runs_folder_are_flushed_before_their_commit(
    log, make_recipe, monkeypatch
):
    flushed = []
    await begin_run(log, recipe := make_recipe())
    monkeypatch.setattr("rollstream.store.disk.flush", lambda *paths: flushed.extend(paths))

    async def commit(event):
        for file in (Path(event.checkpoint.uri, PART), Path(event.uri, "model.safetensors")):
            assert {file, *file.parents} <= set(flushed)

    async with trainer(log, recipe) as publisher:
        publisher._commit = commit
        await step(publisher, checkpoint=True)
    assert publisher.checkpoint.version == 1


async def test_an_upload_that_fails_commits_nothing_and_ends_the_wait(log, recipe, monkeypatch):
    def refuse(*_):
        raise StoreUnreachable("no answer")

    monkeypatch.setattr(StoreClient, "put", refuse)
    with pytest.raises(StoreUnreachable):
        async with trainer(log, recipe) as publisher, asyncio.timeout(60):
            await step(publisher)
            while True:
                await publisher.trim()
                await asyncio.sleep(0.01)
    assert await records(log, Topic.WEIGHTS) == []


async def test_a_follower_gets_whole_folders_and_has_a_broken_chain_mended(
    log, recipe, monkeypatch
):
    monkeypatch.setattr("rollstream.engines.follower.HEARTBEAT_SECONDS", 0.1)
    loaded = []

    async def load(event):
        for each in [*loaded[-1:], event]:
            read_tensors(each.uri, each.checksum)
        loaded.append(event)

    async def train_and_catch_up(steps):
        for _ in range(steps):
            await step(publisher)
        await publisher.settle()
        await follower.catch_up()

    async with trainer(log, recipe) as publisher, Follower.open(log, recipe) as follower:
        await train_and_catch_up(2)
        await follower.load_newest(load)
        await train_and_catch_up(2)
        delta = max(Path((await records(log, Topic.WEIGHTS))[2].uri).glob("*.delta"))
        delta.write_bytes(b"?")
        await log.report("trainer", "ready")
        await log.report("trainer", "heartbeat")
        await follower.load_newest(load)
        await train_and_catch_up(1)
        await follower.load_newest(load)
        assert [event.version for event in loaded] == [2, 4, 5]
        assert [Path(event.uri).exists() for event in loaded] == [False, False, True]
        assert Path(loaded[-1].uri).is_relative_to(recipe.run.folder)
        assert Path(loaded[-1].uri, "model.safetensors.index.json").exists()
    notices = [each.message for each in await records(log, Topic.METRICS) if each.name == "notice"]
    assert notices == [
        f"the weights at {delta} are damaged or cut short: stored version 4 whole again"
    ]


async def test_without_a_trainer_damage_is_raised_but_only_where_files_are_read(log, recipe):
    async with trainer(log, recipe) as publisher:
        await step(publisher)
    (event,) = await records(log, Topic.WEIGHTS)
    (shard := next(Path(event.uri).glob("*.safetensors"))).write_bytes(b"")
    loaded = asyncio.Queue()
    async with Follower.open(log, recipe) as follower:
        with pytest.raises(WeightsUnreadable, match=str(shard)):
            await follower.load_newest(loaded.put)
    assert loaded.empty()
    async with Follower.open(log, recipe, files=False) as follower:
        await follower.load_newest(loaded.put)
    assert loaded.get_nowait() == event


async def test_a_run_cannot_change_its_store(log, recipe, make_recipe):
    with pytest.raises(InputError, match=r"began with store\.uri"):
        await begin_run(log, make_recipe())
