"""A prompt that cannot be served fails alone."""

import asyncio

import numpy as np
import pytest
import torch

from rollstream.engines.local.request import Request
from rollstream.model.loading import named_weights
from rollstream.schemas.errors import RollstreamError
from tests.support.engines import PROMPT, ask, assert_sampled_by, held_in_pass, reply
from tests.support.models import build

pytestmark = pytest.mark.integration

BAD = 43
FAULTS = {
    "not finite": lambda hidden, bad: hidden.masked_fill(bad[..., None], torch.nan),
    "division by zero": lambda *_: 1 / 0,
    "does not fit.*allocate memory": lambda *_: torch.empty(2**58),
    "does not fit.*Unable to allocate": lambda *_: np.empty(2**58),
}


def plant(model, fault):
    """It strikes in any pass that feeds the token `BAD`, which no reply here holds."""

    def strike(_, inputs, hidden):
        return fault(hidden, bad) if (bad := inputs[0] == BAD).any() else None

    def never_sample(_, inputs, logits):
        logits[..., BAD] = -1e4

    model.get_input_embeddings().register_forward_hook(strike)
    model.lm_head.register_forward_hook(never_sample)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
async def test_neighbours_sample_what_they_would_have(architecture, start, tmp_path):
    model, faults = build(architecture, tmp_path), []
    engine = start(model, max_batch=4)
    plant(model, lambda *given: faults[-1](*given))
    # They share a prefix with the bad prompt, which computes it. One waits for a place.
    prompts = [[30, 31], [*PROMPT, 20], PROMPT, [*PROMPT, 21, 22]]
    expected = await asyncio.gather(*(ask(engine, p, 4, seed=n) for n, p in enumerate(prompts)))
    for message, fault in FAULTS.items():
        faults.append(fault)
        engine._scheduler.swap(named_weights(model), 0)  # which empties the cache
        calls = [ask(engine, prompts[0], 4, seed=0)]
        async with held_in_pass(model, 2):
            bad = ask(engine, [*PROMPT, BAD, 20])
            calls += [ask(engine, p, 4, seed=n) for n, p in enumerate(prompts) if n]
        with pytest.raises(RollstreamError, match=message):
            await bad
        found = await asyncio.gather(*calls)
        assert list(map(reply, found)) == list(map(reply, expected))
        for prompt, generation in zip(prompts, found, strict=True):
            assert_sampled_by(model, prompt, *generation.segments)


async def test_a_prompt_that_is_not_finite_leaves_nothing_in_the_cache(start, model):
    engine = start(model)
    plant(model, FAULTS["not finite"])
    with pytest.raises(RollstreamError, match="not finite"):
        await ask(engine, [*PROMPT, BAD])
    assert_sampled_by(model, PROMPT, *(await ask(engine)).segments)


async def test_a_step_that_fails_once_fails_no_reply(start, model):
    engine, divisors = start(model), iter([1, 0])
    hook = model.lm_head.register_forward_hook(lambda *given: given[2] * (1 / next(divisors, 1)))
    replies = await asyncio.gather(*(ask(engine, [20 + n]) for n in range(3)))
    hook.remove()
    assert next(divisors, None) is None
    for n, generation in enumerate(replies):
        assert len(reply(generation)) == 6
        assert_sampled_by(model, [20 + n], *generation.segments)


async def test_a_reply_that_cannot_be_put_together_fails_alone(start, model, monkeypatch):
    engine, whole = start(model), Request.generation
    monkeypatch.setattr(Request, "generation", lambda r, why: 1 / r.sampling.seed and whole(r, why))
    before, bad, after = (ask(engine, seed=seed) for seed in (1, 0, 2))
    with pytest.raises(RollstreamError, match="division by zero"):
        await bad
    assert len(reply(await before)) == len(reply(await after)) == 6
