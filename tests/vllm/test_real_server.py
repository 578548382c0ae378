"""One real vLLM server, beside transformers. ROLLSTREAM_RECORD=1 records its replies again."""

import asyncio
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollstream.engines import Sampling
from rollstream.engines.servers.client import (
    KeyRefused,
    ServerRefused,
    ServerStateError,
    open_session,
)
from rollstream.engines.servers.collective import shares_loopback
from rollstream.engines.servers.labels import new_adapter_label
from rollstream.engines.servers.staging import Staging
from rollstream.engines.vllm.api import UNSOUND, VllmApi
from rollstream.model.adapters import whole_model
from rollstream.model.loading import load_model
from rollstream.schemas.records import Promotion
from rollstream.store.tensors import write_tensors
from tests.support.real_vllm import ADMIN_KEY, API_KEY, bearer, real_server, without_network
from tests.support.records import recipe
from tests.support.sglang import RUN, tokens_of, until
from tests.support.shares import send_directly
from tests.support.vllm import (
    CASES,
    PROMPT,
    RECORDED,
    body_for,
    engine_at,
    gap,
    write_tied_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

LORA = {"rank": 2, "target_modules": ["q_proj", "up_proj"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Those of an even and of an odd version."""
    return [write_tied_model(tmp_path_factory.mktemp("model"), seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def models(folders):
    return [load_model(each, torch.device("cpu"), torch.float32) for each in folders]


@pytest.fixture(scope="module")
def url(folders, tmp_path_factory):
    sections = {"lora": LORA, "vllm": {"args": "--enable-lora --max-lora-rank 8 --max-loras 2"}}
    with (
        without_network(),
        real_server(folders[0], tmp_path_factory.mktemp("vllm"), **sections) as url,
    ):
        yield url


@pytest.fixture
async def api(url, folders, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    async with open_session() as session:
        await (api := VllmApi(session, url, ADMIN_KEY)).update(folders[0], f"{RUN}/0", 60)
        yield api


@pytest.fixture
async def engine(api, folders):
    async with engine_at(api.url, await api.examine(folders[0]), folders[0]) as engine:
        yield engine


async def test_logprobs_are_after_the_temperature_and_before_all_else(engine, models):
    settings = [
        Sampling(12),
        Sampling(12, temperature=0.7, top_p=0.5),
        Sampling(12, temperature=1.6, top_k=1),
        Sampling(12, temperature=0.5, top_k=3, frequency_penalty=1.0, presence_penalty=0.5),
        Sampling(12, temperature=0.8, grammar="start: /a[0-9]{2,9}/"),
    ]
    greedy = engine.generate(PROMPT, Sampling(12, temperature=0))
    *replies, _ = await asyncio.gather(*(engine.generate(PROMPT, s) for s in settings), greedy)
    for reply, sampling in zip(replies, settings, strict=True):
        assert gap(reply, models.__getitem__, sampling.temperature) < 1e-4, sampling


async def test_a_prefill_scores_as_the_sampler_did(engine, api):
    (segment,) = (await engine.generate(PROMPT, Sampling(8, top_p=0.8))).segments
    logprobs, label = await api.score(np.append(PROMPT, segment.tokens), len(PROMPT) - 1)
    assert label == f"{RUN}/0"
    np.testing.assert_allclose(logprobs, segment.logprobs, atol=1e-4)


@pytest.mark.parametrize("source", ["files", "memory"])
async def test_a_reply_goes_on_under_each_new_version_until_its_watch_ends_it(
    engine, api, folders, models, source
):
    seen, enough = [], False

    def watch(token):
        seen.append(token)
        return enough

    async def some_more():
        before = len(seen)
        await until(lambda: len(seen) > before + 3)

    sampling = Sampling(2000, 0.8, grammar="start: /[a-z]{2000}/")  # so that it does not end
    running = asyncio.create_task(engine.generate(PROMPT, sampling, watch))
    for version in (1, 2, 3):
        await some_more()
        if source == "files":
            await api.update(folders[version % 2], f"{RUN}/{version}", 60)
        else:
            await send_directly(api, models[version % 2], f"{RUN}/{version}")
    await some_more()
    enough = True
    reply = await running
    assert (tokens_of(reply), reply.finish) == (seen, "stop")
    assert [each.version for each in reply.segments] == [0, 1, 2, 3]
    assert gap(reply, lambda version: models[version % 2], 0.8) < 1e-4


async def test_a_head_that_vllms_own_reload_leaves_behind_is_caught_and_mended(
    engine, api, folders, models
):
    async def reload_and_sample(method, **kwargs):
        await api.admin("/pause?mode=keep", {})
        await api.admin("/collective_rpc", {"method": method, "kwargs": kwargs})
        await api.resume()
        fault = await api._call("rollstream_compare", folder=str(folders[1]))
        return fault, gap(await engine.generate(PROMPT, Sampling(8)), lambda _: models[1])

    assert "computes with other weights" in await api._call(
        "rollstream_compare", folder=str(folders[1])
    )
    fault, off_by = await reload_and_sample("reload_weights", weights_path=str(folders[1]))
    print(f"after vLLM's own reload, log-probs are off by {off_by:.2g}: {fault}")
    assert bool(fault) == (off_by > 1e-4)  # on releases without the bug, neither
    fault, off_by = await reload_and_sample("rollstream_load", folder=str(folders[1]))
    assert (fault, off_by < 1e-4) == (None, True)


async def test_a_server_that_leaves_a_weight_out_is_not_used(api, folders, tmp_path):
    tensors = load_file(folders[1] / "model.safetensors")
    del tensors["model.layers.1.mlp.down_proj.weight"]
    write_tensors(tmp_path / "v1", tensors)
    with pytest.raises(ServerStateError, match=r"left out model.layers.1.mlp.down_proj"):
        await api.update(tmp_path / "v1", f"{RUN}/1", 60)
    assert await api.label() == UNSOUND


async def test_after_half_a_broadcast_it_waits_for_a_whole_version(engine, api, folders, models):
    assert shares_loopback(api.url, "vllm")
    for change, words in [
        ({"without": "model.layers.1.mlp.down_proj.weight"}, r"left out model.layers.1.mlp.down"),
        ({"extra": {"model.layers.0.no_such.weight": torch.ones(3)}}, "no_such"),
    ]:
        with pytest.raises(ServerRefused, match=words):
            await send_directly(api, models[1], f"{RUN}/1", **change)
        assert await api.label() == UNSOUND
        await api.update(folders[0], f"{RUN}/2", 60)
        assert gap(await engine.generate(PROMPT, Sampling(8)), lambda _: models[0]) < 1e-4


async def test_adapters_are_applied_whole_or_refused(engine, api, folders, tmp_path):
    settings = recipe(model={"path": str(folders[0])}, lora=LORA)
    staging, merged = Staging(folders[0], tmp_path / "staged", settings), {}
    assert await api.takes_adapters(staging.adapter)
    torch.manual_seed(0)
    for version in (1, 2):
        tensors = {name: torch.randn(shape) / 8 for name, shape in staging.adapter.shapes.items()}
        checksum = write_tensors(source := tmp_path / f"v{version}", tensors)
        merged[version] = whole_model(settings, folders[0], tensors)
        folder = staging.prepare_adapter(
            Promotion(version=version, uri=str(source), checksum=checksum)
        )
        await api.load_adapter(folder, label := new_adapter_label(RUN, version), 60)
        await api.unload_adapters([label], 60)
        # The second time, the engine may first ask for the adapter that is gone.
        await until(lambda: engine.router.versions != [0])
        reply = await engine.generate(PROMPT, Sampling(8, 0.7, top_p=0.9))
        assert {each.version for each in reply.segments} == {version}
        assert gap(reply, merged.get, 0.7) < 1e-4

    strange = {name.replace("layers.1", "layers.7"): each for name, each in tensors.items()}
    staging.adapter.write(strange, tmp_path / "strange")
    for folder, words in ((tmp_path / "strange", "no adapter for .*layers.7"), (tmp_path, "")):
        with pytest.raises(ServerRefused, match=words or "load_lora_adapter"):
            await api.load_adapter(folder, new_adapter_label(RUN, 3), 60)
    assert await api.label() == label


async def test_only_the_admin_key_controls_the_server(api):
    async with open_session() as session:
        for key in ("", API_KEY):
            with pytest.raises(KeyRefused, match="VLLM_ADMIN_API_KEY"):
                await VllmApi(session, api.url, key).resume()
        with pytest.raises(KeyRefused, match="VLLM_API_KEY"):
            await VllmApi(session, api.url, api_key=lambda: "").label()


async def test_it_answers_in_the_form_that_was_recorded(engine, api):
    async def exchange(path, body):
        async with session.post(api.url + path, json=body, headers=bearer(ADMIN_KEY)) as answer:
            return {
                "request": body,
                "answer": [answer.status, answer.content_type, await answer.text()],
            }

    bodies = {name: body_for(api, *case) for name, case in CASES.items()}
    bodies["no such adapter"] = bodies["sampled"] | {"model": f"{RUN}/0123abcd/1"}
    scoring = {"max_tokens": 1, "temperature": 0, "detokenize": False, "prompt_logprobs": 0}
    bodies["scored"] = {"token_ids": PROMPT.tolist(), "sampling_params": scoring}
    async with open_session() as session:
        found = {name: await exchange(api.generate_path, body) for name, body in bodies.items()}
    if os.environ.get("ROLLSTREAM_RECORD"):
        RECORDED.write_text(json.dumps(found, indent=1) + "\n")
    for name, each in json.loads(RECORDED.read_text()).items():
        assert found[name]["answer"][:2] == each["answer"][:2], name
