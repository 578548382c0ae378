"""Each real client's recorded requests, played against the gateway."""

import json
import re

import aiohttp
import pytest

from rollstream.producers.gateway.gateway import trial_gateway
from rollstream.schemas.recipe import Recipe
from tests.support.clients import recordings
from tests.support.clients.catalog import CLIENTS, NODE_PACKAGES, PYTHON_PACKAGES, SECRET
from tests.support.clients.policy import CONTEXT, GuidedEngine, assert_trained
from tests.support.gateway import ADMIN
from tests.support.pages import ROOT


@pytest.mark.integration
@pytest.mark.parametrize("name", CLIENTS)
async def test_the_requests_are_served_and_trained(chat_model, name):
    client, engine = CLIENTS[name], GuidedEngine(chat_model)
    engine.begin(client.replies)
    sections = {"run": {"name": "r"}, "model": {"path": str(chat_model)}, "gateway": {}}
    recipe = Recipe.model_validate(sections | {"rollout": {"max_new_tokens": 2000}})
    async with (
        trial_gateway(recipe, engine.chat, CONTEXT, engine, ADMIN) as (turn_log, url),
        aiohttp.ClientSession(url) as http,
    ):

        async def post(path, body, headers):
            async with http.post(path, json=body, headers=headers) as answer:
                assert answer.status == 200, await answer.text()
                return await answer.text()

        place = {"task_id": "task", "group": "ticket-0", "group_size": 2, "slot": 0}
        key = json.loads(await post("/rl/start_session", place, {"x-api-key": ADMIN}))["api_key"]
        given = []
        for request in recordings.load(name):
            given += recordings.given_ids(await post(**recordings.filled_in(request, key, given)))
        await post("/rl/set_reward", {"reward": 1}, {"x-api-key": key})
        await post("/rl/end_session", {}, {"x-api-key": key})
    (record,) = (each for _, each in turn_log.written if each.type in ("trajectory", "failure"))
    assert_trained(record, engine, client)


def test_a_recording_keeps_the_shape_and_none_of_the_prose():
    schema = {"type": "string", "enum": ["a"], "description": "Theirs", "default": "/home/ann"}
    first = {"system": "Their prompt.", "tools": [{"properties": {"description": schema}}]}
    first |= {"metadata": {"user_id": json.dumps({"device": "f" * 64})}, "temperature": 0}
    history = [{"text": "Our reply"}, {"id": "call_9", "content": f"In /home/ann: {SECRET}"}]
    headers = {"Authorization": "Bearer k", "Host": "mine", "User-Agent": "a/1 (Debian)"}
    exchanges = [
        {"method": "POST", "path": "/", "headers": headers, "body": json.dumps(body)}
        | {"answer": '{"id": "call_9"}'}
        for body in (first, first | {"messages": history})
    ]
    one, two = recordings.rewritten(exchanges, ["Our reply"])
    assert one["headers"] == {"authorization": "Bearer <key>", "user-agent": "a/1"}
    schema |= {"description": "Passage 2.", "default": "Passage 3."}
    device = '{"device": "00000000-0000-0000-0000-000000000004"}'
    assert one["body"] == first | {"system": "Passage 1.", "metadata": {"user_id": device}}
    history[1] = {"id": "<given 0>", "content": f"Passage 5. {SECRET}"}
    assert two["body"] == one["body"] | {"messages": history}


def test_the_manual_gives_the_versions_that_are_run():
    page = (ROOT / "docs/guides/clients.md").read_text()
    for package, *_ in (PYTHON_PACKAGES | NODE_PACKAGES).values():
        assert re.search(r"[\d.]+$", package)[0] in page, package
