"""Adapters on real SGLang, against PEFT. On a CPU its PyTorch backend computes them."""

import asyncio
import shlex
from contextlib import asynccontextmanager

import numpy as np
import pytest
import torch

from rollstream.consumers.masker.scoring import ServedPolicy
from rollstream.engines import Sampling
from rollstream.engines.follower import Follower
from rollstream.engines.remote import open_servers
from rollstream.engines.servers.client import ServerDown, open_session
from rollstream.engines.servers.labels import version_in
from rollstream.engines.servers.staging import Staging
from rollstream.engines.servers.weight_sync import WeightSync
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.lora import server_flags
from rollstream.log.control import begin_run
from rollstream.model.adapters import load_policy
from rollstream.model.loading import named_weights
from rollstream.store.tensors import write_tensors
from rollstream.text.model_files import read_facts
from tests.support import reference_trainer as reference
from tests.support.architectures import write_model
from tests.support.kafka import running
from tests.support.real_sglang import KEY, real_server, true_logprobs
from tests.support.records import recipe
from tests.support.sglang import branched_group, ids, sampled_paths, until
from tests.support.sglang_weights import publish

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROMPT = ids(2, *range(10, 40), 3)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its end tokens have a logit of 0, so a reply with a small `top_k` runs to its limit."""
    folder = write_model(tmp_path_factory.mktemp("lora") / "model", "qwen2")
    loaded = reference.load(folder)
    loaded.lm_head.weight.data[sorted(read_facts(folder).end_tokens)] = 0
    loaded.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def url(model):
    """With a GPU's flags, but in float32 to show small gaps, and started from other weights."""
    other = reference.load(write_model(model.parent / "other", "qwen2"))
    for parameter in other.parameters():
        parameter.data += 0.05
    other.save_pretrained(model.parent / "other")
    flags = server_flags(recipe(lora={"rank": 4}), model, torch.bfloat16, on_cpu=False)
    args = shlex.join([*flags, "--lora-backend", "torch_native"])
    with real_server(model.parent / "other", model.parent, sglang={"args": args}) as url:
        yield url


@asynccontextmanager
async def serving(url, model, log, settings, folder):
    """An engine, and a function that trains and publishes a version and returns its model."""
    await begin_run(log, settings)
    async with open_session() as session, open_servers(settings, read_facts(model), log) as engine:

        async def train(version, std):
            policy = load_policy(settings, model, CPU, torch.float32)
            torch.manual_seed(version)
            for name, weight in named_weights(policy).items():
                if ".lora_B." in name:
                    weight.normal_(std=std)
            checksum = write_tensors(uri := folder / f"v{version}", named_weights(policy))
            await publish(log, {"version": version, "uri": str(uri), "checksum": checksum})
            await until(lambda: engine.router.versions == [version])
            return policy

        api = SGLangApi(session, url, KEY)
        staging = Staging(model, folder / "staged", settings)
        async with running(WeightSync(settings, log, api, model, staging).run()):
            await until(lambda: engine.router.versions == [0])
            yield engine, train, api


@torch.no_grad()
def gap(model, segment, context=PROMPT):
    expected = reference.logprobs(model, context.tolist(), segment.tokens.tolist(), 1)
    return float(np.abs(segment.logprobs - expected.numpy()).max())


@pytest.mark.parametrize("targets", [[], ["k_proj", "up_proj"]], ids=["all", "some"])
async def test_the_server_follows_an_update_that_a_merge_would_lose(
    url, model, log, make_recipe, tmp_path, targets
):
    settings = make_recipe(lora={"rank": 4, "target_modules": targets})
    async with serving(url, model, log, settings, tmp_path) as (engine, train, api):
        before = reference.load(model)
        (segment,) = (await engine.generate(PROMPT, Sampling(20, top_k=3))).segments
        assert (segment.version, gap(before, segment)) == (0, pytest.approx(0, abs=1e-5))
        for version in range(1, 8):  # more than it has slots, each on a prompt that is cached
            policy = await train(version, std=3e-5)
            (segment,) = (await engine.generate(PROMPT, Sampling(20, top_k=3))).segments
            own, older = gap(policy, segment), gap(before, segment)
            print(f"version {version}: gap {own:.2g}, and {older:.2g} to the one before")
            assert segment.version == version
            assert own < 1e-5 < older / 10
            before = policy

        group = branched_group()
        async with Follower.open(log, settings, files=False) as follower:
            scorer = ServedPolicy(settings, engine.router, None)
            logprobs, version = await scorer.score_group(group, follower)
        scored = np.abs(logprobs - true_logprobs(policy, sampled_paths(group))).max()
        print(f"the gap of scores is {scored:.2g}")
        assert (version, scored) == (7, pytest.approx(0, abs=1e-5))
        cards = (await api.get("/v1/models"))["data"][1:]
        assert sorted(version_in(card["id"], log.name) for card in cards) == [5, 6, 7]


async def test_a_running_reply_keeps_its_adapter_until_it_ends(
    url, model, log, make_recipe, tmp_path
):
    async with serving(url, model, log, make_recipe(lora={"rank": 4}), tmp_path) as parts:
        engine, train, api = parts
        first, seen = await train(1, std=0.01), []
        stale = api.with_adapter((await api.get("/model_info"))["weight_version"])
        reply = asyncio.create_task(engine.generate(PROMPT, Sampling(450, top_k=3), seen.append))
        await until(lambda: seen)
        # Held where it is, while the follower comes to unload its adapter.
        await api.admin("/pause_generation", {"mode": "retract"})
        for version in (2, 3, 4):
            await train(version, std=0.01)
        await asyncio.sleep(1)
        assert not reply.done()
        await api.admin("/continue_generation", {})
        (segment,) = (await reply).segments
        assert (segment.version, len(segment.tokens)) == (1, 450)
        assert gap(first, segment) < 1e-4

        await train(5, std=0.01)
        for adapter in (stale, api.with_adapter(f"{log.name}/00000000/1")):
            for stream in (False, True):
                with pytest.raises(ServerDown, match="LoRA adapter"):
                    await anext(adapter.generate({"input_ids": [2, 3], "stream": stream}))
