"""The engine on a GPU: its results, its graphs, its waits for the device and its memory."""

import asyncio

import pytest
import torch

from rollstream.engines.interface import Sampling
from rollstream.engines.local.request import Request
from rollstream.schemas.errors import RollstreamError
from tests.standin import host_syncs
from tests.support.engines import PROMPT, ask, assert_conversations_are_right, assert_sampled_by
from tests.support.models import build, count_tokens_fed, ids

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("architecture", "dtype", "tolerance"),
    [
        *((name, torch.float32, 1e-3) for name in ("llama", "qwen3", "mistral")),
        ("qwen3", torch.bfloat16, 0.3),
        pytest.param("llama", torch.bfloat16, 0.3, marks=pytest.mark.slow),
        pytest.param("mistral", torch.bfloat16, 0.3, marks=pytest.mark.slow),
        ("llama", torch.float16, 0.04),
    ],
)
async def test_replies_are_right(architecture, dtype, tolerance, start, tmp_path, gpu):
    model = build(architecture, tmp_path, gpu, dtype)
    engine = start(model)
    assert engine.notice is None
    await assert_conversations_are_right(engine, model, 24, tolerance)
    for generation in await asyncio.gather(ask(engine, length=80), ask(engine, top_p=0.9)):
        assert_sampled_by(model, PROMPT, *generation.segments, tolerance)


async def test_replies_are_right_with_more_shapes_than_graphs_are_kept(
    start, tmp_path, gpu, monkeypatch
):
    monkeypatch.setattr("rollstream.engines.local.graphs._MOST_GRAPHS", 2)
    model = build("llama", tmp_path, gpu)
    engine = start(model)
    for prompt in ([5] * 3, [6] * 20, [7] * 70, [8] * 20):
        generation = await ask(engine, prompt, 2)
        assert_sampled_by(model, prompt, *generation.segments, 1e-3)


async def test_a_mixture_is_right_in_its_graphs(start, tmp_path, gpu):
    model = build("qwen3_moe", tmp_path, gpu)
    engine = start(model)
    assert engine.notice is None or "every expert" in engine.notice
    await assert_conversations_are_right(engine, model, 6, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "dtype", "graphs"),
    [
        ("llama", torch.float32, True),
        ("llama", torch.bfloat16, False),
        ("qwen3_moe", torch.float16, True),
        ("qwen3_moe", torch.bfloat16, True),
    ],
)
async def test_a_step_waits_only_for_its_tokens_even_while_requests_join(
    architecture, dtype, graphs, start, tmp_path, gpu
):
    model = build(architecture, tmp_path, gpu, dtype)
    scheduler = start(model, graphs=graphs)._scheduler
    settings = [{}, {"top_p": 0.9}, {"top_k": 3}, {"temperature": 0}, {"frequency_penalty": 0.5}]
    first, *others = (
        Request(ids([20 + n, 5, 6]), Sampling(20, **each)) for n, each in enumerate(settings)
    )
    scheduler.step([first])  # which records the graph
    fed = count_tokens_fed(model)
    for arrivals in ([], others[:2], others[2:], []):
        with host_syncs() as places:
            scheduler.step(arrivals)
        assert len(places) == 1 and "sampling.py" in places[0]
    assert [each.reply_length for each in (first, *others)] == [5, 3, 3, 2, 2]
    assert fed == ([] if graphs else [1, 7, 9, 5])  # a replay runs no Python


async def test_memory_follows_live_tokens_and_stays_within_the_budget(start, tmp_path, gpu):
    model, token_bytes = build("llama", tmp_path, gpu), 2 * 2 * 2 * 8 * 4
    engine = start(model, context_length=3000, max_batch=32, budget=2600, graphs=False)
    await ask(engine, length=2)  # libraries keep work spaces from their first call on
    await engine.sleep()
    await engine.wake()
    before = torch.accelerator.memory_allocated()
    calls = [ask(engine, [5, 6] * 1200, 4), *(ask(engine, [7 + n] * 9, 3) for n in range(31))]
    await asyncio.gather(*calls)
    held = torch.accelerator.memory_allocated() - before
    assert 2400 * token_bytes <= held <= 2620 * token_bytes
    with pytest.raises(RollstreamError, match=r"2,800 tokens does not fit.*share under `gpus`"):
        await ask(engine, [5, 6] * 1400)
