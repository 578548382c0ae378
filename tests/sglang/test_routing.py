"""Several servers, which die, freeze, restart and come late."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.engines import InputError, RollstreamError, Sampling
from rollstream.engines.servers import client, router
from rollstream.engines.servers import engine as engine_module
from rollstream.engines.servers.router import Affinity
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.text.model_files import read_facts
from rollstream.text.model_folder import read_tokenizer
from tests.support.records import weights
from tests.support.sglang import (
    ABLE,
    RUN,
    Stub,
    engine_on,
    ids,
    spans_of,
    stub_logprob,
    tokens_of,
    until,
)

FOUR = Sampling(max_new_tokens=4)


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(router, "PROBE_SECONDS", 0.02)


def version(number):
    return weights(number, [])


def prompts(server):
    return [tuple(each["input_ids"]) for each in server.requests]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), max_size=30))
def test_a_prompts_home_is_that_of_the_longest_whole_prompt_that_it_begins_with(history):
    affinity, homes = Affinity(), {}
    for number, prompt in enumerate(history):
        known = [tuple(prompt[:n]) for n in range(1, 6) if tuple(prompt[:n]) in homes]
        assert affinity.home_of(ids(*prompt)) == (homes[known[-1]] if known else None)
        affinity.remember(ids(*prompt), number)
        homes[tuple(prompt)] = number


def test_the_oldest_prompts_are_forgotten():
    affinity = Affinity(size=2)
    for token in (7, 8, 9):
        affinity.remember(ids(token), token)
    assert [affinity.home_of(ids(token)) for token in (7, 8, 9)] == [None, 8, 9]


async def test_groups_spread_out_and_each_stays_with_its_later_turns_on_one_server():
    servers = Stub(), Stub()
    async with engine_on(*servers) as engine:
        groups = [(6, 6, token) for token in (10, 11, 12, 13) for _ in range(4)]
        await asyncio.gather(*(engine.generate(ids(*each), FOUR) for each in groups))
        for prompt in groups:
            await engine.generate(ids(*prompt, 20, 21), FOUR)
    first, second = ({prompt[:3] for prompt in prompts(server)} for server in servers)
    assert len(first) == len(second) == 2
    assert not first & second


async def test_one_prompt_spills_over_once_its_server_is_a_batch_ahead():
    servers = Stub(), Stub()
    async with engine_on(*servers, rollout={"max_batch": 4}) as engine:
        await asyncio.gather(*(engine.generate(ids(10), FOUR) for _ in range(8)))
    assert [len(server.requests) for server in servers] == [4, 4]


@pytest.mark.parametrize("fault", ["dies", "freezes"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_goes_on_elsewhere_when_its_server(fault, streamed, monkeypatch):
    first, late, seen = Stub(), Stub("run/1"), []
    first.hold_after = 2
    async with engine_on(first) as engine:
        call = asyncio.create_task(
            engine.generate(ids(10), FOUR, seen.append if streamed else None)
        )
        await until(lambda: first.held and len(seen) == 2 * streamed)
        if fault == "dies":
            await first.stop()
        else:
            monkeypatch.setattr(client, "ANSWER_SECONDS", 0.2)
            await asyncio.sleep(0.1)  # for a probe that began with the long limit
            first.frozen = True
        await until(lambda: not engine.router.versions)
        monkeypatch.undo()
        engine.router.hear(ABLE.announce((await late.start()).url, 1, "sglang"))
        reply = await call
        await late.stop()
    assert tokens_of(reply) == [11, 12, 13, 14]
    assert seen == tokens_of(reply) * streamed
    assert spans_of(reply) == ([(0, 2), (1, 2)] if streamed else [(1, 4)])
    assert prompts(late) == [(10, 11, 12) if streamed else (10,)]


async def test_what_a_restarted_server_samples_from_other_weights_is_never_used(monkeypatch):
    monkeypatch.setattr(router, "PROBE_SECONDS", 60)
    server, seen = Stub(), []
    async with engine_on(server) as engine:
        server.label = "default"
        call = asyncio.create_task(engine.generate(ids(10), FOUR, seen.append))
        await until(lambda: not engine.router.versions)
        assert not seen
        server.label = "run/5"
        engine.router.hear(ABLE.announce(server.url, 5, "sglang"))
        assert spans_of(await call) == [(5, 4)]


async def test_an_aborted_reply_keeps_its_tokens_and_is_completed():
    server = Stub()
    server.abort_after = 3
    async with engine_on(server) as engine:
        reply = await engine.generate(ids(10), FOUR)
    assert (tokens_of(reply), reply.finish) == ([11, 12, 13, 14], "length")
    assert [each["sampling_params"]["max_new_tokens"] for each in server.requests] == [4, 1]


async def test_a_reply_that_is_stopped_after_an_update_still_has_exact_versions():
    server, seen = Stub(), []
    server.hold_after = 2

    def watch(token):
        seen.append(token)
        return token == 13

    async with engine_on(server) as engine:
        call = asyncio.create_task(engine.generate(ids(10), Sampling(9), watch))
        await until(lambda: len(seen) == 2)
        server.label, server.hold_after = "run/1", None
        reply = await call
    assert (seen, reply.finish, spans_of(reply)) == ([11, 12, 13], "stop", [(0, 2), (1, 1)])


@pytest.mark.parametrize("how", ["watch", "cancel"])
async def test_ending_a_reply_hangs_up_on_the_server(how):
    server = Stub()
    server.hold_after = 2
    async with engine_on(server) as engine:
        call = asyncio.create_task(
            engine.generate(ids(10), FOUR, lambda t: (how, t) == ("watch", 12))
        )
        if how == "cancel":
            await until(lambda: server.held)
            call.cancel()
        await asyncio.wait([call])
        await until(lambda: not server.held)
    assert call.cancelled() or spans_of(call.result()) == [(0, 2)]


async def test_a_new_version_waits_for_stragglers_and_then_leaves_them_out(monkeypatch):
    monkeypatch.setattr(engine_module, "STRAGGLER_SECONDS", 0.3)
    quick, slow = Stub(), Stub()
    async with engine_on(quick, slow) as engine:
        loading = asyncio.create_task(engine.load(version(1)))
        quick.label = "run/1"
        await until(lambda: 1 in engine.router.versions)
        assert not loading.done()
        await loading
        await asyncio.gather(*(engine.generate(ids(token), FOUR) for token in range(10, 16)))
    assert (len(quick.requests), len(slow.requests)) == (6, 0)


async def test_a_rollback_counts_once_a_server_has_it_and_the_others_are_left_out():
    quick, slow = Stub("run/9"), Stub("run/9")
    async with engine_on(quick, slow, gateway={"serve": "promoted"}) as engine:
        loading = asyncio.create_task(engine.load(version(3)))
        assert spans_of(await engine.generate(ids(10), FOUR)) == [(9, 4)]
        assert not loading.done()
        quick.label = "run/3"
        await loading
        replies = await asyncio.gather(*(engine.generate(ids(n), FOUR) for n in range(10, 16)))
    assert [spans_of(each) for each in replies] == [[(3, 4)]] * 6


async def test_a_version_that_no_server_loads_is_named_and_the_old_one_keeps_serving():
    async with engine_on(Stub(), sglang={"wait": 0.1}) as engine:
        with pytest.raises(WeightsUnreadable, match="has loaded version 1"):
            await engine.load(version(1))
        assert spans_of(await engine.generate(ids(10), FOUR)) == [(0, 4)]


async def test_without_a_server_the_error_has_its_address():
    server = Stub()
    async with engine_on(server, sglang={"wait": 0.3}) as engine:
        await server.stop()
        with pytest.raises(RollstreamError, match=f"{server.url} does not answer"):
            await engine.generate(ids(10), FOUR)


@pytest.mark.parametrize("answer", [(500, "boom"), (200, "<html>"), (200, '{"meta_info": {}}')])
async def test_a_request_that_always_fails_is_given_up(answer):
    server = Stub()
    server.canned["/generate"] = (answer[0], "application/json", answer[1])
    async with engine_on(server) as engine:
        with pytest.raises(RollstreamError, match="could not be completed"):
            await engine.generate(ids(10), FOUR)
    assert len(server.requests) == engine_module.MAX_ATTEMPTS


async def test_what_would_kill_or_overflow_a_server_is_not_sent():
    server = Stub()
    async with engine_on(server) as engine:
        for bad in (45, -1):
            with pytest.raises(RollstreamError, match="outside the vocabulary"):
                await engine.generate(ids(10, bad), FOUR)
        with pytest.raises(InputError, match="506 tokens is over the 505"):
            await engine.generate(ids(*[10] * 506), FOUR)
        assert not server.requests
        assert len(tokens_of(await engine.generate(ids(*[10] * 505), Sampling(100)))) == 7


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ({"top_k": 1}, True),
        ({"top_k": 2, "temperature": 0.5}, True),
        ({"top_k": 1, "temperature": 0.5}, False),
        ({"temperature": 0}, False),
        ({"presence_penalty": 1, "temperature": 0.5}, False),
        ({"presence_penalty": 1, "grammar": "start: /a+/"}, False),
    ],
)
async def test_log_probs_that_the_trainer_could_not_repeat_are_left_out(settings, trained):
    async with engine_on(Stub()) as engine:
        (segment,) = (await engine.generate(ids(10), Sampling(2, **settings))).segments
    assert segment.sampled == trained


@pytest.mark.parametrize("updated", [False, True])
async def test_a_reply_with_a_penalty_is_scored_again_by_the_version_that_sampled_it(updated):
    async with engine_on(server := Stub()) as engine:

        def watch(token):
            if updated and token == 12:
                server.label = f"{RUN}/1"

        (segment,) = (
            await engine.generate(ids(10), Sampling(2, presence_penalty=1), watch)
        ).segments
    expected = [stub_logprob(path, f"{RUN}/0") for path in ([10, 11], [10, 11, 12])]
    assert segment.logprobs is None if updated else np.allclose(segment.logprobs, expected)


@pytest.mark.parametrize(("grammar", "trained"), [("/[0-9]+/", True), ("/[17]+/", False)])
async def test_a_grammar_is_followed_again_to_find_the_allowed_tokens(chat_model, grammar, trained):
    one = read_tokenizer(chat_model).token_to_id("1")
    facts, model = read_facts(chat_model), {"path": str(chat_model)}
    async with engine_on(Stub(), facts=facts, model=model) as engine:
        reply = await engine.generate(ids(one - 1), Sampling(3, grammar=f'start: "1" {grammar}'))
    assert tokens_of(reply) == [one, one + 1, one + 2]
    kinds = [(bool(each.forced), each.sampled, len(each.allowed or ())) for each in reply.segments]
    assert kinds == ([(True, False, 0), (False, True, 2)] if trained else [(False, False, 0)])
