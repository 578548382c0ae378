"""In front of a hosted provider. A second gateway, of another run, plays the provider."""

import random

import openai
import pytest

from rollstream.log.topics import Topic
from rollstream.runs.online import rows
from rollstream.runtime.resume import renamed
from rollstream.schemas.errors import InputError
from tests.support.dialects import EVERYTHING, UNDERSTOOD, WAYS
from tests.support.gateway import assistant, gateway_on, user
from tests.support.kafka import open_log, records, wait_for_records

pytestmark = pytest.mark.integration


@pytest.fixture
async def provider(gateway_recipe, monkeypatch):
    recipe = renamed(gateway_recipe(), f"{gateway_recipe().run.name}-provider")
    async with open_log(recipe) as log, gateway_on(recipe, log) as provider:
        monkeypatch.setenv("PROVIDER_KEY", await provider.new_key("customer"))
        yield provider


@pytest.fixture
def in_front(start, provider):
    return lambda **more: start(
        forward={"url": f"{provider.url}/v1", "key_env": "PROVIDER_KEY"} | more
    )


async def test_text_and_ratings_are_recorded_and_nothing_is_trained(in_front, provider):
    gateway = await in_front()
    for ask, stream in WAYS:
        provider.engine.will_say(EVERYTHING)
        id, _, understood = await ask(gateway, stream)
        assert understood == UNDERSTOOD
        await gateway.rate(1, interaction_id=id)
    await wait_for_records(
        gateway.log,
        Topic.TURNS,
        lambda all: [getattr(r, "stage", "") for r in all].count("sent") == 6,
    )
    assert not (gateway.engine.sampled or await records(gateway.log, Topic.TRAJECTORIES))
    assert [t.reply for t in await gateway.turns()] == [t.reply for t in await provider.turns()]
    for conversation in gateway.context.store.conversations.values():
        (row,) = rows(conversation)
        assert (row["reward"], row["forwarded"], row["messages"][0]) == (1, True, user("hi"))


async def test_a_share_of_conversations_goes_to_the_policy_and_stays_there(in_front, provider):
    gateway = await in_front(policy_share=0.3)
    random.seed(0)
    for number in range(40):
        reply = await gateway.say(user(f"{number}"))
        await gateway.say(user(f"{number}"), reply["choices"][0]["message"], user("more"))
    ways = {(turn.conversation, turn.forwarded) for turn in await gateway.turns()}
    assert len(ways) == 40
    assert 5 <= sum(not forwarded for _, forwarded in ways) <= 20


async def test_what_the_policy_cannot_do_is_left_to_the_provider(in_front, provider):
    gateway = await in_front(policy_share=1, model="hosted")
    provider.context.settings.ignore.append("logit_bias")
    assert (await gateway.say(user("hi"), logit_bias={"1": 1}))["model"] == "hosted"
    assert (await gateway.say(user("hi")))["model"] == "any"
    with pytest.raises(openai.BadRequestError, match="audio"):
        await gateway.openai().chat.completions.create(
            model="m", messages=[user("a")], audio={"voice": "ash", "format": "wav"}
        )
    assert (await gateway.say(user("hi"), web_search_options={}))["model"] == "hosted"
    assert len(await gateway.turns()) == 3
    shared = {"input": [user("hi"), {"type": "item_reference", "id": "another key's"}]}
    assert "not forwarded" in str(await gateway.post("/responses", shared, status=400))


async def test_a_providers_completion_and_prefilled_reply_are_recorded_whole(in_front):
    gateway = await in_front()
    for stream in (False, True):
        await gateway.post("/completions", {"prompt": "Say", "stream": stream})
    await gateway.say(user("hi"), assistant("It is "), continue_final_message=True)
    assert [turn.reply["content"] for turn in await gateway.turns()] == ["ok", "ok", "It is ok"]
    assert not gateway.engine.sampled


async def test_a_provider_that_is_away_or_refuses_the_key(in_front, monkeypatch):
    gateway, lost = await in_front(), await in_front(url="http://127.0.0.1:1")
    assert "did not answer" in (await lost.say(user("hi"), status=502))["error"]["message"]
    monkeypatch.setenv("PROVIDER_KEY", "wrong")
    assert "refused" in (await gateway.say(user("hi"), status=502))["error"]["message"]
    monkeypatch.delenv("PROVIDER_KEY")
    with pytest.raises(InputError, match="PROVIDER_KEY, which is not set"):
        await in_front()
