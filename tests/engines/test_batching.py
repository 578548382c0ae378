import asyncio

import numpy as np
import pytest
import torch

from rollstream.engines.local import attention, batch, scheduler, self_check
from rollstream.schemas.errors import RollstreamError
from tests.engines.support import PROMPT, ask, assert_sampled_by, held_in_pass, reply
from tests.model.support import ARCHITECTURES, build, count_tokens_fed


async def converse(engine, seed):
    """Turns of uneven length over a small alphabet, so that prefixes collide in every way."""
    random = np.random.default_rng(seed)
    history, turns = [], []
    for _ in range(3):
        prompt = history + random.integers(5, 7, random.integers(1, 6)).tolist()
        length = int(random.integers(1, 9))
        generation = await ask(engine, prompt, length, seed=seed, temperature=0.7, top_k=2)
        turns.append((prompt, *generation.segments))
        history = prompt + reply(generation)
    return turns


async def assert_conversations_are_right(engine, model, count, tolerance=1e-4):
    for turns in await asyncio.gather(*(converse(engine, seed) for seed in range(count))):
        for prompt, segment in turns:
            assert_sampled_by(model, prompt, segment, tolerance)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_each_architecture_is_right_or_falls_back(architecture, start, tmp_path):
    model = build(architecture, tmp_path)
    engine = start(model, max_batch=3)
    assert (engine.notice is not None) == (
        architecture in {"gemma2", "bloom", "lfm2", "qwen3_next"}
    )
    await assert_conversations_are_right(engine, model, 4)


