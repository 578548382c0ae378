"""A turn that teaches nothing is announced, and its rollout's drop names the cause."""

from dataclasses import replace

import pytest

from rollstream.consumers.grouper.group import as_failure
from tests.support.episodes import provider
from tests.support.gateway import in_memory, user

SCHEMA = {"response_format": {"type": "json_object"}}
SGLANG = {"rollout": {"engine": "sglang"}}


async def cause_of(gateway, **fields):
    """The detail of the drop, which is also the one notice."""
    key = (await gateway.start_session(group="mine", group_size=2))["api_key"]
    for text in ("one", "two"):
        await gateway.say(user(text), key=key, **fields)
    failure = as_failure(await gateway.finish(key))
    assert failure.reason == "nothing_sampled"
    assert await gateway.notices() == [failure.detail]
    return failure.detail


@pytest.mark.parametrize(
    ("sections", "fields", "reply", "setting"),
    [
        ({}, {"temperature": 0}, {}, "gateway.temperature"),
        ({}, {"store": False}, {}, "gateway.ignore=store"),
        ({}, SCHEMA, {"logprobs": None, "forced": True}, "every token is forced"),
        (SGLANG, {"presence_penalty": 1}, {"logprobs": None}, "presence_penalty"),
        (SGLANG, {"top_k": 1, "temperature": 0.5}, {"logprobs": None}, "top_k 1"),
        ({"rollout": {"engine": "/a/mine.py:make"}}, SCHEMA, {"logprobs": None}, "(mine.py:make)"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_the_drop_names_the_setting(chat_model, sections, fields, reply, setting, stream):
    async with in_memory(chat_model, **sections) as gateway:
        generate = gateway.engine.generate

        async def changed(*arguments):
            made = await generate(*arguments)
            return replace(made, segments=[s.model_copy(update=reply) for s in made.segments])

        gateway.engine.generate = changed
        assert setting in await cause_of(gateway, stream=stream, **fields)


async def test_a_redacted_reply_names_the_hook(chat_model, tmp_path):
    (tmp_path / "hook.py").write_text("def redact(text):\n    return text.replace('ok', '*')")
    async with in_memory(chat_model, gateway={"redact": f"{tmp_path}/hook.py:redact"}) as gateway:
        assert "gateway.redact" in await cause_of(gateway)


async def test_a_forwarded_reply_names_the_share(chat_model, monkeypatch):
    from aiohttp import web

    monkeypatch.setenv("PROVIDER_KEY", "k")
    choice = {"index": 0, "message": {"content": "a"}, "finish_reason": "stop"}
    async with (
        provider(lambda _: web.json_response({"id": "a", "choices": [choice]})) as (url, _),
        in_memory(chat_model, gateway={"forward": {"url": url, "key_env": "PROVIDER_KEY"}}) as g,
    ):
        assert "gateway.forward.policy_share" in await cause_of(g)


async def test_an_agent_that_made_no_call_is_asked_about_its_cache(chat_model):
    async with in_memory(chat_model) as gateway:
        assert "response cache" in (await gateway.finish(await gateway.start_task())).detail


async def test_a_rating_of_greedy_turns_is_warned_also_after_trained_ones(chat_model):
    async with in_memory(chat_model) as gateway:
        named = {"metadata": {"conversation_id": "c"}}
        await gateway.say(user("one"), **named)
        first = await gateway.rate(1)
        assert "notice" not in first
        conversation = gateway.context.store.conversations[first["conversation_id"]]
        await gateway.context.finalizer.attend(conversation)
        assert conversation.closed_turns == 1
        await gateway.say(user("two"), temperature=0, **named)
        assert "gateway.temperature" in (await gateway.rate(1))["notice"]
