"""Gateways that die or share a run, and a broker that goes away."""

import asyncio

import openai
import pytest

from rollstream.log.broker import writable_log
from rollstream.log.positions import open_conversations_from
from rollstream.log.topics import Topic
from rollstream.schemas.conversations import Milestone
from rollstream.schemas.recipe.services import KafkaSettings
from tests.support.gateway import assistant, gateway_on, talk_to_each_in_turn, user
from tests.support.gateway_processes import paused
from tests.support.kafka import records, wait_for_records
from tests.support.scripted import sampled_tokens, trained_tokens


async def test_quick_turns_that_alternate_between_gateways_stay_one_conversation(start):
    gateways = [await start(), await start()]
    await asyncio.gather(*(talk_to_each_in_turn(gateways, number) for number in range(20)))
    trajectories = await gateways[0].trajectories(20)
    assert len({each.group for each in trajectories}) == 20
    trained = [
        token
        for each in {t.group: t for t in trajectories}.values()
        for token in trained_tokens(each.segments)
    ]
    assert sorted(trained) == sampled_tokens(call for g in gateways for call in g.engine.sampled)


async def test_keys_sessions_turns_and_pending_ratings_outlive_their_gateway(gateway_recipe, log):
    async with gateway_on(gateway_recipe(settle=600), log) as first:
        first.key = await first.new_key("agent")
        session = (await first.start_session())["api_key"]
        first.engine.will_say("he", "llo")
        await first.say(user("hi"), key=session)
        await first.say(user("pending"))
        await first.rate(0.5)
    assert not await records(log, Topic.TRAJECTORIES)
    async with gateway_on(gateway_recipe(), log) as second:
        await second.say(user("hi"), assistant("hello"), user("more"), key=session)
        await second.rate(1, session)
        await second.post("/rl/end_session", key=session)
        await second.say(user("still valid"), key=first.key)
        by_reward = {each.reward: each for each in await second.trajectories(2)}
    assert by_reward.keys() == {0.5, 1}
    calls = [first.engine.sampled[0], second.engine.sampled[0]]
    assert trained_tokens(by_reward[1].segments) == sampled_tokens(calls)
    assert by_reward[1].parents() == [-1, 0, 1, 2]


async def test_an_episode_that_was_closed_and_not_sent_is_sent_by_the_next(gateway_recipe, log):
    async with gateway_on(gateway_recipe(settle=600), log) as first:
        first.key = await first.new_key("agent")
        id = (await first.say(user("hi")))["id"]
        conversation = first.context.store.conversations[(await first.rate(1))["conversation_id"]]
    await first.context.turn_log.append(
        Milestone(conversation=conversation.id, stage="closed", turn=id)
    )
    async with gateway_on(gateway_recipe(settle=600), log) as second:
        assert [each.group for each in await second.trajectories()] == [conversation.id]


async def test_a_new_gateway_reads_no_further_back_than_the_oldest_open_conversation(start, log):
    gateway = await start(rating_window=0.3)
    for _ in range(5):
        await gateway.say(user("hi"))
    await wait_for_records(log, Topic.TURNS, 10)
    await gateway.start_session()
    assert await open_conversations_from(log) == {0: 9}


async def test_without_its_broker_a_gateway_refuses_or_by_a_setting_serves_and_counts(
    gateway_recipe, tmp_path
):
    def own(**settings):
        return gateway_recipe(log_timeout=2, **settings).model_copy(
            update={"kafka": KafkaSettings()}
        )

    async with (
        writable_log(own(), tmp_path / "kafka", print) as (log, broker),
        gateway_on(own(), log) as strict,
        gateway_on(own(when_broker_down="serve"), log) as lenient,
    ):
        strict.key = lenient.key = await strict.new_key("agent")
        await lenient.say(user("before"))
        strict.engine.gate = asyncio.Semaphore(0)
        events = await strict.openai().chat.completions.create(
            model="m", messages=[user("hi")], stream=True
        )
        with paused(broker.pid):
            for _ in range(2):
                strict.engine.gate.release()
            with pytest.raises(openai.APIError, match="cannot reach its log"):
                async for chunk in events:
                    assert chunk.choices[0].finish_reason is None
            await strict.say(user("hi"), status=503)
            async with strict.http.get(f"{strict.url}/health") as health:
                assert health.status == 503
            for _ in range(3):
                await lenient.say(user("during"))
            await lenient.say(user("during"), key="wrong", status=401)
            await lenient.rate(1, status=503)
        found = await wait_for_records(
            log, Topic.METRICS, lambda all: any(m.name == "unrecorded" for m in all)
        )
        assert [each.values for each in found if each.name == "unrecorded"] == [{"broker_down": 3}]
        await lenient.say(user("after"))
        said = {turn.messages[0]["content"] for turn in await lenient.turns()}
        assert said - {"hi"} == {"before", "after"}
