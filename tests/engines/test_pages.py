"""The engine's memory: pages, their budget, and what happens when it is full."""

import asyncio

import numpy as np
import pytest
import torch

from rollstream.engines.local import memory, paged_batch
from rollstream.engines.local.kv_cache import SPARE, PageTable
from rollstream.schemas.errors import RollstreamError
from tests.support.engines import (
    PROMPT,
    ask,
    assert_conversations_are_right,
    assert_sampled_by,
    reply,
)
from tests.support.models import build, count_tokens_fed

pytestmark = pytest.mark.integration


def pages_of(engine):
    return engine._scheduler._batch._table


def test_a_page_stands_for_one_prefix_whatever_comes_and_goes():
    random, table = np.random.default_rng(0), PageTable()
    table.grow(24)
    written, running = {}, []
    for _ in range(2000):
        tokens = random.integers(2, size=random.integers(1, 9), dtype=np.int32)
        known = table.find(SPARE, tokens)
        if table.held + len(tokens) - table.count_held(known) > table.size:
            table.release(running.pop(random.integers(len(running)))[1])
            continue
        table.hold(known)
        new = table.add(int(known[-1]) if len(known) else SPARE, tokens[len(known) :])
        written |= {page: tokens[: len(known) + n + 1].tolist() for n, page in enumerate(new)}
        running.append((tokens.tolist(), np.append(known, new)))
        prefixes = [each[: n + 1] for each, _ in running for n in range(len(each))]
        assert [written[page] for _, pages in running for page in pages] == prefixes
        assert table.held == len(set(map(tuple, prefixes)))


async def test_replies_go_on_while_the_pages_grow(start, model, monkeypatch):
    monkeypatch.setattr(paged_batch, "LEAST_GROWTH", 1)
    engine = start(model)
    generation = await ask(engine, length=80)
    assert_sampled_by(model, PROMPT, *generation.segments)
    assert 91 <= pages_of(engine).size <= 91 * paged_batch.GROWTH


async def test_the_prefix_cache_forgets_the_least_recently_used(start, model):
    engine, fed = start(model, budget=26), count_tokens_fed(model)
    for first in (20, 21, 20, 22, 20, 21):
        await ask(engine, [first, *PROMPT], 1)
    assert fed == [13, 13, 1, 13, 1, 13]


@pytest.mark.parametrize("limit", ["share", "batch"])
async def test_the_pages_grow_only_so_far_for_the_prefix_cache(limit, start, model, monkeypatch):
    token_bytes = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, features, float32
    monkeypatch.setattr(paged_batch, "LEAST_GROWTH", 1)
    if limit == "share":
        device = 13.5 * token_bytes / memory.CACHE_SHARE
        monkeypatch.setattr(paged_batch, "memory_of", lambda _: device)
    engine = start(model, max_batch=16 if limit == "share" else 1)
    for first in range(20, 30):
        await ask(engine, [first, *PROMPT], 1)
    assert pages_of(engine).size == 26


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
async def test_requests_wait_and_make_way_and_sample_what_they_would_have(
    architecture, start, tmp_path
):
    model = build(architecture, tmp_path)
    roomy, tight = start(model), start(model, budget=50)
    expected = await asyncio.gather(*(ask(roomy, [20 + n] * 3, 32, seed=n) for n in range(4)))
    batch, held, fed = tight._scheduler._batch, [], count_tokens_fed(model)
    model.lm_head.register_forward_hook(lambda *_: held.append((len(batch.requests), batch.tokens)))
    replies = await asyncio.gather(*(ask(tight, [20 + n] * 3, 32, seed=n) for n in range(4)))
    assert list(map(reply, replies)) == list(map(reply, expected))
    assert 1 < max(running for running, _ in held) < 4
    assert max(tokens for _, tokens in held) <= 50
    assert sum(fed) > 4 * 34  # so some were computed again


@pytest.mark.parametrize(("budget", "chunk"), [(40, 3), (70, 1000)])
async def test_conversations_are_right_within_a_small_budget(
    budget, chunk, start, model, monkeypatch
):
    engine = start(model, budget=budget)
    monkeypatch.setattr(paged_batch, "PREFILL_TOKENS", chunk)
    await assert_conversations_are_right(engine, model, 16)
    assert (pages_of(engine).size, pages_of(engine).held) == (budget, 0)


async def test_a_group_needs_room_for_its_prompt_only_once(start, model):
    engine, fed = start(model, budget=240), count_tokens_fed(model)
    await asyncio.gather(*(ask(engine, [20, 21] * 50, 2, seed=seed) for seed in range(8)))
    assert len(fed) == 2


@pytest.mark.parametrize(
    ("prompt", "message"), [(31, "31 tokens does not"), (28, "28 tokens with a reply of 3 so far")]
)
async def test_a_request_that_can_never_fit_fails_alone(prompt, message, start, model):
    engine = start(model, budget=30)
    before, long, after = ask(engine), ask(engine, [20] * prompt), ask(engine, [21] * 30, 1)
    with pytest.raises(RollstreamError, match=f"{message}.*room for 30.*max_new_tokens"):
        await long
    assert (len(reply(await before)), len(reply(await after))) == (6, 1)


async def test_when_memory_runs_out_within_the_budget_fewer_replies_run(start, model):
    def run_out(*_):
        if pages_of(engine).size > 50:
            raise torch.OutOfMemoryError("another process has it")

    async def report(notice):
        notices.append(notice)

    engine, notices = start(model, budget=100, report=report), []
    hook = model.lm_head.register_forward_hook(run_out)
    replies = await asyncio.gather(*(ask(engine, [20 + n] * 9, 9) for n in range(4)))
    with pytest.raises(RollstreamError, match=r"60 tokens does not fit.*another process has it"):
        await ask(engine, [30] * 60)
    hook.remove()
    assert len(notices) == 1 and "out of memory (another process has it)" in notices[0]
    for n, generation in enumerate(replies):
        assert_sampled_by(model, [20 + n] * 9, *generation.segments)
    await assert_conversations_are_right(engine, model, 2)


def test_the_default_budget_is_what_the_plan_allows_for(model, monkeypatch):
    weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    allowed = memory.Footprint.of(model, 4, 16, on_cpu=True).allowance_for(5000, weights)
    monkeypatch.setattr(memory, "allowed_memory", lambda _: allowed + 1)
    assert memory.default_budget(model, 16) == 5000
