"""Keys, what one key may know of another's conversations, and the limits."""

import asyncio
import stat

import anthropic
import openai
import pytest

from rollstream.log.control import portable
from rollstream.log.topics import Topic
from rollstream.producers.gateway.keys import ADMIN_KEY_VARIABLE, admin_key, store_admin_key
from rollstream.schemas import wire
from tests.support.gateway import ADMIN, assistant, user
from tests.support.kafka import records
from tests.support.records import recipe

pytestmark = pytest.mark.integration


def test_the_admin_key_is_made_once_and_only_its_owner_can_read_it(tmp_path, monkeypatch):
    monkeypatch.delenv(ADMIN_KEY_VARIABLE, raising=False)
    plain = recipe(run={"name": "a", "dir": tmp_path}, gateway={})
    assert len(key := admin_key(plain)) > 40
    assert admin_key(plain) == key
    assert stat.S_IMODE((tmp_path / "admin.key").stat().st_mode) == 0o600
    given = recipe(run={"name": "a", "dir": tmp_path}, gateway={"admin_key": "secret"})
    assert stat.S_IMODE(store_admin_key(given).stat().st_mode) == 0o600
    assert admin_key(plain) == "secret"
    assert "secret" not in f"{portable(given)} {given.model_dump_json()} {given!r}"
    assert plain.gateway.host == "127.0.0.1"


async def test_no_topic_holds_a_key(gateway):
    session = (await gateway.start_session())["api_key"]
    for key in (session, gateway.key):
        await gateway.say(user("hi"), key=key)
        await gateway.rate(1, key)
    await gateway.post("/rl/end_session", key=session)
    await gateway.trajectories(2)
    logged = str([wire.to_json(r) for topic in Topic for r in await records(gateway.log, topic)])
    assert "digest" in logged
    assert not [key for key in (session, gateway.key, ADMIN) if key in logged]


async def test_a_revoked_key_stops_working_on_every_gateway(start):
    one, other = await start(), await start()
    key = (await one.post("/rl/create_key", {"name": "bot"}, ADMIN))["api_key"]
    await one.post("/rl/create_key", {"name": "bot"}, ADMIN, 409)
    await one.post("/rl/create_key", {"name": "more"}, key, 401)
    await other.say(user("hi"), key=key)
    await one.post("/rl/revoke_key", {"name": "bot"}, ADMIN)
    with pytest.raises(openai.AuthenticationError, match="revoked"):
        await other.openai(key).models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await other.anthropic(key).messages.create(model="m", max_tokens=1, messages=[user("hi")])
    await other.rate(1, key, 401)
    assert (await other.start_session(api_key=key))["api_key"] != key


async def test_one_key_cannot_read_rate_or_join_anothers_conversation(gateway):
    stranger = await gateway.new_key("stranger")
    id = (await gateway.post("/responses", {"input": "secret", "conversation": "c"}))["id"]
    await gateway.say(user("secret"))
    own = (await gateway.post("/rl/transcript", {"interaction_id": id}))["conversation_id"]
    for target in ({}, {"interaction_id": id}, {"conversation_id": "c"}, {"conversation_id": own}):
        await gateway.rate(1, stranger, 400, **target)
        await gateway.post("/rl/transcript", target, stranger, 400)
    await gateway.post("/responses", {"input": "and?", "previous_response_id": id}, stranger, 400)
    await gateway.post("/responses", {"input": "and?", "conversation": "c"}, stranger)
    assert "secret" not in gateway.prompt()
    await gateway.say(user("secret"), assistant("ok"), user("and?"), key=stranger)
    assert len({turn.conversation for turn in await gateway.turns()}) == 4
    assert "several" in (await gateway.rate(1, ADMIN, 400, conversation_id="c"))["detail"]


async def test_a_response_is_continued_only_by_its_own_user(gateway):
    async def say(status=200, **fields):
        return await gateway.post("/responses", {"input": "secret"} | fields, status=status)

    anns, nobodys = (await say(user="ann"))["id"], (await say())["id"]
    for previous in (anns, nobodys):
        for bob in ({"user": "bob"}, {"safety_identifier": "bob"}):
            refusal = await say(400, previous_response_id=previous, **bob)
            assert refusal["error"]["code"] == "previous_response_not_found"
    unnamed = (await say(previous_response_id=anns))["id"]
    await say(400, previous_response_id=unnamed, user="bob")
    await say(previous_response_id=unnamed, user="ann")
    assert gateway.prompt().count("secret") == 3
    assert [turn.user for turn in await gateway.turns()] == ["ann", None, "ann", "ann"]


async def test_health_tells_of_the_run_only_with_a_key(gateway):
    async def told(key):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        async with gateway.http.get(f"{gateway.url}/health", headers=headers) as answer:
            return set(await answer.json()) - {"status", "workers", "gateway"}

    assert await told(None) == await told("wrong") == set()
    assert (
        await told(await gateway.new_key("new")) == await told(ADMIN) == {"version", "unrecorded"}
    )


async def test_a_body_over_the_limit_is_refused_also_in_chunks(start):
    gateway = await start(max_body_mb=0.01)

    async def chunks():
        for _ in range(20):
            yield b" " * 1000

    for data in (b" " * 20_000, chunks()):
        error = (await gateway.post("/v1/messages", data=data, status=413))["error"]
        assert (error["type"], "max_body_mb" in error["message"]) == ("request_too_large", True)


async def test_requests_over_the_limit_are_told_to_come_back(start):
    gateway = await start(max_concurrent=2)
    gateway.engine.gate = asyncio.Semaphore(0)
    running = [asyncio.create_task(gateway.say(user("hi"))) for _ in range(2)]
    while len(gateway.engine.samplings) < 2:
        await asyncio.sleep(0.01)
    with pytest.raises(openai.RateLimitError, match="max_concurrent"):
        await gateway.openai().chat.completions.create(model="m", messages=[user("hi")])
    gateway.engine.gate._value = 99
    gateway.engine.gate.release()
    await asyncio.gather(*running)
    await gateway.say(user("hi"))


async def test_a_malformed_header_does_not_put_its_key_in_the_log(gateway, caplog):
    reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
    writer.write(
        f"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer {gateway.key}\r\r\n\r\n".encode()
    )
    assert b" 400 " in await reader.read()
    writer.close()
    assert gateway.key not in caplog.text
