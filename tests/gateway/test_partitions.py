"""Gateways that divide the partitions of `turns` among themselves."""

import asyncio

import aiohttp
import pytest

from rollstream.dashboard.conversation_index import ConversationIndex, ConversationSearch
from rollstream.log.erasure import erase_turns
from rollstream.log.topics import Topic, create_topics
from rollstream.producers.gateway import peers, share
from rollstream.producers.gateway.keys import ADMIN as THE_ADMIN
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.producers.gateway.turn_log import KafkaTurnLog
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Start
from tests.support.gateway import ADMIN, assistant, gateway_on, talk_to_each_in_turn, user
from tests.support.kafka import records
from tests.support.partitions import held, homes, session_at, until
from tests.support.scripted import sampled_tokens, trained_tokens

PARTITIONS = 6
LONG = "a reply that is long enough to tell its conversation"


@pytest.fixture
def partitions():
    return PARTITIONS


@pytest.fixture
async def pair(start, monkeypatch):
    monkeypatch.setattr(share, "_LINGER_SECONDS", 0)
    gateways = [await start(settle=600), await start(settle=600)]
    await until(lambda: [len(held(each)) for each in gateways] == [PARTITIONS // 2] * 2)
    return gateways


async def test_a_conversation_stays_whole_however_a_request_names_it(pair, log):
    one, two = pair
    for each in pair:
        each.engine._default = LONG

    async def rewritten(number):
        said = [user(f"opening {number}"), assistant(LONG), user(f"question {number}")]
        replies = [await one.say(said[0]), await two.say(*said)]
        said = [user(f"summary {number}"), assistant("I see"), said[2], assistant(LONG), user("on")]
        return [
            *replies,
            await one.say(*said),
            await two.say(*said, assistant(LONG), user(said[2]["content"] + "?")),
        ]

    async def named(number):
        headers = {"x-session-id": f"name {number}"}
        return [await g.say(user(g.url), headers=headers) for g in pair]

    async def chained(number):
        first = await one.post("/responses", {"model": "m", "input": f"chained {number}"})
        body = {"model": "m", "input": "on", "previous_response_id": first["id"]}
        return [first, await two.post("/responses", body)]

    async def referring(number):
        said = [user(f"referring {number}")]
        first = await one.post("/responses", {"model": "m", "input": said})
        said += [{"type": "item_reference", "id": first["output"][0]["id"]}, user("on")]
        return [first, *[await g.post("/responses", {"model": "m", "input": said}) for g in pair]]

    async def document(number):
        body = {"model": "m", "prompt": f"text {number}", "user": str(number)}
        first = await one.post("/completions", body)
        body["prompt"] += first["choices"][0]["text"] + " and"
        return [first, await two.post("/completions", body)]

    kinds = (rewritten, named, chained, referring, document)
    talks = await asyncio.gather(*(kind(number) for kind in kinds for number in range(8)))
    found = await homes(log)
    assert [len({found[reply["id"]] for reply in talk}) for talk in talks] == [1] * len(talks)
    assert len(set(found.values())) == len(talks)
    assert not set(held(one)) & set(held(two))

    # A response goes on under a name, which may lie in another partition.
    for number, (first, _) in enumerate(talks[16:24]):
        body = {"model": "m", "input": "new", "previous_response_id": first["id"]}
        name = {"x-session-id": f"name {number}"}
        id = (await one.post("/responses", body, headers=name))["id"]
        seen = await two.post("/rl/transcript", {"interaction_id": id})
        assert seen["messages"][0] == user(f"chained {number}")
        assert seen["conversation_id"] == found[talks[8 + number][0]["id"]][0]


async def test_ratings_and_sessions_mean_the_same_at_every_gateway(pair, log, gateway_recipe):
    one, two = pair
    for number in range(8):
        last = (await one.say(user(f"say {number}")))["id"]
        assert [(await each.rate(1))["interaction_id"] for each in pair] == [last, last]
        await two.say(user(f"private {number}"), store=False)
        assert "not recorded" in (await one.rate(1, status=400))["detail"]
    async with KafkaTurnLog.open(log, gateway_recipe().gateway) as command:
        assert next(reversed(command.store.by_activity)).latest.turn.id == last
        await rate(command, THE_ADMIN, RatingBody(reward=7, interaction_id=last))
    ratings = [e async for e in log.scan(Topic.TURNS) if getattr(e.record, "reward", 0) == 7]
    assert [each.span.partition for each in ratings] == [(await homes(log))[last][1]]

    keys = [await one.new_key(f"other {number}") for number in range(6)]
    for key in keys:
        await one.say(user("hi"), key=key, headers={"x-session-id": "shared"})
        await two.rate(1, key, conversation_id="shared")
        await two.rate(1, key, status=400, interaction_id=last)
    assert "several" in (await two.rate(1, ADMIN, 400, conversation_id="shared"))["detail"]

    sessions = [await each.start_session() for each in pair * 6]
    assert len({each["session_id"] for each in sessions}) == len(sessions)
    await two.start_session(api_key=one.key)
    replies = [await each.say(user(f"{n}")) for n, each in enumerate(pair * 3)]
    await one.rate(0.25)
    assert (await two.post("/rl/end_session"))["interaction_count"] == len(replies)
    assert [each.reward for each in await one.trajectories()] == [0.25]
    await one.post("/rl/revoke_key", {"name": "agent"}, ADMIN)
    for each in pair:
        await each.say(user("hi"), status=401)
        await each.say(user("hi"), key="unknown", status=401)
        await each.say(user("hi " * 100_000), key="unknown", status=401)


async def test_a_request_that_is_passed_on_streams_and_can_be_cancelled(pair):
    front, owner = pair
    key = await session_at(owner, front)
    assert front.last.headers["x-rollstream-gateway"] == front.context.turn_log.writer
    owner.engine.gate = asyncio.Semaphore(0)
    owner.engine.will_say("a", "b", "c")
    body = {"model": "m", "messages": [user("hi")], "stream": True}
    both = {"authorization": "Bearer of another service", "x-api-key": key}
    async with front.http.post(f"{front.url}/chat/completions", json=body, headers=both) as answer:
        await answer.content.readuntil(b'"content":"a"')
        answer.close()
    assert [each.reason for each in await front.drops()] == ["client_gone"]
    assert not await front.turns()

    owner.engine.gate = None
    async with front.http.post(f"{front.url}/chat/completions", json=body, headers=both) as answer:
        assert (await answer.text()).endswith("data: [DONE]\n\n")
    await front.say(user("hi"), key=key, temperature=0)
    assert "temperature" in front.last.headers["x-rollstream-notice"]
    assert len(owner.engine.sampled) == 2 and not front.engine.sampled

    await front.post(peers.QUESTION_PATH, {"runaways": True}, ADMIN, 401)
    await front.post(peers.QUESTION_PATH, {}, status=421, headers={peers.TOKEN_HEADER: "wrong"})


async def test_gateways_that_cannot_reach_each_other_each_read_all_and_still_agree(
    start, monkeypatch
):
    async def refuse(self, question, seconds):
        return None

    monkeypatch.setattr(peers.PeerGateway, "_ask", refuse)
    gateways = [await start(), await start()]
    assert held(gateways[0]) == held(gateways[1]) == [*range(PARTITIONS)]
    await asyncio.gather(*(talk_to_each_in_turn(gateways, number) for number in range(12)))
    sent = {each.group: each for each in await gateways[0].trajectories(12)}
    trained = [token for each in sent.values() for token in trained_tokens(each.segments)]
    assert sorted(trained) == sampled_tokens(call for g in gateways for call in g.engine.sampled)


async def test_a_stream_breaks_with_its_gateway_and_the_survivor_goes_on(
    start, gateway_recipe, log, monkeypatch
):
    monkeypatch.setattr("rollstream.producers.gateway.gateway._DRAIN_SECONDS", 0.01)
    front = await start()
    async with gateway_on(gateway_recipe(), log) as owner:
        await until(lambda: len(held(front)) == PARTITIONS // 2)
        key = await session_at(owner, front)
        await front.say(user("hi"), key=key)
        owner.engine.gate = asyncio.Semaphore(0)
        body = {"model": "m", "messages": [user("lost")], "stream": True}
        answer = await front.http.post(
            f"{front.url}/chat/completions", json=body, headers={"x-api-key": key}
        )
    with pytest.raises(aiohttp.ClientPayloadError):
        await answer.read()
    await front.say(user("hi"), assistant("ok"), user("on"), key=key)
    await front.rate(1, key)
    await front.post("/rl/end_session", key=key)
    (sent,) = await front.trajectories()
    assert trained_tokens(sent.segments) == sampled_tokens(
        owner.engine.sampled + front.engine.sampled
    )
    await until(lambda: len(held(front)) == PARTITIONS)


async def test_the_dashboard_lists_all_partitions_in_the_order_of_time(start, gateway_recipe, log):
    gateway = await start()
    ids = [(await gateway.say(user(f"say {number}")))["id"] for number in range(16)]
    found, index = await homes(log), ConversationIndex(PARTITIONS)
    async with KafkaTurnLog.open(log, gateway_recipe().gateway, index):
        page = await index.find(ConversationSearch(), 10)
        page += await index.find(ConversationSearch(before=page[-1][1]), 10)
        assert [name for name, _ in page] == [found[id][0] for id in reversed(ids)]
        index.drop_older(offset=16, partition=(cut := found[ids[0]][1]))
        left = {name for name, _ in await index.find(ConversationSearch(), 16)}
    index.close()
    assert left == index.conversations.keys() == {name for name, p in found.values() if p != cut}


async def test_a_run_keeps_its_number_of_partitions(start, gateway_recipe, log):
    with pytest.raises(InputError, match=rf"gateway.partitions is 12, and \S+ has {PARTITIONS}"):
        await create_topics(log.cluster, gateway_recipe(partitions=12))
    await (await start()).say(user("hi"))
    await log.write(Topic.CONTROL, Start(recipe={"gateway": {}}, rollstream="0"))
    with pytest.raises(InputError, match="the run began with 1"):
        await start()


@pytest.mark.slow
async def test_conversations_are_erased_from_every_partition(pair, log):
    ids = [(await pair[0].say(user(f"say {number}")))["id"] for number in range(16)]
    found = await homes(log)
    assert await erase_turns(log, {found[id][0] for id in ids[1:]}, None) == 15
    assert [each.id for each in await records(log, Topic.TURNS)] == ids[:1]
