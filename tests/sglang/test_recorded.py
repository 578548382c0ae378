"""The client against what real SGLang has answered."""

import json
import math
import re

import pytest

from rollstream.engines import InputError, Sampling
from rollstream.engines.servers.client import KeyRefused, ServerRefused, open_session
from rollstream.engines.sglang.api import SGLangApi
from rollstream.text.model_files import ModelFacts
from tests.support.record_sglang import CASES, FACTS, PROMPT, RECORDED
from tests.support.sglang import Stub, engine_on, spans_of, tokens_of

SMOL = ModelFacts(49_152, 8192, frozenset({2}))


def recorded(name):
    return json.loads(RECORDED.read_text())[name]


async def play(answer, sampling, streamed, facts=FACTS):
    server, seen = Stub(), []
    server.canned["/generate"] = answer
    async with engine_on(server, facts=facts) as engine:
        reply = await engine.generate(PROMPT, sampling, seen.append if streamed else None)
    assert seen == tokens_of(reply) * streamed
    return reply, server.requests


@pytest.mark.parametrize(
    ("name", "finish"), [("sampled", "length"), ("streamed", "length"), ("stopped", "stop")]
)
async def test_the_request_is_the_recorded_one_and_its_reply_is_read_whole(name, finish):
    exchange, (sampling, streamed) = recorded(name), CASES[name]
    reply, requests = await play(exchange["answer"], sampling, streamed)
    assert requests == [exchange["request"]]
    pairs = re.findall(r"\[(-?[\d.e-]+),(\d+),null\]", exchange["answer"][2])
    (segment,) = reply.segments
    assert segment.tokens.tolist() == [int(token) for _, token in pairs]
    assert segment.logprobs.tolist() == pytest.approx([float(logprob) for logprob, _ in pairs])
    assert (segment.version, segment.temperature) == (0, sampling.temperature)
    assert (reply.finish, segment.tokens[-1] in FACTS.end_tokens) == (finish, finish == "stop")


@pytest.mark.parametrize("name", ["bad grammar", "bad grammar, streamed"])
async def test_a_refusal_is_the_callers_fault_and_is_not_tried_again(name):
    with pytest.raises(InputError, match="grammar"):
        await play(recorded(name)["answer"], *CASES[name])


async def test_a_token_without_a_number_is_kept_for_the_masks_to_set_aside():
    status, kind, text = recorded("sampled")["answer"]
    text = re.sub(r"\[\[-[\d.e-]+,", "[[null,", text, count=1)
    reply, _ = await play((status, kind, text), *CASES["sampled"])
    assert [math.isnan(each) for each in reply.segments[0].logprobs] == [True] + [False] * 4


async def test_a_wrong_admin_key_is_named(tmp_path):
    server = await Stub().start()
    server.canned["/pause_generation"] = recorded("wrong key")["answer"]
    async with open_session() as session:
        with pytest.raises(KeyRefused, match="set SGLANG_ADMIN_API_KEY"):
            await SGLangApi(session, server.url).update(tmp_path, "run/1", 5)
    await server.stop()


@pytest.fixture
def capture(shared):
    """Of the 135M model on a server with default flags, relabelled as this run's versions."""

    def answer(name, number=0):
        path = shared(f"sglang-cpu/captures/{name}.json")
        reply = json.loads(path.read_text())["exchanges"][number]["reply"]
        body = reply["body"]
        text = json.dumps(body)
        if isinstance(body, list):
            text = "".join(f"data: {e if e == '[DONE]' else json.dumps(e)}\n\n" for e in body)
        text = re.sub(r'(version": ")(\d+)', r"\1run/\2", text).replace('"default"', '"run/0"')
        return reply["status"], reply["content_type"], text

    return answer


async def test_a_cumulative_stream_gives_each_token_once(capture):
    reply, _ = await play(capture("10-stream"), Sampling(3), True, facts=SMOL)
    assert tokens_of(reply) == [1805, 4166, 3365]
    assert reply.segments[0].logprobs.tolist() == pytest.approx([-1.560198, -1.460997, -0.065432])


async def test_a_reply_across_an_update_has_a_segment_for_each_version(capture):
    reply, _ = await play(capture("15-update-retract"), Sampling(24), False, facts=SMOL)
    assert spans_of(reply) == [(2, 11), (3, 13)]


async def test_an_abort_is_not_taken_for_the_end(capture):
    reply, requests = await play(capture("18-abort"), Sampling(12), False, facts=SMOL)
    assert [len(each["input_ids"]) - len(PROMPT) for each in requests] == [0, 6]
    assert (len(tokens_of(reply)), reply.finish) == (12, "length")


@pytest.mark.parametrize("number", [0, 1, 2])
async def test_each_form_of_error_keeps_the_servers_words(capture, number):
    with pytest.raises(InputError, match="maximum context length"):
        await play(capture("19-error-length", number), Sampling(3), number == 2, facts=SMOL)


async def test_after_a_failed_update_the_server_is_told_to_go_on(capture, tmp_path):
    server = await Stub().start()
    async with open_session() as session:
        await (api := SGLangApi(session, server.url)).update(tmp_path, "run/0", 5)
        server.canned["/update_weights_from_disk"] = capture("21-error-checkpoint", 1)
        with pytest.raises(ServerRefused, match="incomplete metadata"):
            await api.update(tmp_path, "run/1", 5)
    await server.stop()
    assert server.calls[-1][0] == "/continue_generation"
