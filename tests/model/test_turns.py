"""Who has the card when. Each `Turns` opens the lock itself, as another process would."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from rollstream.model import turns as module
from rollstream.model.device import card_name
from rollstream.model.turns import Turns, take_turns
from tests.support.models import CPU
from tests.support.records import recipe


@pytest.fixture
def awake():
    return []


@pytest.fixture
def join(tmp_path, awake, monkeypatch):
    """`await join(stack, name)` adds a process that is listed in `awake` while it has the card."""
    monkeypatch.setattr(module, "_POLL_SECONDS", 0.002)
    monkeypatch.setattr(module, "IDLE_SECONDS", 0.01)

    async def join(stack, name):
        async def wake():
            assert not awake
            awake.append(name)

        async def sleep():
            await asyncio.sleep(0.01)
            awake.remove(name)

        turns = await stack.enter_async_context(Turns().sharing(tmp_path / "turns/card", CPU))
        turns.wake, turns.sleep = wake, sleep
        return turns

    return join


async def work(turns, awake):
    async with turns.holding():
        return list(awake)


async def test_the_card_stays_with_an_idle_process_until_another_wants_it(join, awake):
    async with AsyncExitStack() as stack:
        one, other = await join(stack, "one"), await join(stack, "other")
        assert await work(one, awake) == ["one"]
        await asyncio.sleep(0.1)
        assert awake == ["one"]
        assert await work(other, awake) == ["other"]


async def test_work_that_can_pause_keeps_the_card_for_a_whole_turn_only(join, awake, monkeypatch):
    async with AsyncExitStack() as stack:
        engine, trainer = await join(stack, "engine"), await join(stack, "trainer")
        with engine.wanting():
            await work(engine, awake)
            step = asyncio.create_task(work(trainer, awake))
            await asyncio.sleep(0.2)
            assert not step.done()
            monkeypatch.setattr(module, "TURN_SECONDS", 0)
            assert await step == ["trainer"]
            assert await work(engine, awake) == ["engine"]


async def test_a_step_is_never_cut_short_and_its_parts_need_no_new_turn(join, awake, monkeypatch):
    monkeypatch.setattr(module, "TURN_SECONDS", 0)
    async with AsyncExitStack() as stack:
        engine, trainer = await join(stack, "engine"), await join(stack, "trainer")
        async with trainer.holding():
            reply = asyncio.create_task(work(engine, awake))
            await asyncio.sleep(0.2)
            assert await work(trainer, awake) == ["trainer"] and not reply.done()
        assert await reply == ["engine"]


async def test_three_that_are_never_idle_all_get_turns(join, awake, monkeypatch):
    monkeypatch.setattr(module, "TURN_SECONDS", 0.02)
    had = dict.fromkeys("abc", 0)

    async def busy(turns, name):
        while min(had.values()) < 40:
            async with turns.holding():
                await asyncio.sleep(0.002)
                assert awake == [name]
                had[name] += 1

    async with AsyncExitStack() as stack, asyncio.timeout(60):
        await asyncio.gather(*[busy(await join(stack, name), name) for name in had])


async def test_a_failure_to_wake_ends_the_work_that_waits_for_it(tmp_path):
    async def full():
        raise MemoryError

    with pytest.RaisesGroup(MemoryError):
        async with Turns().sharing(tmp_path / "card", CPU) as turns:
            turns.wake = full
            await work(turns, [])


@pytest.mark.gpu
async def test_processes_on_other_cards_or_in_other_runs_do_not_wait(gpu, tmp_path, monkeypatch):
    def run(name):
        return recipe(run={"name": name, "dir": str(tmp_path / name)}, gpus={"take_turns": True})

    async def gets_a_turn(settings):
        async with take_turns(settings, gpu) as turns:
            done, waiting = await asyncio.wait([asyncio.create_task(work(turns, []))], timeout=1)
            return bool(done) or not waiting.pop().cancel()

    async with take_turns(run("one"), gpu) as turns, turns.holding():
        assert not await gets_a_turn(run("one"))
        assert await gets_a_turn(run("other"))
        monkeypatch.setattr(module, "card_name", lambda device: card_name(device) + "-next-to-it")
        assert await gets_a_turn(run("one"))


@pytest.mark.gpu
def test_a_card_has_one_name_however_it_is_numbered(gpu, monkeypatch):
    if gpu.type == "cuda":
        assert card_name(gpu).count("-") == 4
        return
    names = []
    for listed in ("0,1", "0", "1,0"):
        monkeypatch.setenv("STANDIN_VISIBLE_DEVICES", listed)
        names.append(card_name(gpu))
    assert names[0] == names[1] != names[2]
