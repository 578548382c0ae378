import asyncio

import numpy as np
import pytest
import torch

from rollstream.engines.interface import Sampling
from rollstream.engines.local import sampling
from rollstream.engines.local.request import Request
from rollstream.model.scorer import Scorer
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.rollouts import sampled_logprobs
from tests.support.engines import PROMPT, ask, assert_sampled_by, reply
from tests.support.models import build, fix_logits, given, ids, trajectory

pytestmark = pytest.mark.integration


@pytest.fixture
def phi(tmp_path):
    return build("phi", tmp_path)


def as_trajectories(generations):
    return [trajectory(given(PROMPT), *generation.segments) for generation in generations]


async def test_engine_and_scorer_agree_with_temperature_and_top_p(start, model):
    engine = start(model)
    calls = [ask(engine, length=12, temperature=0.7, top_p=0.8, seed=seed) for seed in range(8)]
    batch = as_trajectories(await asyncio.gather(*calls))
    np.testing.assert_allclose(Scorer(model).score(batch, 64), sampled_logprobs(batch), atol=1e-4)


@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [
        ([2.0, 0.0], {"temperature": 0.5}, -0.01815),
        (np.log([0.5, 0.3, 0.2]), {"top_k": 2}, np.log(0.5)),
        ([200.0, 0.0], {"temperature": 0.01}, 0.0),  # near certainty still gives a number
    ],
)
async def test_both_sides_report_after_temperature_and_before_truncation(
    logits, settings, expected, start, phi
):
    generation = await ask(start(fix_logits(phi, logits)), **settings)
    batch, first = as_trajectories([generation]), reply(generation).index(0)
    assert sampled_logprobs(batch)[first] == pytest.approx(expected, abs=1e-5)
    assert Scorer(phi).score(batch, 64)[first] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.3, "top_k": 3}, [0, 4, 0, 0]),
    ],
)
async def test_frequencies_match_the_distribution(settings, weights, start, phi, monkeypatch):
    monkeypatch.setattr(sampling, "_FIRST_CANDIDATES", 2)
    engine = start(fix_logits(phi, np.log([0.1, 0.4, 0.2, 0.3])), max_batch=200)
    calls = [ask(engine, length=20, seed=seed, **settings) for seed in range(200)]
    tokens = np.concatenate([reply(generation) for generation in await asyncio.gather(*calls)])
    assert set(tokens) == set(np.flatnonzero(weights))
    frequencies = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(frequencies, np.divide(weights, sum(weights)), atol=0.025)


async def test_a_seed_gives_the_same_reply_in_any_company(start, model):
    settings = [{"seed": 1}, {"seed": 2}, {"seed": 1, "top_p": 0.6}, {"temperature": 0}]
    alone = [reply(await ask(start(model), **each)) for each in settings]
    engine = start(model)
    together = await asyncio.gather(ask(engine, [20]), *(ask(engine, **each) for each in settings))
    assert [reply(generation) for generation in together[1:]] == alone
    assert alone[0] != alone[1]


async def test_greedy_tokens_have_a_version_and_no_logprobs(start, model):
    (segment,) = (await ask(start(model, version=7), temperature=0)).segments
    assert (segment.version, segment.logprobs, segment.sampled) == (7, None, False)
    logits = model(torch.tensor([PROMPT + segment.tokens.tolist()])).logits
    assert logits[0, len(PROMPT) - 1 : -1].argmax(-1).tolist() == segment.tokens.tolist()


@pytest.mark.parametrize("end", [2, 11])
async def test_any_end_token_stops_a_reply(end, start, phi):
    engine = start(fix_logits(phi, [-50.0] * end + [0.0]), end_tokens=frozenset({2, 11}))
    generation = await ask(engine)
    assert (reply(generation), generation.finish) == ([end], "stop")


@pytest.mark.parametrize(("context_length", "expected"), [(len(PROMPT) + 2, 2), (100, 6)])
async def test_a_reply_ends_at_the_nearer_limit(context_length, expected, start, model):
    generation = await ask(start(model, context_length=context_length), length=6)
    assert (len(reply(generation)), generation.finish) == (expected, "length")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([5] * 600, {}, "600 tokens.*512 tokens"),
        ([5] * 512, {}, "no room"),
        ([], {}, "empty"),
        ([5, 9999], {}, "vocabulary"),
        ([-1], {}, "vocabulary"),
        (PROMPT, {"temperature": -1}, "out of range"),
        (PROMPT, {"length": 0}, "out of range"),
    ],
)
async def test_a_bad_request_fails_alone(prompt, settings, message, start, model):
    engine = start(model, context_length=512)
    good = ask(engine)
    with pytest.raises(RollstreamError, match=message):
        await ask(engine, ids(prompt), **settings)
    assert len(reply(await good)) == 6


async def test_a_watch_sees_each_token_and_can_end_the_reply_with_it(start, model):
    engine, seen = start(model), []
    whole = await ask(engine, length=8, seed=1)
    other = ask(engine, length=8, seed=1)
    cut = await engine.generate(
        ids(PROMPT), Sampling(8, seed=1), lambda t: seen.append(t) or len(seen) == 3
    )
    assert (reply(cut), cut.finish) == (seen, "stop")
    assert (seen, reply(await other)) == (reply(whole)[:3], reply(whole))


async def test_a_penalty_changes_the_choice_and_not_the_recorded_log_prob(start, model):
    engine = start(model)
    plain = await ask(engine, length=40, temperature=0.05)
    penalized = await ask(engine, length=40, temperature=0.05, presence_penalty=50)
    assert len(set(reply(plain))) < len(set(reply(penalized))) == 40
    assert_sampled_by(model, PROMPT, penalized.segments[0], tolerance=1e-2)


def test_a_forbidden_token_is_not_drawn_where_rounding_raises_the_running_sum(monkeypatch):
    """A GPU adds up each prefix in an order of its own. This is its rounding, much enlarged."""
    rounding = torch.tensor([0, 0.2, 0, 0.2])
    monkeypatch.setattr(torch.Tensor, "cumsum_", lambda own, axis: own.cumsum(axis) + rounding)
    requests = [Request(ids(PROMPT), Sampling(1, seed=seed)) for seed in range(40)]
    for request in requests:
        request.banned = [1, 3]
    drawn = sampling.sample(torch.zeros(1, 4), [(request, 0) for request in requests])
    assert {token for _, token, _ in drawn} == {0, 2}
