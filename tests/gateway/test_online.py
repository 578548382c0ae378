"""One long-lived key, no sessions, and ratings that come when they come."""

import asyncio

import pytest

from rollstream.log.topics import Topic
from rollstream.producers.gateway import finalizer
from rollstream.schemas import wire
from tests.support.gateway import ADMIN, assistant, user
from tests.support.kafka import records, wait_for_records
from tests.support.scripted import sampled_tokens, trained_tokens

pytestmark = pytest.mark.parametrize("partitions", [1, pytest.param(4, marks=pytest.mark.slow)])


async def test_conversations_are_told_apart_by_their_history(gateway):
    async def talk(topic):
        history = []
        for turn in range(3):
            history.append(user(f"{topic} {turn}"))
            reply = await gateway.say(*history)
            history.append(reply["choices"][0]["message"])
        return reply["id"]

    topics = ["cats", "dogs", "cats", "cats"]
    for reward, id in enumerate(await asyncio.gather(*map(talk, topics))):
        await gateway.rate(reward, interaction_id=id)
    for trajectory in await gateway.trajectories(4):
        topic = topics[int(trajectory.reward)]
        text = "".join(gateway.chat.reply_text(each.tokens) for each in trajectory.segments)
        assert (text.count(topic), trajectory.parents()) == (3, [-1, 0, 1, 2, 3, 4])


async def test_a_rating_finds_its_conversation_in_each_way(gateway):
    first = await gateway.say(user("a"))
    await gateway.say(user("b"), metadata={"conversation_id": "mine"})
    await gateway.say(user("c"), user="ann")
    await gateway.say(user("d"))
    await gateway.rate(ord("d"))
    await gateway.rate(ord("c"), user="ann")
    await gateway.rate(ord("b"), conversation_id="mine")
    await gateway.rate(ord("a"), ADMIN, interaction_id=first["id"])
    raters = {}
    for trajectory in await gateway.trajectories(4):
        raters[letter := chr(int(trajectory.reward))] = trajectory.rater
        assert f"\n{letter}<" in gateway.chat.decode(trajectory.segments[0].tokens)
    assert raters["a"] == raters["b"] == raters["d"] != raters["c"] != "ann"


async def test_first_turns_that_race_under_one_id_are_one_conversation(gateway):
    await asyncio.gather(
        *(gateway.say(user(f"{n}"), headers={"x-session-id": "s"}) for n in range(5))
    )
    await gateway.rate(1, conversation_id="s")
    (trajectory,) = await gateway.trajectories()
    assert trained_tokens(trajectory.segments) == sampled_tokens(gateway.engine.sampled)


async def test_a_rating_can_be_changed_until_it_settles_and_then_is_refused(start):
    gateway = await start(settle=1.5)
    await gateway.say(user("hi"))
    await gateway.rate(-1)
    await gateway.rate(1)
    assert [each.reward for each in await gateway.trajectories()] == [1]
    assert "too late" in (await gateway.rate(0, status=409))["detail"]


async def test_turns_after_a_rating_wait_for_their_own_and_none_is_trained_twice(gateway):
    history, ids = [], []
    for text in ("one", "two", "six"):
        gateway.engine.will_say(text)
        history += [user("go")]
        ids.append((await gateway.say(*history))["id"])
        history += [assistant(text)]
    await gateway.rate(1, interaction_id=ids[0])
    await gateway.trajectories()
    await gateway.rate(-1)
    first, second = await gateway.trajectories(2)
    assert (first.reward, second.reward, second.group) == (1, -1, f"{first.group}-2")
    assert trained_tokens(first.segments) == sampled_tokens(gateway.engine.sampled[:1])
    assert trained_tokens(second.segments) == sampled_tokens(gateway.engine.sampled[1:])


