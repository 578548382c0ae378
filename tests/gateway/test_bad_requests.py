"""A bad request gets its dialect's own 4xx with the cause, or leaves a recorded drop."""

import asyncio
import json

import pytest

from rollstream.schemas.errors import RollstreamError
from tests.support.gateway import ADMIN, READ, assistant, user

CHAT = {"model": "m", "messages": [user("hi")]}
MESSAGES = CHAT | {"max_tokens": 9}
IMAGE = {"type": "image_url", "image_url": {"url": "data:"}}
NAMED = {"type": "function", "function": {"name": "write"}}
SEARCHING = {"input": "hi", "tools": [{"type": "web_search"}]}
NAMESPACE = {"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b"}]}
HOSTED = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
PREFILLED = MESSAGES | {"messages": [user("hi"), assistant("So")]}
OBJECT = {"type": "json_schema", "schema": {"type": "object"}}
REFUSED = [
    ("/v1/chat/completions", {"model": "m"}, "messages: Field required"),
    ("/v1/chat/completions", CHAT | {"messages": [{"role": "cat"}]}, "messages.0.role"),
    ("/v1/chat/completions", CHAT | {"messages": [user([IMAGE])]}, "only text"),
    ("/v1/chat/completions", CHAT | {"top_logprobs": 21}, "top_logprobs"),
    ("/v1/chat/completions", CHAT | {"continue_final_message": True}, "assistant's message"),
    ("/v1/chat/completions", CHAT | {"add_generation_prompt": False}, "continue_final_message"),
    ("/v1/completions", {"prompt": ""}, "empty"),
    ("/v1/completions", {"prompt": []}, "prompt"),
    ("/v1/completions", {"prompt": [1, 10**30]}, "vocabulary"),
    ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, "128 choices"),
    ("/v1/completions", {"prompt": "x" * 5000}, "maximum context length"),
    ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("/v1/completions", {"prompt": "a", "best_of": 2}, "best_of"),
    ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 0}, "echo"),
    ("/v1/chat/completions", CHAT | {"logit_bias": {"1": 5}}, "logit_bias"),
    ("/v1/chat/completions", CHAT | {"temperture": 1}, "temperture"),
    ("/v1/chat/completions", CHAT | {"temperature": -1}, "temperature"),
    ("/v1/chat/completions", CHAT | {"n": 1000}, "n: "),
    ("/v1/chat/completions", CHAT | {"max_tokens": 0}, "max_tokens"),
    ("/v1/chat/completions", CHAT | {"tool_choice": "required"}, "needs tools"),
    ("/v1/chat/completions", CHAT | {"tools": [{"function": READ}], "tool_choice": NAMED}, "write"),
    ("/v1/chat/completions", CHAT | {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set"),
    ("/v1/chat/completions", CHAT | {"guided_json": {"type": "object"}}, "guided_json"),
    ("/v1/chat/completions", CHAT | {"repetition_penalty": 1.1}, "repetition_penalty"),
    ("/v1/chat/completions", CHAT | {"audio": {"voice": "ash"}}, "audio"),
    ("/v1/chat/completions", CHAT | {"maxTokens": 5}, "did you mean max_tokens"),
    ("/v1/chat/completions", CHAT | {"system": "Be brief."}, "system"),
    ("/v1/responses", SEARCHING | {"tool_choice": {"type": "web_search"}}, "web_search"),
    ("/v1/responses", SEARCHING | {"tool_choice": "required"}, "web_search"),
    ("/v1/responses", {"input": "hi", "tools": [{"type": "computer"}]}, "computer"),
    ("/v1/responses", {"input": "hi", "tools": [{"name": "a__b"}, NAMESPACE]}, "two tools"),
    ("/v1/responses", {"input": "hi", "background": True}, "background"),
    ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
    ("/v1/responses", {"input": []}, "no message"),
    ("/v1/messages", MESSAGES | {"messages": [user([{"type": "image"}])]}, "only text"),
    ("/v1/messages", PREFILLED | {"output_format": OBJECT}, "prefilled"),
    ("/v1/messages", MESSAGES | HOSTED | {"tool_choice": {"type": "any"}}, "hosted"),
    ("/v1/messages/count_tokens", {"messages": 1}, "messages"),
]


def assert_shape(path, answer, cause):
    assert cause in answer["error"]["message"], answer
    assert answer["error"]["type"] in ("invalid_request_error", "not_found_error")
    if "messages" in path:
        assert (answer["type"], answer["error"].keys()) == ("error", {"type", "message"})
    else:
        assert answer["error"].keys() == {"message", "type", "param", "code"}


async def test_what_cannot_be_honoured_is_refused_by_name(gateway):
    for path, body, cause in REFUSED:
        assert_shape(path, await gateway.post(path, body, status=400), cause)
    assert not await gateway.turns()


async def test_a_body_that_is_not_json(gateway):
    nested = b'{"a":' + b"[" * 100 + b"]" * 100 + b"}"
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
        for data, cause in (
            (b"{", "JSON"),
            (b"\xff", "JSON"),
            (b"[]", "object"),
            (nested, "nested"),
        ):
            assert_shape(path, await gateway.post(path, data=data, status=400), cause)
        assert_shape(path, await gateway.post(f"{path}/x", CHAT, status=404), "Not Found")
    await gateway.post("/responses", data=b"x", status=400, headers={"content-encoding": "gzip"})


async def test_a_parameter_that_changes_nothing_is_named_and_one_can_be_ignored_by_name(start):
    gateway = await start(ignore=["logit_bias", "store", "web_search"])
    await gateway.post("/responses", {"input": "hi", "tools": [{"type": "web_search"}]})
    await gateway.say(
        user("hi"), service_tier="flex", logit_bias={"1": 5}, store=False, logprobs=False
    )
    assert gateway.last.headers["x-rollstream-notice"] == "service_tier has no effect here"
    assert len(await gateway.turns()) == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_hangs_up_leaves_a_drop_and_no_turn(gateway, stream):
    gateway.engine.gate = asyncio.Semaphore(0)
    request = asyncio.create_task(gateway.say(user("hi"), stream=stream))
    while not gateway.engine.samplings:
        await asyncio.sleep(0.01)
    request.cancel()
    (drop,) = await gateway.drops()
    assert (drop.reason, drop.scope) == ("client_gone", "record")
    assert not await gateway.turns()


async def test_an_engine_that_fails_in_mid_stream_is_an_error_in_each_sdk(gateway):
    async def generate(prompt, sampling, watch):
        watch(70)
        await asyncio.sleep(0.05)
        raise RollstreamError("out of memory")

    gateway.engine.generate = generate
    assert "out of memory" in (await gateway.say(user("hi"), status=503))["error"]["message"]
    for opening in (
        gateway.openai().chat.completions.create(**CHAT, stream=True),
        gateway.openai().responses.create(model="m", input="hi", stream=True),
        gateway.anthropic().messages.create(**MESSAGES, stream=True),
    ):
        events = await opening
        with pytest.raises(Exception, match="out of memory"):
            _ = [event async for event in events]
    assert {drop.reason for drop in await gateway.drops(4)} == {"engine_failed"}


CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
PARTS = [{"type": "text", "text": "hi"}]
SAMPLING = {
    "model": "m",
    "temperature": 1,
    "top_p": 1,
    "stream": False,
    "metadata": {"session_id": "s"},
}
WHOLE = {
    "/chat/completions": SAMPLING
    | {
        "messages": [
            user(PARTS),
            assistant(None, tool_calls=[CALL]),
            {"role": "tool", "content": "1"},
        ],
        "tools": [{"type": "function", "function": READ}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        "chat_template_kwargs": {"enable_thinking": False},
        "stop": ["x"],
        "n": 2,
        "seed": 1,
        "user": "u",
    },
    "/responses": SAMPLING
    | {
        "input": [
            user(PARTS),
            {"type": "function_call", "call_id": "c", "name": "read", "arguments": {"a": 1}},
        ],
        "tools": [{"type": "function", **READ}, NAMESPACE],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "read"}]},
        "text": {"format": {"type": "json_object"}},
        "conversation": {"id": "c"},
        "instructions": "x",
    },
    "/v1/messages": SAMPLING
    | {
        "system": PARTS,
        "messages": [
            assistant([{"type": "tool_use", "id": "c", "name": "read", "input": {"a": 1}}]),
            user([{"type": "tool_result", "tool_use_id": "c", "content": PARTS}]),
        ],
        "tools": [{"name": "read", "input_schema": READ["parameters"]}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled"},
        "metadata": {"user_id": "u"},
    },
    "/completions": {"prompt": ["hi", [1]], "logprobs": 0, "echo": False},
    "/rl/set_reward": {"reward": 1, "interaction_id": None, "user": None, "reward_parts": {"a": 1}},
    "/rl/start_session": {"task_id": "t", "api_key": "k", "group": "g", "group_size": 2, "slot": 0},
}
ODD = [
    None,
    True,
    0,
    -1,
    10**30,
    1.5,
    float("nan"),
    "",
    "\0\ufdd0",
    "x" * 2000,
    [],
    [None],
    {},
    {"a": {}},
]


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


async def test_no_odd_value_anywhere_makes_a_500(gateway):
    async def attempt(path, place, value):
        parent = body = json.loads(json.dumps(WHOLE[path]))
        for key in place[:-1]:
            parent = parent[key]
        parent[place[-1]] = value
        headers = {"authorization": f"Bearer {ADMIN if 'session' in path else gateway.key}"}
        async with gateway.http.post(gateway.url + path, json=body, headers=headers) as answer:
            assert answer.status < 500, (path, place, value)
            await answer.read()
            return answer.status

    for path, body in WHOLE.items():
        await gateway.post(path, body, ADMIN if "session" in path else None)
        statuses = set()
        for place in places(body):
            statuses.update(await asyncio.gather(*(attempt(path, place, value) for value in ODD)))
        assert 200 in statuses
        assert statuses & {400, 422}
    await gateway.context.turn_log.sync()
    assert len(await gateway.turns()) == len(gateway.context.store.by_turn)
