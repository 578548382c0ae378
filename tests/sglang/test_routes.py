"""Recording experts through a stand-in server, whatever becomes of the reply."""

import asyncio

import numpy as np
import pytest

from rollstream.engines import InputError, Sampling
from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import open_session
from rollstream.engines.servers.reply import ROUTES_FLAG
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.identity import examine
from rollstream.runtime import sglang_role
from rollstream.schemas.errors import RunFailed
from tests.support.architectures import write_model
from tests.support.records import recipe
from tests.support.sglang import ABLE, ROUTING, RUN, Stub, engine_on, ids, spans_of, until

PROMPT, SAMPLING = ids(10, 11, 12), Sampling(5, routes=True)
UNKNOWN = [-1] * 4


def rows_of(reply):
    parts = [reply.prompt_experts, *(segment.experts for segment in reply.segments)]
    lengths = [len(PROMPT), *(len(segment.tokens) for segment in reply.segments)]
    assert [(each.dtype, each.shape) for each in parts] == [(np.int16, (4 * n,)) for n in lengths]
    return np.concatenate(parts).reshape(-1, 4).tolist()


def rows(start, stop, first=0):
    """For those tokens."""
    return [[-1, -1, first, first + token] for token in range(start, stop)]


@pytest.mark.parametrize("watch", [None, lambda _: False, lambda token: token == 17])
async def test_each_token_gets_the_sorted_route_of_the_position_before_it(watch):
    async with engine_on(server := Stub(), able=ROUTING) as engine:
        reply = await engine.generate(PROMPT, SAMPLING, watch)
        assert len(server.requests) == 1
        plain = await engine.generate(PROMPT, Sampling(2))
    assert rows_of(reply) == [UNKNOWN, *rows(1, 8)]
    assert plain.prompt_experts is plain.segments[0].experts is None
    assert "return_routed_experts" not in server.requests[1]


async def test_a_reply_that_is_aborted_and_spans_versions_keeps_the_routes_it_had():
    async with engine_on(server := Stub(), able=ROUTING) as engine:
        server.abort_after = 3

        def watch(token):
            if token == 15:
                server.label, server.first_expert = f"{RUN}/1", 100

        reply = await engine.generate(PROMPT, SAMPLING, watch)
    assert spans_of(reply) == [(0, 3), (1, 2)]
    assert rows_of(reply) == [UNKNOWN, *rows(1, 6), *rows(6, 8, 100)]


async def test_the_server_that_takes_a_reply_over_gives_the_routes_that_were_lost():
    servers, seen = [Stub(), Stub()], []
    async with engine_on(*servers, able=ROUTING) as engine:
        for server in servers:
            server.hold_after = 2
        task = asyncio.create_task(engine.generate(PROMPT, SAMPLING, seen.append))
        await until(lambda: len(seen) == 2)
        spare, busy = sorted(servers, key=lambda each: len(each.requests))
        spare.hold_after, spare.first_expert = None, 100
        await busy.stop()
        assert rows_of(await task) == [UNKNOWN, *rows(1, 8, 100)]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_reply_that_its_watch_stops_asks_for_its_routes_and_does_without_them(fails):
    async with engine_on(server := Stub(), able=ROUTING) as engine:
        server.hold_after = 2

        def watch(token):
            server.canned |= {"/generate": (500, "text/plain", "broken")} if fails else {}
            return token == 14

        reply = await engine.generate(PROMPT, SAMPLING, watch)
    assert (reply.finish, spans_of(reply)) == ("stop", [(0, 2)])
    assert [each["input_ids"] for each in server.requests] == [[10, 11, 12], [10, 11, 12, 13]]
    assert rows_of(reply) == ([UNKNOWN] * 5 if fails else [UNKNOWN, *rows(1, 5)])


async def test_routes_of_another_shape_or_none_at_all_are_an_error():
    deeper = Capabilities(**vars(ROUTING) | {"route_layers": 3})
    for able, error, words in [(deeper, RunFailed, "do not fit"), (ABLE, InputError, ROUTES_FLAG)]:
        async with engine_on(Stub(), able=able) as engine:
            with pytest.raises(error, match=words):
                await engine.generate(PROMPT, SAMPLING)


async def test_a_server_must_have_been_started_to_record_experts(tmp_path, tiny_model):
    moe = write_model(tmp_path / "moe", "qwen3_moe", num_hidden_layers=3)
    server = await Stub("default", moe).start()
    async with open_session() as session:
        api = SGLangApi(session, server.url)
        with pytest.raises(InputError, match=ROUTES_FLAG):
            await examine(api, moe, routes=True)
        server.info["enable_return_routed_experts"] = True
        able = await examine(api, moe, routes=True)
        server.info["model_path"] = str(tiny_model)
        with pytest.raises(InputError, match="needs a mixture of experts"):
            await examine(api, tiny_model, routes=True)
    await server.stop()
    assert (able.route_layers, able.route_experts) == (3, 2)
    assert Capabilities.announced(able.announce(server.url, 0, "sglang"), "sglang") == able


def test_an_incomplete_announcement_is_ignored():
    metric = ABLE.announce("url", 0, "sglang")
    values = {name: value for name, value in metric.values.items() if "route" not in name}
    assert Capabilities.announced(metric.model_copy(update={"values": values}), "sglang") is None


@pytest.mark.parametrize("replay", [False, True])
def test_our_own_server_gets_the_flag(tiny_model, tmp_path, monkeypatch, replay):
    monkeypatch.setattr(sglang_role, "server_python", lambda _: tmp_path / "bin" / "python")
    settings = recipe(moe={"routing_replay": replay})
    command, _ = sglang_role.server_command(settings, tiny_model, "127.0.0.1", 1, tmp_path)
    assert (ROUTES_FLAG in command) == replay
