"""Several commands on one run folder, and a run without a dispatcher."""

import asyncio
from types import SimpleNamespace

import pytest

from rollstream.log.broker import writable_log
from rollstream.log.topics import Topic
from rollstream.runs.attach import attach, borrow
from rollstream.runs.progress import Reporter
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Drop, Metric
from rollstream.store.locks import is_locked, try_lock
from rollstream.store.run_folder import RunFolder
from rollstream.terminal import show_event
from tests.support.cli import in_background, rollstream, wait_until
from tests.support.records import recipe


async def test_a_reader_that_waits_for_the_broker_joins_an_up_that_starts(log, make_recipe):
    embedded = make_recipe(kafka={"bootstrap": None})
    folder = RunFolder(embedded.run.folder)
    folder.kafka.mkdir(parents=True)
    folder.save_recipe(embedded)

    async def read():
        async with attach(str(folder.path), None) as run:
            return run.log.cluster.bootstrap, run.is_over()

    with try_lock(folder.kafka / "lock"):
        reading = asyncio.create_task(read())
        await asyncio.sleep(0.1)
        with folder.hold():
            await asyncio.sleep(0.3)
            folder.publish(log.name, log.cluster.bootstrap, {})
            assert await reading == (log.cluster.bootstrap, False)


def test_a_run_whose_outside_groups_are_all_dropped_says_so(capsys):
    progress = Reporter(recipe(run={"name": "test", "patience": 3}), show_event)
    for name in "abcd":
        progress.show(Drop(group=name, stage="masker", reason="stale", detail="too old"))
    (line,) = capsys.readouterr().out.splitlines()
    assert "3 groups were dropped in a row (stale): too old. Raise staleness.max_lag" in line


async def test_a_command_that_stays_lends_its_broker_and_outlasts_the_borrower(make_recipe):
    embedded = make_recipe(kafka={"bootstrap": None})
    folder = RunFolder(embedded.run.folder)
    async with writable_log(embedded, folder.kafka, print) as (log, _):
        await log.report("trainer", "notice", "hello")
    folder.save_recipe(embedded)
    (folder.kafka / "offer").write_text("127.0.0.1:1")  # as a lender that was killed leaves it

    async def stay():
        async with attach(str(folder.path), None, stays=True):
            await asyncio.Event().wait()

    lender = asyncio.create_task(stay())
    while not is_locked(folder.kafka / "lock"):
        await asyncio.sleep(0.01)
    async with asyncio.timeout(120), attach(str(folder.path), None) as run:
        lender.cancel()
        assert not (await asyncio.wait([lender], timeout=2))[0]
        assert len([entry async for entry in run.log.scan(Topic.METRICS)]) == 1
        assert run.is_over()
    await asyncio.wait([lender])
    assert not is_locked(folder.kafka / "lock")


@pytest.mark.slow
async def test_a_borrower_is_told_at_once_that_its_lender_was_killed(make_recipe, tmp_path):
    embedded = make_recipe(kafka={"bootstrap": None}, run={"dir": tmp_path / "a"})
    folder = RunFolder(embedded.run.folder)
    async with writable_log(embedded, folder.kafka, print):
        folder.save_recipe(embedded)
    with in_background("dashboard", "a", "--port", "0", cwd=tmp_path) as lender:
        wait_until(lambda: "is at http" in (tmp_path / "up.out").read_text())
        with pytest.raises(RollstreamError, match="has ended: run this again"):
            async with asyncio.timeout(90), attach(str(folder.path), None) as run:
                lender.kill()
                while True:
                    await run.log.ends(Topic.METRICS)


def test_a_long_silence_is_broken_once_a_minute(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("rollstream.runs.progress.time", clock)
    now = 0
    progress = Reporter(
        recipe(data={"train": "a.jsonl"}, reward={"function": "a.py:f"}), show_event
    )
    for now in range(0, 150, 3):  # noqa: B007
        progress.show(Metric(role="trainer", name="heartbeat"))
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        "[  63.0 s] still going",
        "[ 126.0 s] still going",
    ]


@pytest.mark.slow
def test_a_borrower_holds_up_only_its_own_run_and_until_a_second_interrupt(make_recipe, tmp_path):
    async def write(name):
        embedded = make_recipe(kafka={"bootstrap": None}, run={"dir": tmp_path / name})
        folder = RunFolder(embedded.run.folder)
        async with writable_log(embedded, folder.kafka, print):
            folder.save_recipe(embedded)
        return folder.kafka

    shown, compared = asyncio.run(write("a")), asyncio.run(write("b"))
    with in_background("dashboard", "a", "--compare", "b", "--port", "0", cwd=tmp_path) as lender:
        wait_until(lambda: "is at http" in (tmp_path / "up.out").read_text())
        with borrow(compared) as address:
            assert address
            lender.terminate()
            wait_until(lambda: not is_locked(shown / "lock"), 60)
            assert lender.poll() is None and is_locked(compared / "lock")
            lender.terminate()
            assert lender.wait(60) == 130
    assert "Traceback" not in (tmp_path / "up.out").read_text()


@pytest.mark.integration
@pytest.mark.parametrize(("other", "message"), [("b", "not a run's folder"), ("./a", "another")])
def test_a_wrong_run_to_compare_is_refused_before_a_broker_starts(other, message, tmp_path):
    (tmp_path / "a").mkdir()
    RunFolder(tmp_path / "a").save_recipe(recipe())
    assert message in rollstream("dashboard", "a", "--compare", other, cwd=tmp_path, code=2).stderr
    assert not (tmp_path / "a/kafka").exists()
