"""A reply that never reached the agent is not trained, and a deliberate repeat is."""

import asyncio
import random
from contextlib import suppress

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from rollstream.log.topics import Topic
from rollstream.producers.chat_clients import endpoint
from rollstream.producers.chat_clients.interface import CompletionRequest
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.schemas.wire import decode, encode
from tests.support.gateway import assistant, in_memory, user
from tests.support.lossy import lossy_proxy

pytestmark = pytest.mark.integration

HI, RETRY = user("hi"), {"x-stainless-retry-count": "1"}


@pytest.fixture
async def gateway(chat_model):
    """Its key is a task's, and its replies are 0, 1, 2 and so on."""
    async with in_memory(chat_model) as gateway:
        gateway.agent_key, gateway.key = gateway.key, await gateway.start_task()
        for number in range(100):
            gateway.engine.will_say(str(number))
        yield gateway


async def outcome(gateway):
    """The replies that are trained, and those that a drop calls lost."""
    trained = gateway.trained(await gateway.finish(gateway.key))
    replies = {turn.id: turn.reply["content"] for turn in await gateway.written("turn")}
    drops = [each for each in await gateway.written("drop") if each.reason == "reply_lost"]
    return sorted(trained), sorted(replies[each.group] for each in drops)


async def ask_chat(client, messages, stream):
    answer = await client.chat.completions.create(model="m", messages=messages, stream=stream)
    if stream:
        return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])
    return answer.choices[0].message.content


async def ask_responses(client, messages, stream):
    if stream:
        async with client.responses.stream(model="m", input=messages) as events:
            return (await events.get_final_response()).output_text
    return (await client.responses.create(model="m", input=messages)).output_text


async def ask_messages(client, messages, stream):
    fields = {"model": "m", "messages": messages, "max_tokens": 9}
    if stream:
        async with client.messages.stream(**fields) as events:
            return await events.get_final_text()
    return (await client.messages.create(**fields)).content[0].text


SDKS = [
    (openai.AsyncOpenAI, ask_chat),
    (openai.AsyncOpenAI, ask_responses),
    (anthropic.AsyncAnthropic, ask_messages),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("sdk", "ask"), SDKS)
async def test_what_an_sdk_retries_is_not_trained_even_in_the_last_turn(gateway, sdk, ask, stream):
    async with (
        lossy_proxy(gateway.url, {0: "reset", 2: "502", 3: "502"}) as url,
        sdk(base_url=url, api_key=gateway.key) as client,
    ):
        first = await ask(client, [HI], stream)
        second = await ask(client, [HI, assistant(first), user("more")], stream)
    assert await outcome(gateway) == ([first, second], ["0", "2", "3"])


