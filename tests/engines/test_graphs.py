"""Steps of fixed shapes, with a recorder that works on a CPU."""

import asyncio

import numpy as np
import pytest
import torch

from rollstream.engines.local import graphs, paged_batch, plan, self_check
from rollstream.engines.local.graphs import StepGraphs
from rollstream.engines.local.paged_batch import ForwardPasses
from tests.support.engines import (
    PROMPT,
    ask,
    assert_conversations_are_right,
    assert_sampled_by,
    held_in_pass,
    record_on_a_cpu,
)
from tests.support.models import build, count_tokens_fed

pytestmark = pytest.mark.integration


@pytest.fixture
def recorded(monkeypatch):
    recorded = []
    monkeypatch.setattr(self_check, "recorder_for", lambda _: record_on_a_cpu(recorded))
    return recorded


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gpt2"])
async def test_steps_of_a_fixed_shape_are_right_and_are_recorded_once(
    architecture, start, tmp_path, recorded
):
    model = build(architecture, tmp_path)
    engine = start(model, max_batch=6)
    assert engine.notice is None
    recorded.clear()
    await assert_conversations_are_right(engine, model, 12)
    for count in range(1, 7):
        await asyncio.gather(*(ask(engine, seed=seed) for seed in range(count)))
    assert len(recorded) == 2  # for up to 16 tokens, and for up to 64


async def test_graphs_are_recorded_again_when_the_pages_move(start, model, recorded, monkeypatch):
    monkeypatch.setattr(paged_batch, "LEAST_GROWTH", 20)
    engine = start(model)
    recorded.clear()
    generation = await ask(engine, length=40)
    assert len(recorded) == 3
    assert_sampled_by(model, PROMPT, *generation.segments)


async def test_a_graph_reads_a_long_shared_prefix_once(start, model, recorded, monkeypatch):
    engine, prompt = start(model), [20, 21, 22, 23] * 35
    monkeypatch.setattr(graphs, "LEAST_SAVING", 8)
    replies = await asyncio.gather(*(ask(engine, prompt, seed=seed) for seed in range(8)))
    shapes = engine._scheduler._batch._passes._graphs._graphs
    assert all(each[-1][1] == plan.SHARERS for each in shapes)
    for generation in replies:
        assert_sampled_by(model, prompt, *generation.segments)


async def test_a_long_prompt_joins_beside_the_others_graph(start, model, recorded):
    engine, long = start(model, context_length=400), [20, 21, 22] * 100
    await ask(engine, length=1)
    fed, early = count_tokens_fed(model), ask(engine, length=4)
    async with held_in_pass(model, 2):
        late = ask(engine, long, 2)
    await asyncio.gather(early, late)
    assert fed == [16, 16, 16, 300, 16]
    assert_sampled_by(model, PROMPT, *early.result().segments)
    assert_sampled_by(model, long, *late.result().segments)


async def test_most_steps_are_graphs_and_most_of_what_they_read_is_live(
    start, model, recorded, monkeypatch
):
    """Groups with prompts and replies of uneven length, so that some join in many steps."""
    steps, direct, read = [], [], []

    def spy(kind, name, note):
        plain = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a: note(result := plain(*a), *a[1:]) or result)

    def note_tiles(arrays, *_):
        for pages, _, offsets in zip(arrays[2::3], arrays[3::3], arrays[4::3], strict=True):
            read.append((np.count_nonzero(pages[offsets.max(1) >= 0]), pages.size))

    engine, random = start(model, context_length=600, max_batch=32), np.random.default_rng(0)
    recorded.clear()
    monkeypatch.setattr(graphs, "tile_length", lambda _: plan.tile_length(torch.device("meta")))
    spy(ForwardPasses, "run", lambda _, pieces, decoding, ends: steps.append(decoding))
    spy(ForwardPasses, "_run_directly", lambda _, pieces, ends: direct.extend(pieces))
    spy(StepGraphs, "_inputs", note_tiles)
    prompts = [random.integers(5, 40, random.integers(60, 300)) for _ in range(24)]
    calls = [
        ask(engine, prompt, int(random.integers(10, 120)), seed=seed)
        for prompt in prompts
        for seed in range(4)
    ]
    await asyncio.gather(*calls)
    live, attended = np.sum(read, 0)
    for piece in direct:  # it is part of a prompt, so no reply ever lost its graph
        parts = (prompt[piece.start : len(piece.context)] for prompt in prompts)
        assert any(np.array_equal(part, piece.tokens) for part in parts)
    assert len(direct) <= 0.1 * len(steps)
    assert live / attended >= 0.65
    assert len(recorded) <= 20


@pytest.mark.parametrize(
    ("record", "cause"),
    [(lambda _: 1 / 0, "division by zero"), (lambda step: step().clone, "from the plain model")],
)
async def test_a_recording_that_fails_or_ignores_its_input_is_not_used(
    record, cause, start, model, monkeypatch
):
    monkeypatch.setattr(self_check, "recorder_for", lambda _: record)
    engine = start(model)
    assert "cannot run as a CUDA graph" in engine.notice and cause in engine.notice
    await assert_conversations_are_right(engine, model, 4)
    assert start(model, graphs=False).notice is None


async def test_a_step_that_cannot_be_recorded_later_runs_plainly_and_says_why(
    start, model, monkeypatch, caplog
):
    def refuse(_):
        raise torch.OutOfMemoryError("no room for a graph")

    async def report(notice):
        notices.append(notice)
        raise ConnectionError

    recorders, notices = [record_on_a_cpu([])], []
    monkeypatch.setattr(self_check, "recorder_for", lambda _: lambda step: recorders[-1](step))
    engine = start(model, report=report)
    recorders.append(refuse)
    assert engine.notice is None
    await assert_conversations_are_right(engine, model, 8)
    assert len(notices) == 1 and "no room for a graph" in notices[0]
    assert notices[0] in caplog.text


async def test_experts_that_cannot_be_recorded_are_all_computed(start, tmp_path, monkeypatch):
    def record(step):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "grouped_mm", refuse)
            return record_on_a_cpu([])(step)

    def refuse(*_, **__):
        raise RuntimeError("a copy to the host during a capture")

    model = build("qwen3_moe", tmp_path)
    monkeypatch.setattr(self_check, "recorder_for", lambda _: record)
    engine = start(model)
    assert "copy to the host" in engine.notice and "every expert" in engine.notice
    await assert_conversations_are_right(engine, model, 4)
