"""Redaction, `store: false` and the maximum age."""

import asyncio

import pytest

from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.schemas import wire
from tests.support.gateway import assistant, user
from tests.support.kafka import records, wait_for_records

pytestmark = pytest.mark.parametrize("partitions", [1, pytest.param(4, marks=pytest.mark.slow)])

HOOK = """
import re

def redact(text):
    if "boom" in text:
        raise ValueError(text)
    return re.sub(r"\\w+@\\w+", "EMAIL", text)
"""


@pytest.fixture
async def redacting(start, tmp_path):
    (tmp_path / "hook.py").write_text(HOOK)
    return await start(redact=f"{tmp_path}/hook.py:redact")


async def everything_logged(gateway):
    logged = [each for topic in Topic for each in await records(gateway.log, topic)]
    tokens = [s.tokens for each in logged for s in getattr(each, "segments", ())]
    return "".join([*map(wire.to_json, logged), *map(gateway.chat.decode, tokens)])


async def test_neither_the_model_nor_the_log_sees_what_the_hook_removes(redacting):
    call = {
        "id": "c",
        "function": {"name": "mail", "arguments": '{"to": ["bob@work"], "ed@den": 1}'},
    }
    history = [
        user("I am ann@home"),
        assistant("", tool_calls=[call]),
        user("ok?") | {"name": "flo@flat"},
    ]
    await redacting.say(*history)
    await redacting.say(*history, assistant("ok"), user("cy@club too"))
    await redacting.rate(1)
    (trajectory,) = await redacting.trajectories()
    assert redacting.prompt().count("EMAIL") == 4
    assert trajectory.parents() == [-1, 0, 1, 2]
    assert "@" not in await everything_logged(redacting)


async def test_the_hook_covers_a_text_its_token_ids_and_a_prefill(redacting):
    for prompt in ("I am ann@home", redacting.chat.encode("I am bob@work").tolist()):
        await redacting.post("/completions", {"prompt": prompt})
        assert redacting.prompt() == "I am EMAIL"
    await redacting.say(user("hi"), assistant("Dear cy@club, ", prefix=True))
    assert redacting.prompt().endswith("Dear EMAIL, ")
    assert "@" not in await everything_logged(redacting)


async def test_a_reply_that_the_hook_changes_is_kept_as_text_only(redacting):
    redacting.engine.will_say("Write to di@desk")
    reply = (await redacting.say(user("hi")))["choices"][0]["message"]
    assert reply["content"] == "Write to di@desk"
    await redacting.say(user("hi"), reply, user("thanks"))
    first, second = await redacting.turns()
    assert (first.segments, first.conversation) == ([], second.conversation)
    assert (await redacting.drops())[0].reason == "redacted"
    assert "@" not in await everything_logged(redacting)


async def test_a_hook_that_raises_means_served_and_not_recorded(redacting):
    await redacting.say(user("boom ann@home"))
    await wait_for_records(redacting.log, Topic.METRICS, 3)
    logged = await everything_logged(redacting)
    assert "ValueError at" in logged
    assert "@" not in logged
    assert redacting.context.unrecorded == {"redaction_failed": 1}


async def test_a_rating_meant_for_an_unrecorded_turn_does_not_land_on_the_one_before(start):
    gateway, other = await start(settle=600), await start(settle=600)
    await gateway.say(user("kept"), user="ann")
    await gateway.say(user("private"), user="bob", store=False)
    assert "not recorded" in (await other.rate(1, status=400))["detail"]
    await other.rate(1, user="ann")
    await gateway.say(user("kept"))
    await other.rate(1)


async def test_store_false_leaves_no_text(gateway):
    id = (await gateway.say(user("private"), store=False))["id"]
    assert "gateway.ignore=store" in gateway.last.headers["x-rollstream-notice"]
    await gateway.post("/responses", {"input": "private", "store": False})
    await gateway.rate(1, status=400, interaction_id=id)
    assert "private" not in await everything_logged(gateway)
    assert gateway.context.unrecorded == {"store_false": 2}


async def test_records_past_the_maximum_age_are_deleted_and_readers_go_on(
    start, gateway_recipe, log
):
    settings = {"max_age": 6, "rating_window": 2}
    await begin_run(log, gateway_recipe(**settings))
    gateway = await start(**settings)
    await gateway.say(user("ancient"))
    await gateway.rate(1)
    await gateway.trajectories()
    assert "ancient" in await everything_logged(gateway)
    async with asyncio.timeout(60):
        while "ancient" in await everything_logged(gateway):
            await asyncio.sleep(0.5)
    await gateway.say(user("recent"))
    await gateway.rate(0.5)
    await gateway.trajectories()
    everywhere = dict.fromkeys(range(2), 0)
    assert [e.record.reward async for e in log.scan(Topic.TRAJECTORIES, everywhere)] == [0.5]


async def test_a_reply_under_way_does_not_bring_a_forgotten_conversation_back(gateway):
    await gateway.say(user("secret"))
    gateway.engine.gate = asyncio.Semaphore(0)
    under_way = asyncio.create_task(gateway.say(user("secret"), assistant("ok"), user("more")))
    while len(gateway.engine.samplings) < 2:
        await asyncio.sleep(0.01)
    (conversation,) = gateway.context.store.conversations.values()
    await gateway.context.finalizer.mark(conversation, "released", reason="forgotten")
    for _ in "ok":
        gateway.engine.gate.release()
    await under_way
    assert (len(await gateway.turns()), gateway.context.unrecorded) == (1, {"forgotten": 1})