async def test_an_unrated_conversation_expires_and_never_scores_zero(start):
    gateway = await start(rating_window=0.5)
    id = (await gateway.say(user("hi")))["id"]
    (drop,) = await gateway.drops()
    assert (drop.reason, drop.scope, drop.reward) == ("unrated", "group", None)
    await wait_for_records(gateway.log, Topic.TURNS, 2)
    assert "expired" in (await gateway.rate(1, status=400, interaction_id=id))["detail"]
    assert not await records(gateway.log, Topic.TRAJECTORIES)
    store = gateway.context.store
    assert (store.size, store.conversations, store.by_turn, store._fingerprints) == (0, {}, {}, {})


async def test_a_conversation_that_outlives_the_window_goes_on_with_its_exact_tokens(start):
    gateway = await start(rating_window=4)
    history = []
    for pause in (2, 1.7, 0):
        gateway.engine.will_say("he", "llo")
        history += [user("go")]
        await gateway.say(*history)
        history += [assistant("hello")]
        await asyncio.sleep(pause)
    first, *_, last = await gateway.turns()
    assert (last.continues, last.parent) == (first.conversation, None)
    assert gateway.chat.encode("hello")[0] not in gateway.engine.sampled[-1].prompt


async def test_the_idlest_conversations_make_room(start):
    gateway = await start(max_open_mb=0.04)
    ids = [(await gateway.say(user(f"{n}")))["id"] for n in range(6)]
    assert {drop.reason for drop in await gateway.drops(3)} == {"crowded_out"}
    await gateway.rate(1, interaction_id=ids[-1])
    await gateway.rate(1, status=400, interaction_id=ids[0])


async def test_branches_beyond_the_trainers_limit_are_left_out_aloud(gateway, monkeypatch):
    monkeypatch.setattr(finalizer, "branch_limit", lambda _: 150)
    for letter in "xyz":
        await gateway.say(user(letter * 50), headers={"x-conversation-id": "c"})
    await gateway.rate(1)
    (trajectory,) = await gateway.trajectories()
    assert trained_tokens(trajectory.segments) == sampled_tokens(gateway.engine.sampled[1:])
    assert (await gateway.drops())[0].detail.startswith("1 of its 3 turns")


async def test_temperature_zero_is_served_and_said_to_teach_nothing(start, partitions):
    if partitions > 1:
        pytest.skip("gateways that divide the turns need the same settings")
    gateway, overriding = await start(), await start(temperature=0.7)
    await gateway.say(user("hi"), temperature=0)
    assert "teaches nothing: gateway.temperature" in gateway.last.headers["x-rollstream-notice"]
    assert "teaches nothing" in (await gateway.rate(1))["notice"]
    (notice,) = await wait_for_records(gateway.log, Topic.METRICS, 1)
    assert "gateway.temperature" in notice.message
    await overriding.say(user("hi"), temperature=0)
    assert overriding.engine.samplings[0].temperature == 0.7


async def test_a_turn_takes_as_many_bytes_late_as_early(start):
    for template in ("keeping", "stripping"):
        gateway, history = await start(template), []
        for turn in range(40):
            gateway.engine.will_say(f"<think>{turn:02}</think>yes")
            history.append(user(f"{template} {turn:02}"))
            history.append((await gateway.say(*history))["choices"][0]["message"])
        sizes = [len(wire.encode(turn)) for turn in (await gateway.turns())[-40:]]
        assert sum(sizes[-10:]) < 1.1 * sum(sizes[1:11])


async def test_a_reply_that_was_replaced_does_not_share_the_rating_that_names_the_other(gateway):
    for text in ("bad", "good"):
        gateway.engine.will_say(text)
        reply = await gateway.say(user("hi"), headers={"x-conversation-id": "c"})
    await gateway.rate(1, interaction_id=reply["id"])
    (trajectory,) = await gateway.trajectories()
    assert trained_tokens(trajectory.segments) == sampled_tokens(gateway.engine.sampled[1:])


async def test_a_rating_that_gets_in_just_before_the_expiry_counts(start):
    gateway = await start(settle=1)
    await gateway.say(user("hi"))
    conversation = gateway.context.store.conversations[(await gateway.rate(1))["conversation_id"]]
    await gateway.context.finalizer.mark(conversation, "released")
    assert (await gateway.trajectories())[0].reward == 1
