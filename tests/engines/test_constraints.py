"""A reply under a grammar: what is recorded of it, and that the trainer finds the same."""

import asyncio
import json
from collections import Counter
from itertools import groupby

import numpy as np
import pytest
import torch
import zstandard

from rollstream.algorithms.admission import misfit
from rollstream.model.loading import load_model
from rollstream.model.scorer import Scorer
from rollstream.schemas.base import MAX_GROUP_TOKENS
from rollstream.schemas.columns import MAX_HEADER_BYTES
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.rollouts import sampled_logprobs
from rollstream.schemas.token_sets import as_flags, pack_set, set_bits
from rollstream.schemas.wire import decode, encode, to_json
from rollstream.text.model_files import read_facts
from rollstream.text.model_folder import read_tokenizer
from tests.support.engines import PROMPT, ask, reply
from tests.support.models import CPU, given, ids, packed, sampled, trajectory

FORM = 'start: "sum: " /[0-9]{1,3}/ ", name: " /[a-z]{2,5}/ "."'
CHOICE = 'start: "pick:" ("1" | "2" | "3") "!"'


@pytest.fixture
def policy(chat_model):
    return load_model(chat_model, CPU, torch.float32)


@pytest.fixture
def engine(start, policy, chat_model):
    return start(policy, end_tokens=read_facts(chat_model).end_tokens, tokenizer=chat_model)


def rollout_of(generation):
    return trajectory(given(PROMPT), *generation.segments)


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.6, "top_p": 0.8}, {"frequency_penalty": 2.0}]
)
async def test_the_trainer_finds_the_samplers_log_probs(engine, policy, settings):
    asked = [ask(engine, length=40, grammar=FORM, seed=seed, **settings) for seed in range(6)]
    replies = await asyncio.gather(*asked, ask(engine))
    rollouts = [decode(encode(rollout_of(each))) for each in replies]
    assert misfit(rollouts, policy.config.vocab_size, 200) is None
    assert all(each.turn_lengths() == [each.sampled_count] for each in rollouts)
    found = Scorer(policy).score(rollouts, 1000)
    np.testing.assert_allclose(found, sampled_logprobs(rollouts), atol=1e-5)


async def test_forced_tokens_are_context(engine, chat_model):
    text = read_tokenizer(chat_model).decode
    generation = await ask(engine, length=40, grammar=CHOICE)
    before, free, after = generation.segments
    assert [bool(each.forced) for each in generation.segments] == [True, False, True]
    assert [each.sampled for each in generation.segments] == [False, True, False]
    assert (text(before.tokens.tolist()), text(after.tokens.tolist())) == ("pick:", "!")
    allowed = np.flatnonzero(as_flags(set_bits(*free.allowed), 1000))
    assert [text([each]) for each in allowed] == ["1", "2", "3"]

    only = await ask(engine, length=40, grammar='start: "yes"')
    assert [each.forced for each in only.segments] == [True]
    greedy = await ask(engine, length=40, grammar=CHOICE, temperature=0)
    assert not any(each.sampled for each in greedy.segments)


async def test_a_recorded_probability_is_the_chance_that_the_token_had(engine):
    replies = await asyncio.gather(
        *(ask(engine, length=2, grammar='start: ":" /[123]/', seed=n) for n in range(96))
    )
    chances = {reply(each)[-1]: float(np.exp(*each.segments[-1].logprobs)) for each in replies}
    assert sum(chances.values()) == pytest.approx(1, abs=1e-5)
    for token, count in Counter(reply(each)[-1] for each in replies).items():
        assert count / 96 == pytest.approx(chances[token], abs=0.15)


def test_only_the_allowed_tokens_get_a_gradient_however_unlikely_they_are(policy):
    head = policy.lm_head = torch.nn.Linear(*policy.lm_head.weight.shape[::-1])
    head.weight.data.zero_()
    head.bias.data.zero_()[[7, 8]] = -60  # it would never say either by itself
    choice = sampled([7], allowed=[[7, 8]])
    (logprob,) = Scorer(policy)([trajectory(given(PROMPT), choice)])
    logprob.backward()
    assert logprob.exp().item() == pytest.approx(0.5)
    assert head.bias.grad.nonzero().flatten().tolist() == [7, 8]
    assert head.bias.grad[[7, 8]].tolist() == pytest.approx([0.5, -0.5])


@pytest.mark.parametrize("seed", range(5))
def test_allowed_sets_survive_both_encodings_and_any_cut(seed):
    random = np.random.default_rng(seed)
    sets = [random.choice(5000, size, replace=False).tolist() for size in (2, 40, 4990)]
    chosen = [sets[each] for each in random.integers(3, size=30)]
    whole = sampled([each[0] for each in chosen], allowed=chosen)
    cut = int(random.integers(1, 30))
    rollout = trajectory(given(PROMPT), whole.part(0, cut), whole.part(cut, 30))
    for copy in (decode(encode(rollout)), decode(to_json(rollout).encode())):
        read = [as_flags(set_bits(s), 5000) for each in copy.segments[1:] for s in each.allowed]
        assert [np.flatnonzero(each).tolist() for each in read] == list(map(sorted, chosen))
    written = json.loads(to_json(rollout))["segments"][1]["allowed"]
    assert len(list(filter(None, written))) == len(list(groupby(chosen[:cut])))


def test_a_set_that_many_tokens_share_is_stored_once():
    large = np.flatnonzero(np.random.default_rng(0).random(150_000) < 0.97).tolist()
    one = sampled(large[:1], allowed=[large])
    many = one.model_copy(update={"tokens": ids(large[:500]), "allowed": one.allowed * 500})
    many = many.model_copy(update={"logprobs": np.zeros(500, np.float32)})
    sizes = [len(encode(trajectory(given(PROMPT), *each))) for each in ([one], [many] * 20)]
    assert sizes[1] < 1.5 * sizes[0]


@pytest.mark.parametrize(
    ("allowed", "words"),
    [
        (packed([8, 9]), "token id 7 is not in its own allowed set"),
        (packed([0, 1]), "token id 7 is not"),
        ("not base64!", "cannot be read"),
        ("AAAA", "cannot be read"),
        ("", "cannot be read"),
        (packed([7])[:8], "cut short"),
        (pack_set(b"\xff" * 2**20), "ids beyond 2,097,152"),
    ],
)
def test_a_bad_set_is_refused(allowed, words):
    bad = sampled([7]).model_copy(update={"allowed": [allowed]})
    fault = misfit([decode(encode(trajectory(given(PROMPT), bad)))], 100, 100)
    assert fault.reason == "bad_token_set"
    assert words in str(fault)


def test_a_full_group_of_short_segments_has_a_header_that_can_be_read():
    fields = {"role": "r" * 64, "turn_return": -1 / 3, "version": 12_345}
    free = sampled([7], allowed=[[7, 8]]).model_copy(update=fields)
    forced = given([9]).model_copy(update={"forced": True, "version": 12_345})
    rollout = trajectory(given(PROMPT), *[free, forced] * 500)
    size = len(zstandard.decompress(encode(rollout)))
    assert size / rollout.bulk < MAX_HEADER_BYTES / MAX_GROUP_TOKENS


def test_each_token_needs_its_set():
    short = sampled([7, 8]).model_copy(update={"allowed": [packed([7, 8])]})
    with pytest.raises(BadRecord, match="2 tokens have 1 allowed sets"):
        decode(encode(trajectory(given(PROMPT)).model_copy(update={"segments": [short]})))
