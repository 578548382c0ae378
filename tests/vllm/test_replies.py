"""The engine and the follower's calls, on replies that real vLLM gave."""

import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest

from rollstream.engines import InputError, Sampling
from rollstream.engines.servers.client import (
    ServerDown,
    ServerRefused,
    ServerStateError,
    open_session,
)
from rollstream.engines.vllm.api import UNSOUND, VllmApi
from tests.support.sglang import ABLE, ROUTING, RUN, Stub, spans_of, tokens_of
from tests.support.vllm import CASES, PROMPT, RECORDED, body_for, engine_at

GENERATE = VllmApi.generate_path
EXCHANGES = json.loads(RECORDED.read_text())
INFO = {
    "overrides": {},
    "max_model_len": 512,
    "logprobs_mode": "raw_logprobs",
    "grammar_backend": "guidance",
    "reasoning_parser": "",
    "speculative": False,
    "data_parallel": 1,
    "routes": False,
    "fault": None,
}


def as_json(answer):
    return 200, "application/json", json.dumps(answer)


def sampled(**changes):
    answer = json.loads(EXCHANGES["sampled"]["answer"][2])
    answer["choices"][0] |= changes
    return answer


@pytest.fixture
async def server():
    stub = await Stub().start()
    yield stub
    await stub.stop()


@pytest.fixture
async def api(server):
    async with open_session() as session:
        yield VllmApi(session, server.url)


async def generate(server, answer, sampling, watch=None, able=ABLE):
    server.canned[GENERATE] = answer
    async with engine_at(server.url, able) as engine:
        return await engine.generate(PROMPT, sampling, watch)


@pytest.mark.parametrize("name", CASES)
async def test_requests_are_those_that_the_real_server_was_sent(api, name):
    assert body_for(api, *CASES[name]) == EXCHANGES[name]["request"]


async def test_a_reply_has_a_segment_for_each_version(server):
    spans = [{"version": f"{RUN}/{v}", "start": a, "end": b} for v, a, b in ((0, 0, 2), (1, 2, 5))]
    (choice,) = (answer := sampled(weight_versions=spans))["choices"]
    reply = await generate(server, as_json(answer), CASES["sampled"][0])
    assert (tokens_of(reply), spans_of(reply)) == (choice["token_ids"], [(0, 2), (1, 3)])
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert np.concatenate([each.logprobs for each in reply.segments]).tolist() == logprobs


async def test_a_watch_sees_the_likeliest_tokens_and_ends_the_request(server):
    seen = []
    answer, (sampling, _) = EXCHANGES["streamed"]["answer"], CASES["streamed"]
    reply = await generate(server, answer, sampling, lambda t: seen.append(t) or len(seen) == 2)
    assert (tokens_of(reply), spans_of(reply), reply.finish) == (seen, [(0, 2)], "stop")
    first = json.loads(answer[2].splitlines()[0].removeprefix("data: "))
    listed = first["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    by_rank = {each["rank"]: (each["token_id"], each["logprob"]) for each in listed}
    assert seen[0].top == (by_rank[1], by_rank[2])
    assert server.calls[-1] == ("/abort_requests", {"request_ids": [first["request_id"]]})


@pytest.mark.parametrize("name", ["bad grammar", "bad grammar, streamed"])
async def test_a_bad_grammar_is_the_callers_fault(server, name):
    sampling, streamed = CASES[name]
    with pytest.raises(InputError, match="Grammar error"):
        await generate(server, EXCHANGES[name]["answer"], sampling, bool if streamed else None)


@pytest.mark.parametrize("temperature", [0.001, 2.5])
async def test_a_temperature_that_vllm_would_change_is_refused(api, temperature):
    with pytest.raises(InputError, match=r"temperatures from 0.01 to 2"):
        body_for(api, Sampling(4, temperature), False)


async def test_routes_are_read_as_vllm_writes_them(server):
    positions = len(PROMPT) + 4
    np.save(file := io.BytesIO(), np.array([[[0, 0], [p + 1, 0]] for p in range(positions)], "u1"))
    answer = sampled(routed_experts=base64.b64encode(file.getvalue()).decode())
    sampling = replace(CASES["sampled"][0], routes=True)
    reply = await generate(server, as_json(answer), sampling, able=ROUTING)
    rows = np.concatenate([reply.prompt_experts, reply.segments[0].experts]).reshape(-1, 4)
    assert rows.tolist() == [[-1] * 4, *([-1, -1, 0, p + 1] for p in range(positions))]


async def test_scores_are_those_of_the_prompts_own_tokens(server, api):
    server.canned[GENERATE] = answer = EXCHANGES["scored"]["answer"]
    logprobs, label = await api.score(PROMPT, 3)
    entries = json.loads(answer[2])["prompt_logprobs"]
    assert logprobs.tolist() == [entries[n][str(PROMPT[n])]["logprob"] for n in (4, 5)]
    assert (label, server.calls[0][1]) == (f"{RUN}/0", EXCHANGES["scored"]["request"])


async def test_a_missing_adapter_is_an_outage_and_a_missing_route_is_not(server, api):
    server.canned[GENERATE] = EXCHANGES["no such adapter"]["answer"]
    with pytest.raises(ServerDown, match="does not exist"):
        await api.complete({"token_ids": [1]})
    server.canned["/rollstream_health"] = (404, "application/json", '{"detail":"Not Found"}')
    with pytest.raises(ServerRefused, match=r"--middleware rollstream_guard.KeyGuard"):
        await api.require_ready()


@pytest.mark.parametrize("fault", [None, "its lm_head computes with other weights"])
async def test_a_server_has_a_versions_label_only_once_every_rank_has_taken_it(
    server, api, tmp_path, fault
):
    server.canned["/collective_rpc"] = as_json({"results": [{"fault": None}, {"fault": fault}]})
    steps = ["/pause", "/update_weight_version", "/collective_rpc"]
    if fault:
        with pytest.raises(ServerStateError, match=f"has not taken {RUN}/1 .*{fault}"):
            await api.update(tmp_path, f"{RUN}/1", 5)
        expected = UNSOUND, [*steps, "/abort_requests"]
    else:
        await api.update(tmp_path, f"{RUN}/1", 5)
        expected = f"{RUN}/1", [*steps, "/update_weight_version", "/resume"]
    assert (server.label, [path for path, _ in server.calls]) == expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"logprobs_mode": "processed_logprobs"}, "without --logprobs-mode"),
        ({"speculative": True}, "without --speculative-config"),
        ({"data_parallel": 2}, "vllm.servers"),
        ({"overrides": {"hidden_size": 8}}, "has another model"),
        ({}, "does not take log-probs after the temperature"),  # it answers both probes alike
    ],
)
async def test_a_server_that_cannot_keep_the_contract_is_refused(
    server, api, tiny_model, changes, words
):
    paths = {"model": str(tiny_model), "tokenizer": str(tiny_model)}
    server.canned["/collective_rpc"] = as_json({"results": [INFO | paths | changes]})
    first = EXCHANGES["streamed"]["answer"][2].splitlines()[0]
    server.canned[GENERATE] = (200, "application/json", first.removeprefix("data: "))
    with pytest.raises(InputError, match=words):
        await api.examine(tiny_model)
