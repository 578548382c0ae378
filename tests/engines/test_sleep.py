"""Giving the device back between steps."""

import asyncio
import gc

import pytest
import torch

from rollstream.model.loading import named_weights
from rollstream.model.turns import Turns
from rollstream.schemas.errors import RollstreamError
from tests.support.engines import (
    PROMPT,
    ask,
    assert_sampled_by,
    held_in_pass,
    publish,
    reply,
    trained,
)
from tests.support.models import CPU, build, count_tokens_fed


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
async def test_replies_wait_and_go_on_under_a_version_loaded_meanwhile(
    architecture, start, tmp_path
):
    model, old, new = (build(architecture, tmp_path / "model") for _ in range(3))
    engine = start(model)
    running = ask(engine, length=8)
    async with held_in_pass(model, 3):
        sleeping = asyncio.create_task(engine.sleep())
        await asyncio.sleep(0)
    await sleeping
    fed, late = count_tokens_fed(model), ask(engine, [20, 21])
    await engine.load(publish(tmp_path / "1", named_weights(trained(new))))
    await engine.sleep()
    assert not fed and not running.done() and not late.done()
    await asyncio.gather(engine.wake(), engine.wake())
    before, after = (await running).segments
    assert (len(before.tokens), len(reply(await running))) == (3, 8)
    assert_sampled_by(old, PROMPT, before)
    assert_sampled_by(new, PROMPT + before.tokens.tolist(), after)
    assert_sampled_by(new, [20, 21], *(await late).segments)


async def test_closing_ends_the_calls_that_wait_for_it_to_wake(start, model):
    engine = start(model)
    await engine.sleep()
    waiting = ask(engine)
    await asyncio.sleep(0.01)
    await engine.close()
    for call in (waiting, engine.sleep(), engine.wake()):
        with pytest.raises(RollstreamError, match="closed"):
            await call


async def test_a_reply_waits_for_the_engines_turn(start, model, tmp_path):
    card = tmp_path / "card"
    async with Turns().sharing(card, CPU) as own, Turns().sharing(card, CPU) as other:
        async with own.holding():
            engine = start(model, turns=own)
        async with other.holding():
            fed, waiting = count_tokens_fed(model), ask(engine, length=3)
            await asyncio.sleep(0.05)
            assert not fed and not waiting.done()
        assert len(reply(await waiting)) == 3


@pytest.mark.gpu
async def test_a_sleeping_engine_holds_nothing_on_the_gpu(start, tmp_path, gpu):
    def allocated():
        gc.collect()
        return torch.get_device_module(gpu.type).memory_allocated(gpu)

    model = build("llama", tmp_path, gpu)
    await ask(engine := start(model))  # libraries keep work spaces from their first call on
    await engine.sleep()
    asleep = allocated()
    await engine.wake()
    running = ask(engine, length=8)
    async with held_in_pass(model, 1):
        sleeping = asyncio.create_task(engine.sleep())
        assert allocated() > asleep + sum(each.nbytes for each in model.parameters())
    await sleeping
    assert allocated() == asleep and not running.done()
    assert all(each.is_cpu for each in (*model.parameters(), *model.buffers()))
    await engine.wake()
    assert_sampled_by(model, PROMPT, *(await running).segments, 1e-3)
