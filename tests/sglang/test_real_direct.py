"""Versions from memory to a real SGLang server, beside transformers."""

import asyncio
from dataclasses import replace

import pytest
import torch

from rollstream.engines import Sampling
from rollstream.engines.servers.client import ServerRefused, open_session
from rollstream.engines.servers.collective import shares_loopback
from rollstream.engines.servers.engine import ServerEngine
from rollstream.engines.servers.labels import UNSOUND
from rollstream.engines.sglang import api as sglang_api
from rollstream.model.loading import load_model
from tests.support.real_sglang import KEY, real_server
from tests.support.records import recipe
from tests.support.sglang import RUN, until
from tests.support.shares import send_directly
from tests.support.vllm import FACTS, PROMPT, gap, write_tied_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


class EndlessApi(sglang_api.SGLangApi):
    def body_of(self, request):
        body = super().body_of(request)
        body["sampling_params"]["ignore_eos"] = True
        return body


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_tied_model(tmp_path_factory.mktemp("model"), seed) for seed in range(4)]


@pytest.fixture(scope="module")
def models(folders):
    return [load_model(each, torch.device("cpu"), torch.float32) for each in folders]


@pytest.fixture(scope="module")
def url(folders, tmp_path_factory):
    with real_server(folders[0], tmp_path_factory.mktemp("sglang")) as url:
        yield url


@pytest.fixture
async def api(url, folders, monkeypatch):
    monkeypatch.setattr(sglang_api, "BUCKET_BYTES", 20_000)
    async with open_session() as session:
        await (api := sglang_api.SGLangApi(session, url, KEY)).update(folders[0], f"{RUN}/0", 60)
        yield api


@pytest.fixture
async def engine(api, folders):
    settings = recipe(run={"name": RUN}, model={"path": str(folders[0])})
    engine = ServerEngine(EndlessApi, settings, replace(FACTS, end_tokens=frozenset()))
    engine.router.hear((await api.examine(folders[0])).announce(api.url, 0, "sglang"))
    await until(lambda: engine.router.versions)
    yield engine
    await engine.close()


async def test_a_reply_goes_on_under_each_version_that_has_no_files(engine, api, models):
    assert shares_loopback(api.url, "sglang")
    seen = []
    running = asyncio.create_task(engine.generate(PROMPT, Sampling(400, 0.8), seen.append))
    for version in (1, 2, 3):
        seen.clear()
        await until(lambda: len(seen) > 3)
        await send_directly(api, models[version], f"{RUN}/{version}")
    reply = await running
    assert [each.version for each in reply.segments] == [0, 1, 2, 3]
    assert gap(reply, models.__getitem__, 0.8) < 1e-4


async def test_after_half_an_update_it_waits_for_a_whole_one(engine, api, folders, models):
    misshapen = {"model.norm.weight": torch.ones(3)}
    for version in (1, 2):
        running = asyncio.create_task(engine.generate(PROMPT, Sampling(60), lambda _: False))
        with pytest.raises(ServerRefused, match="partially updated"):
            await send_directly(api, models[3], f"{RUN}/3", extra=misshapen)
        assert await api.label() == UNSOUND
        if version == 1:
            await api.update(folders[1], f"{RUN}/1", 60)
        else:  # as by the next follower, which finds the session open
            await send_directly(api, models[2], f"{RUN}/2")
        assert gap(await running, models.__getitem__) < 1e-4
        reply = await engine.generate(PROMPT, Sampling(8))
        assert {each.version for each in reply.segments} == {version}
        assert gap(reply, models.__getitem__) < 1e-4