@pytest.mark.parametrize("budget", [3, 1000])
async def test_many_conversations_at_once(budget, start, model, monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_BUDGET", budget)
    await assert_conversations_are_right(start(model), model, 40)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
async def test_rows_that_begin_alike_read_that_from_the_first(
    architecture, start, tmp_path, monkeypatch
):
    trunks, attend = [], attention._attend_past_trunk
    monkeypatch.setattr(attention, "LEAST_TRUNK", 2)
    model = build(architecture, tmp_path)
    engine = start(model)
    monkeypatch.setattr(
        attention, "_attend_past_trunk", lambda *a: trunks.append(a[-1]) or attend(*a)
    )
    prompts = [[*PROMPT, *range(20 + n, 20 + 2 * n)] for n in range(1, 6)]
    calls = [ask(engine, prompt, 9 - n, seed=n) for n, prompt in enumerate(prompts)]
    for prompt, generation in zip(prompts, await asyncio.gather(*calls), strict=True):
        assert_sampled_by(model, prompt, *generation.segments)
    assert set(trunks) == {len(PROMPT)}


def record_on_a_cpu(recorded):
    """Like a CUDA graph, its result takes no arguments and writes to one tensor."""

    def record(step):
        recorded.append(output := step())
        return lambda: output.copy_(step())

    return record


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gpt2"])
async def test_steps_of_a_fixed_shape_are_right_and_are_recorded_once(
    architecture, start, tmp_path, monkeypatch
):
    recorded, model = [], build(architecture, tmp_path)
    monkeypatch.setattr(self_check, "recorder_for", lambda _: record_on_a_cpu(recorded))
    engine = start(model, max_batch=6)
    assert engine.notice is None
    recorded.clear()
    await assert_conversations_are_right(engine, model, 12)
    for count in range(1, 7):
        await asyncio.gather(*(ask(engine, seed=seed) for seed in range(count)))
    assert sorted(len(logits) for logits in recorded) == [1, 2, 4, 6]
    generation = await ask(engine, length=80)  # which moves the keys to a larger tensor
    assert_sampled_by(model, PROMPT, *generation.segments)


@pytest.mark.parametrize("record", [lambda _: 1 / 0, lambda step: step().clone])
async def test_a_recording_that_fails_or_ignores_its_input_is_not_used(
    record, start, model, monkeypatch
):
    monkeypatch.setattr(self_check, "recorder_for", lambda _: record)
    engine = start(model)
    assert "cannot run as a CUDA graph" in engine.notice
    await assert_conversations_are_right(engine, model, 4)


async def test_a_step_that_cannot_be_recorded_later_runs_plainly(start, model, monkeypatch):
    def refuse(_):
        raise torch.OutOfMemoryError

    recorders = [record_on_a_cpu([])]
    monkeypatch.setattr(self_check, "recorder_for", lambda _: lambda step: recorders[-1](step))
    engine = start(model)
    recorders.append(refuse)
    assert engine.notice is None
    await assert_conversations_are_right(engine, model, 4)


async def test_the_self_check_notices_a_model_that_ignores_positions(start, model):
    model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    engine = start(model)
    assert "differ" in engine.notice
    await assert_conversations_are_right(engine, model, 2)


async def test_a_window_that_attention_is_not_told_about_falls_back(start, model):
    model.config.attention_chunk_size = 100
    assert "window" in start(model, context_length=101).notice
    assert start(model, context_length=100).notice is None


async def test_a_reply_outgrows_the_first_allocation(start, model):
    generation = await ask(start(model), length=80)
    assert_sampled_by(model, PROMPT, *generation.segments)


async def test_groups_prefill_their_prompts_and_their_system_prompt_once(start, model):
    engine, fed = start(model), count_tokens_fed(model)
    questions = [[20, 21], [22, 23, 24]]
    await asyncio.gather(*(ask(engine, PROMPT + q, 1, seed=s) for q in questions for s in range(8)))
    await ask(engine, [*PROMPT, 30, 31], 1)
    assert fed == [len(PROMPT) + 5, 2]


async def test_a_later_turn_feeds_only_what_is_new(start, model):
    engine = start(model)
    first = await ask(engine)
    fed = count_tokens_fed(model)
    await ask(engine, PROMPT + reply(first) + [20, 21], 1)
    assert fed == [3]  # the reply's last token was never fed


async def test_replies_that_are_still_alike_are_decoded_once(start, model):
    engine, fed = start(model), count_tokens_fed(model)
    await asyncio.gather(*(ask(engine, length=3, temperature=0) for _ in range(8)))
    assert fed == [len(PROMPT), 1, 1]


async def test_the_prefix_cache_forgets_the_least_recently_used(start, model):
    engine, fed = start(model, max_batch=1, context_length=30), count_tokens_fed(model)
    for first in (20, 21, 20, 22, 20, 21):
        await ask(engine, [first, *PROMPT], 1)
    assert fed == [13, 13, 1, 13, 1, 13]


async def test_the_prefix_cache_keeps_to_its_share_of_the_memory(start, model, monkeypatch):
    token_bytes = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, features, float32
    monkeypatch.setattr(batch, "memory_of", lambda _: 20 * token_bytes / batch.CACHE_SHARE)
    engine, fed = start(model), count_tokens_fed(model)
    for first in (20, 20, 21, 20):
        await ask(engine, [first, *PROMPT], 1)
    assert fed == [13, 1, 13, 13]


async def test_a_late_request_joins_at_once_and_leaves_at_once(start, model):
    engine, fed = start(model), count_tokens_fed(model)
    early = ask(engine, length=6)
    async with held_in_pass(model, 2):
        late = ask(engine, [20, 21, 22], 2)
    await asyncio.gather(early, late)
    assert fed == [len(PROMPT), 1, 4, 2, 1, 1]


async def test_cancelling_frees_the_place(start, model):
    engine, fed = start(model, max_batch=1), count_tokens_fed(model)
    running, waiting, last = ask(engine, length=50), ask(engine, [30]), ask(engine, [20, 21], 1)
    async with held_in_pass(model, 2):
        running.cancel()
        waiting.cancel()
        await asyncio.wait([running, waiting])
    await last
    assert fed == [len(PROMPT), 1, 2]


async def test_a_failure_reaches_every_call_and_the_engine_recovers(start, model):
    engine = start(model, max_batch=2)
    hook = model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    for outcome in await asyncio.gather(*(ask(engine) for _ in range(3)), return_exceptions=True):
        assert isinstance(outcome, RollstreamError) and "division by zero" in str(outcome)
    hook.remove()
    await assert_conversations_are_right(engine, model, 2)


async def test_closing_ends_running_and_later_calls(start, model):
    engine = start(model)
    running = ask(engine, length=50)
    async with held_in_pass(model, 2):
        closing = asyncio.create_task(engine.close())
        with pytest.raises(RollstreamError, match="closed"):
            await running
    await closing
    with pytest.raises(RollstreamError, match="closed"):
        await ask(engine)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.3)])
async def test_on_a_gpu(architecture, dtype, tolerance, start, tmp_path):
    model = build(architecture, tmp_path, torch.device("cuda"), dtype)
    engine = start(model)
    assert engine.notice is None
    await assert_conversations_are_right(engine, model, 24, tolerance)
    for generation in await asyncio.gather(ask(engine, length=80), ask(engine, top_p=0.9)):
        assert_sampled_by(model, PROMPT, *generation.segments, tolerance)