@pytest.mark.parametrize("loss", ["truncate", "hang"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_history_shows_what_an_agents_own_loop_retried(gateway, stream, loss):
    async with (
        lossy_proxy(gateway.url, {0: loss}) as url,
        openai.AsyncOpenAI(base_url=url, api_key=gateway.key, max_retries=0) as client,
    ):
        lost = asyncio.create_task(ask_chat(client, [HI], stream))
        while not await gateway.written("turn"):
            await asyncio.sleep(0.01)
        if loss == "hang":
            lost.cancel()
        assert isinstance((await asyncio.gather(lost, return_exceptions=True))[0], BaseException)
        await ask_chat(client, [HI, assistant(await ask_chat(client, [HI], False)), HI], stream)
    assert await outcome(gateway) == (["1", "2"], ["0"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_hangs_up_while_its_turn_is_written_earns_nothing(gateway, stream):
    turn_log, writing, gone = gateway.context.turn_log, asyncio.Event(), asyncio.Event()
    write = turn_log.write

    async def slowly(topic, record):
        if record.type == "turn" and not gone.is_set():
            writing.set()
            await gone.wait()
        await write(topic, record)

    await gateway.say(user("first"))
    turn_log.write = slowly
    call = asyncio.create_task(ask_chat(gateway.openai(), [HI], stream))
    await writing.wait()
    call.cancel()
    while len(gateway.context.background) < 2:  # the record, and the mark that waits for it
        await asyncio.sleep(0.01)
    gone.set()
    assert await outcome(gateway) == (["0"], ["1"])
    assert (await gateway.written("trajectory"))[0].returns() == [1]


async def test_a_failed_write_says_which_of_several_votes_was_retried(gateway, monkeypatch):
    async def reset(*_):
        raise ConnectionResetError

    with monkeypatch.context() as patch, suppress(aiohttp.ClientError):
        patch.setattr(web.Response, "write_eof", reset)
        await gateway.say(HI)
    await gateway.say(HI)
    await gateway.say(HI, headers=RETRY)
    assert await outcome(gateway) == (["1", "2"], ["0"])


async def test_a_lost_reply_that_ends_after_its_retry_is_neither_scored_nor_rated(gateway):
    gateway.engine.gate = gate = asyncio.Semaphore(0)
    slow = asyncio.create_task(gateway.say(HI))
    while not gateway.engine.samplings:
        await asyncio.sleep(0.01)
    gateway.engine.gate = None
    await gateway.say(HI, headers=RETRY)
    gate.release()
    await slow
    assert (await gateway.post("/rl/transcript"))["messages"][-1]["content"] == "1"
    assert await outcome(gateway) == (["1"], ["0"])


async def test_a_request_that_comes_again_after_a_restart_is_a_retry(gateway):
    await gateway.say(HI)
    gateway.context.began = (await gateway.written("turn"))[0].time + 1e-6
    await gateway.say(HI)
    assert await outcome(gateway) == (["1"], ["0"])


async def test_our_own_client_tells_its_retries_from_its_votes(gateway, monkeypatch):
    monkeypatch.setattr(endpoint, "_PAUSES", (0, 0))
    async with lossy_proxy(gateway.url, {1: "reset"}) as url:
        policy = endpoint.Endpoint(gateway.http, url, gateway.key, {}, is_gateway=True)
        votes = [(await policy.answer(CompletionRequest([HI]))).message for _ in range(2)]
        await policy.answer(CompletionRequest([HI, votes[-1], HI]))
    assert await outcome(gateway) == (["0", "2", "3"], ["1"])


@pytest.mark.parametrize(
    ("votes", "together", "goes_on_from"),
    [(2, False, None), (2, False, 0), (3, False, 2), (2, True, 1), (4, True, None)],
)
async def test_votes_are_trained(gateway, votes, together, goes_on_from):
    client, gate = gateway.openai(), asyncio.Semaphore(0)
    if together:
        gateway.engine.gate = gate
        calls = asyncio.gather(*(ask_chat(client, [HI], False) for _ in range(votes)))
        while len(gateway.engine.samplings) < votes:
            await asyncio.sleep(0.01)
        gateway.engine.gate = None
        for _ in range(votes):
            gate.release()
        await calls
    else:
        for _ in range(votes):
            await ask_chat(client, [HI], False)
    if goes_on_from is not None:
        await ask_chat(client, [HI, assistant(str(goes_on_from)), HI], False)
    assert await outcome(gateway) == (list(map(str, range(len(gateway.engine.sampled)))), [])


async def test_the_choices_of_a_request_are_lost_or_trained_together(gateway):
    await gateway.say(HI, n=2)
    await gateway.say(HI, n=2, headers=RETRY)
    await gateway.say(HI, assistant("3"), HI)
    assert await outcome(gateway) == (["2", "3", "4"], ["0", "1"])


@pytest.mark.parametrize("proof", ["history", "id", "rated and asked again"])
async def test_proof_that_a_reply_arrived_overrules_a_retry(gateway, proof):
    first = await gateway.say(HI)
    if proof == "rated and asked again":
        await gateway.rate(0)
    await gateway.say(HI, headers=RETRY)
    if proof == "id":
        await gateway.rate(0, interaction_id=first["id"])
    await gateway.say(HI, assistant("0" if proof == "history" else "1"), HI)
    trained, lost = await outcome(gateway)
    assert ("0" in trained, lost) == (True, [])


async def test_online_a_lost_reply_stays_out_of_its_conversation(gateway):
    gateway.key = gateway.agent_key
    await gateway.say(HI)
    for headers in ({}, RETRY):
        await gateway.say(HI, assistant("0"), HI, headers=headers)
    conversation = (await gateway.rate(1))["conversation_id"]
    await gateway.context.finalizer.attend(gateway.context.store.conversations[conversation])
    assert gateway.trained((await gateway.written("trajectory"))[0]) == ["0", "2"]


@pytest.mark.parametrize("seed", range(3))
async def test_exactly_what_arrived_is_trained_and_any_gateway_agrees(gateway, seed):
    chance = random.Random(seed)
    losses = {number: "502" for number in range(100) if chance.random() < 0.3}
    history, received = [HI], []
    async with (
        lossy_proxy(gateway.url, losses) as url,
        openai.AsyncOpenAI(base_url=url, api_key=gateway.key, max_retries=20) as client,
    ):
        for _ in range(5):
            count, stream = chance.choice([1, 1, 3]), chance.random() < 0.5
            votes = [await ask_chat(client, history, stream) for _ in range(count)]
            history += [assistant(chance.choice(votes)), HI]
            received += votes
    trained, lost = await outcome(gateway)
    assert trained == sorted(received)
    assert lost == sorted(str(n) for n in losses if n < len(gateway.engine.sampled))
    other = ConversationStore()
    for offset, (topic, record) in enumerate(gateway.context.turn_log.written):
        if topic == Topic.TURNS:
            other.apply(decode(encode(record)), offset)
    (ours,), (theirs,) = gateway.context.store.conversations.values(), other.conversations.values()
    assert theirs.last_episode.lost == ours.last_episode.lost
