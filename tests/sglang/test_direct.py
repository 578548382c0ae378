"""Versions from the trainer's memory, and from files whenever that fails, on a real broker."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch

from rollstream.engines import Sampling
from rollstream.engines.servers import direct, weight_sync
from rollstream.engines.servers.client import ServerStateError, open_session
from rollstream.engines.servers.collective import shares_loopback
from rollstream.engines.servers.labels import UNSOUND
from rollstream.engines.servers.staging import Staging
from rollstream.engines.sglang import api as sglang_api
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.model.loading import load_model, named_weights
from rollstream.store.tensors import checksum, write_tensors
from tests.support.kafka import running, wait_for_records
from tests.support.sglang import Stub, engine_on, ids, spans_of, until
from tests.support.sglang_weights import UPDATE, noticed, publish
from tests.support.shares import ReceivingStub, serving_ranks, stop


@pytest.fixture
async def server(tiny_model):
    stub = await ReceivingStub("default", tiny_model).start()
    yield stub
    await stub.stop()


@pytest.fixture
def following(log, make_recipe, server, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_sync, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(sglang_api, "BUCKET_BYTES", 20_000)
    monkeypatch.setattr(direct, "shares_loopback", lambda *_: True)
    base = named_weights(load_model(tiny_model, torch.device("cpu"), torch.float32))

    def version(ranks, number, *, files=True):
        tensors = {name: each.detach() + number for name, each in base.items()}
        if files:
            write_tensors(tmp_path / f"v{number}", tensors)
        return ranks.keep(number, tensors, tmp_path)

    async def way_of(number):
        def found(metrics):
            return [m for m in metrics if m.name == "update" and m.values["version"] == number]

        (metric,) = found(await wait_for_records(log, Topic.METRICS, found))
        assert server.label == f"{log.name}/{number}"
        return "memory" if metric.values["direct"] else "files"

    @asynccontextmanager
    async def follow():
        await begin_run(log, recipe := make_recipe(rollout={"engine": "sglang"}))
        async with open_session() as session:
            api = sglang_api.SGLangApi(session, server.url)
            sync = weight_sync.WeightSync(
                recipe, log, api, tiny_model, Staging(tiny_model, tmp_path / "staged")
            )
            with serving_ranks() as ranks:
                async with running(sync.run()):
                    assert await way_of(0) == "files"
                    yield SimpleNamespace(
                        ranks=ranks, way_of=way_of, version=lambda n, **k: version(ranks, n, **k)
                    )

    return follow


async def test_a_version_needs_no_files_unless_the_ranks_do_not_give_it(
    log, server, following, monkeypatch
):
    async with following() as run:
        await publish(log, first := run.version(1, files=False))
        assert await run.way_of(1) == "memory"
        assert checksum(server.received) == first["checksum"]
        flushes = [body["flush_cache"] for _, body in server.calls if "names" in body]
        assert len(flushes) > 2 and flushes[-1]

        before, second = len(server.calls), run.version(2)
        run.ranks.servers[1]._shares[-1][1].popitem()
        await publish(log, second)
        assert await run.way_of(2) == "files"
        assert [path for path, _ in server.calls[before:]] == UPDATE

        with monkeypatch.context() as patch:
            patch.setattr(direct, "spare_memory", lambda: 250)
            await publish(log, run.version(3))
            assert await run.way_of(3) == "files"
        await publish(log, run.version(4, files=False))
        assert await run.way_of(4) == "memory"
        stop(run.ranks.servers[0])
        await publish(log, run.version(5))
        assert await run.way_of(5) == "files"


@pytest.mark.parametrize("files", [True, False])
async def test_a_server_with_half_a_version_stays_paused_until_it_has_a_whole_one(
    log, server, following, files
):
    async with following() as run:
        before, server.buckets_until_fault = len(server.calls), 1
        await publish(log, run.version(1, files=files))
        await noticed(log, "out of memory")
        await until(lambda: UPDATE[2] in dict(server.calls[before:]))
        paths = [path for path, _ in server.calls[before:]]
        assert paths.index("/abort_request") < paths.index(UPDATE[1]) < paths.index(UPDATE[2])
        assert dict(server.calls)["/update_weight_version"]["new_version"] == UNSOUND
        assert server.label == f"{log.name}/{int(files)}"
        await publish(log, run.version(2))
        assert await run.way_of(2) == "files"


async def test_a_server_with_several_copies_takes_files(log, server, following):
    server.info["dp_size"] = 2
    async with following() as run:
        await publish(log, run.version(1))
        assert await run.way_of(1) == "files"


async def test_a_server_that_goes_back_to_older_files_is_not_used(server, tmp_path):
    async with open_session() as session:
        await (api := sglang_api.SGLangApi(session, server.url)).update(tmp_path, "run/1", 60)
        server.label, refusal = "run/2", '{"message": "Failed. Rolled back to original weights."}'
        server.canned[UPDATE[1]] = (400, "application/json", refusal)
        with pytest.raises(ServerStateError):
            await api.update(tmp_path, "run/3", 60)
    assert (server.label, server.calls[-1][0]) == (UNSOUND, "/abort_request")


async def test_a_reply_keeps_its_versions_if_an_update_overtakes_one_of_its_events():
    def event(count, label, **more):
        meta = {"output_token_logprobs": count * [[-1.0, 7, None]], "completion_tokens": count}
        meta |= {"weight_version": label, "finish_reason": None} | more
        return f"data: {json.dumps({'meta_info': meta})}\n\n"

    spans = [{"version": "run/0", "start": 0, "end": 2}, {"version": "run/1", "start": 2, "end": 3}]
    last = event(3, "run/1", finish_reason={"type": "length"}, weight_versions=spans)
    async with engine_on(stub := Stub()) as engine:
        stream = event(1, "run/0") + event(2, UNSOUND) + last
        stub.canned["/generate"] = (200, "text/event-stream", stream)
        reply = await engine.generate(ids(1, 2), Sampling(3), lambda _: False)
    assert (spans_of(reply), len(stub.requests)) == ([(0, 2), (1, 1)], 1)


async def test_a_port_that_another_program_listens_on_is_not_taken_for_the_servers(server):
    assert shares_loopback(server.url, "python")
    assert not shares_loopback(server.url, "some-engine")
