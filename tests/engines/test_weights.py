import asyncio
import shutil
from pathlib import Path

import pytest
import torch

from rollstream.model.loading import named_weights
from rollstream.schemas.errors import RollstreamError, WeightsGone
from tests.support.engines import (
    PROMPT,
    ask,
    assert_sampled_by,
    held_in_pass,
    publish,
    reply,
    trained,
)
from tests.support.models import build

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


# The engine batches the first and falls back for the second.
@pytest.fixture(params=["llama", "gemma2"])
def fresh(request, tmp_path):
    return lambda: build(request.param, tmp_path / "model")


async def test_a_repeated_prompt_is_answered_by_the_new_weights_alone(start, fresh, tmp_path):
    engine, new = start(fresh()), trained(fresh())
    await ask(engine)
    await engine.load(publish(tmp_path / "1", named_weights(new)))
    (segment,) = (await ask(engine)).segments
    assert engine.version == segment.version == 1
    assert_sampled_by(new, PROMPT, segment)


async def test_a_swap_in_mid_generation_starts_a_new_segment(start, fresh, tmp_path, monkeypatch):
    model, old, new = fresh(), fresh(), trained(fresh())
    weights = publish(tmp_path / "1", named_weights(new))
    engine = start(model)
    calls = [ask(engine, length=8, seed=seed) for seed in range(3)]
    async with held_in_pass(model, 4):
        # Release the model only once the swap waits for its thread.
        queued, submit = asyncio.Event(), engine._thread.submit
        monkeypatch.setattr(engine._thread, "submit", lambda *job: queued.set() or submit(*job))
        loading = asyncio.create_task(engine.load(weights))
        await queued.wait()
    await loading
    for generation in await asyncio.gather(*calls):
        before, after = generation.segments
        assert (before.version, after.version, len(reply(generation))) == (0, 1, 8)
        assert_sampled_by(old, PROMPT, before)
        assert_sampled_by(new, PROMPT + before.tokens.tolist(), after)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("gone", WeightsGone, "missing"),
        ("truncated", RollstreamError, "unreadable"),
        ("misshapen", RollstreamError, "another shape"),
    ],
)
async def test_after_a_failed_update_the_old_weights_serve(
    fault, error, message, start, model, tmp_path
):
    tensors = named_weights(trained(build("llama", tmp_path / "new")))
    if fault == "misshapen":
        tensors["model.norm.weight"] = torch.zeros(3)
    weights = publish(tmp_path / "1", tensors)
    if fault == "gone":
        shutil.rmtree(weights.uri)
    if fault == "truncated":
        next(Path(weights.uri).iterdir()).write_bytes(b"short")

    engine = start(model)
    running = ask(engine, length=30)
    with pytest.raises(error, match=message):
        await engine.load(weights)
    old = build("llama", tmp_path / "old")
    for generation in (await running, await ask(engine)):
        (segment,) = generation.segments
        assert engine.version == segment.version == 0
        assert_sampled_by(old, PROMPT, segment)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"temperature": 0}])
async def test_broken_weights_are_an_error_and_leave_no_trace(settings, start, model, tmp_path):
    good = publish(tmp_path / "2", named_weights(model), version=2)
    broken = {name: weight * torch.nan for name, weight in named_weights(model).items()}
    engine = start(model)
    await engine.load(publish(tmp_path / "1", broken))
    with pytest.raises(RollstreamError, match="not finite"):
        await ask(engine, **settings)
    await engine.load(good)
    short, _ = await asyncio.gather(ask(engine, [20]), ask(engine))
    assert_sampled_by(model, [20], *short.segments)
