"""Scores, routes and updates of a mixture of experts, from one real server."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rollstream.consumers.masker.masker import run_masker
from rollstream.consumers.masker.scoring import ServedPolicy
from rollstream.engines import InputError, Sampling
from rollstream.engines.servers.client import open_session
from rollstream.engines.servers.engine import ServerEngine
from rollstream.engines.servers.staging import Staging
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.frozen import FrozenServer
from rollstream.engines.sglang.identity import examine
from rollstream.log.topics import Topic
from rollstream.schemas.rollouts import Group, Segment, sampled_logprobs
from rollstream.store.run_folder import RunFolder
from rollstream.text.model_files import read_facts
from tests.support.architectures import write_model
from tests.support.cli import rollstream, write_task
from tests.support.kafka import open_log, records, running, wait_for_records
from tests.support.real_sglang import KEY, real_server, true_logprobs
from tests.support.records import recipe, trajectory
from tests.support.sglang import RUN, branched_group, ids, sampled_paths, tokens_of, until
from tests.support.sglang_weights import published

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROMPT = ids(2, 20, 21, 22, 3)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("moe") / "model", "qwen3_moe")


@pytest.fixture(scope="module")
def url(moe):
    """With small chunks, so that an update can fall in the middle of a prefill."""
    sections = {"moe": {"routing_replay": True}, "sglang": {"args": "--chunked-prefill-size 16"}}
    with real_server(moe, moe.parent, **sections) as url:
        yield url


@pytest.fixture(scope="module")
def versions(moe):
    """The model of an even and of an odd version, each with its folder for the server."""
    base, other = (AutoModelForCausalLM.from_pretrained(moe) for _ in range(2))
    torch.manual_seed(1)
    for parameter in other.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    staged = Staging(moe, moe.parent / "staged").prepare(published(other, moe.parent / "v1"))
    return [(base, moe), (other, staged)]


@asynccontextmanager
async def serving(url, moe, versions):
    """An engine on version 0, and a function that loads another."""
    engine = ServerEngine(SGLangApi, recipe(run={"name": RUN}), read_facts(moe))
    async with open_session() as session:
        api = SGLangApi(session, url, KEY)

        async def load(version):
            await api.update(versions[version % 2][1], f"{RUN}/{version}", 60)

        try:
            await load(0)
            engine.router.hear((await examine(api, moe, routes=True)).announce(url, 0, "sglang"))
            await until(lambda: engine.router.versions)
            yield engine, load
        finally:
            await engine.close()


@torch.no_grad()
def true_routes(model, tokens):
    logits = model(torch.tensor([tokens[:-1]]), output_router_logits=True).router_logits
    chosen = torch.stack(logits, 1).topk(2).indices.sort().values
    return [[[-1, -1]] * 2, *chosen.tolist()]


def routes_of(reply):
    parts = [reply.prompt_experts, *(segment.experts for segment in reply.segments)]
    return np.concatenate(parts).reshape(-1, 2, 2).tolist()


async def test_a_teacher_is_scored_until_its_server_follows_a_run(
    url, moe, versions, log, make_recipe
):
    group = branched_group()
    async with open_session() as session:
        await SGLangApi(session, url, KEY).update(moe, "default", 60)
    settings = make_recipe(teacher={"path": str(moe), "url": url}, masker={"score": False})
    await log.write(Topic.GROUPS, group)
    async with running(run_masker(settings, log)):
        (sample,) = await wait_for_records(log, Topic.SAMPLES, 1)
    gap = np.abs(sample.teacher_logprobs - true_logprobs(versions[0][0], sampled_paths(group)))
    print(f"the teacher's largest gap is {gap.max():.2g}")
    assert gap.max() < 1e-4

    server = FrozenServer("teacher.url", url, moe, 60)
    assert await server.check() is None
    async with serving(url, moe, versions):
        with pytest.raises(InputError, match="follows a run's versions"):
            await server.score(group.trajectories)


async def test_scores_are_of_the_version_that_they_name_while_updates_go_on(url, moe, versions):
    class Follower:
        newest = 0

    async def tell(notice):
        print(notice)

    async def keep_updating():
        for version in itertools.count(1):
            await asyncio.sleep(0.1 * (version % 8))
            await load(version)

    group = branched_group()
    long = Segment(tokens=list(range(10, 30)) * 5, logprobs=[-1.0] * 100, version=0)
    second = group.trajectories[1]
    group.trajectories[1] = second.model_copy(update={"segments": [*second.segments, long]})
    truths = [true_logprobs(model, sampled_paths(group)) for model, _ in versions]
    assert np.abs(truths[0] - truths[1]).max() > 0.5
    async with serving(url, moe, versions) as (engine, load):
        policy, gaps, version = ServedPolicy(recipe(), engine.router, tell), [], 0
        async with engine.router.lease(PROMPT) as server:
            longest = server.capabilities.max_prompt
        reply = Segment(tokens=[9], logprobs=[-1.0], version=0)
        full = trajectory(segments=[Segment(tokens=[8] * (longest - 1)), reply])
        assert await policy.score_group(
            Group(group="g", trajectories=[full], advantages=[1]), Follower
        )
        async with running(keep_updating()):
            while version < 24:
                if scored := await policy.score_group(group, Follower):
                    logprobs, version = scored
                    gaps.append(np.abs(logprobs - truths[version % 2]).max())
    print(f"{len(gaps)} scorings over {version} updates; the largest gap is {max(gaps):.2g}")
    assert max(gaps) < 1e-4


async def test_routes_are_those_of_transformers(url, moe, versions):
    sampling, seen, compared = Sampling(24, routes=True), [], 0

    def stop_early(token):
        seen.append(token)
        return len(seen) == 6

    async with serving(url, moe, versions) as (engine, load):
        for version in (0, 1):
            await load(version)
            await until(lambda version=version: engine.router.versions == [version])
            seen.clear()
            watches = [None, None, lambda _: False, stop_early]
            model = versions[version][0]
            for reply in await asyncio.gather(
                *(engine.generate(PROMPT, sampling, watch) for watch in watches)
            ):
                tokens = PROMPT.tolist() + tokens_of(reply)
                assert routes_of(reply) == true_routes(model, tokens)
                paths = [tokens[: end + 1] for end in range(len(PROMPT), len(tokens))]
                gap = np.abs(reply.segments[0].logprobs - true_logprobs(model, paths)).max()
                print(f"version {version}: {len(tokens)} tokens, gap {gap:.2g}")
                assert gap < 1e-4
                compared += len(tokens) - 1

        # The server prefills a running reply again, and keeps only that prefill's routes.
        for version in itertools.count(2):
            seen.clear()
            long = Sampling(400, routes=True)
            task = asyncio.create_task(engine.generate(PROMPT, long, seen.append))
            await until(lambda task=task: len(seen) > 4 or task.done())
            await load(version)
            if len((reply := await task).segments) == 2:
                break
        tokens = PROMPT.tolist() + tokens_of(reply)
        assert routes_of(reply) == true_routes(versions[version % 2][0], tokens)
    print(f"{compared + len(tokens) - 1} routes agree")


@pytest.mark.parametrize("key", ["masker.engine=sglang", "moe.routing_replay=true"])
async def test_a_run_trains(url, moe, tmp_path, on_cluster, key):
    task = write_task(tmp_path, moe)
    settings = ["rollout.engine=sglang", f"sglang.urls={url}", "staleness.run_ahead=0"]
    settings += ["advantage.drop_no_signal=false", "train.lr=1e-3", "train.steps=3", key]
    settings += ["masker.spot_check=false"]
    place = {"cwd": task, "env": {"SGLANG_ADMIN_API_KEY": KEY}}
    await asyncio.to_thread(rollstream, "up", "tiny.yaml", *settings, *on_cluster, **place)
    async with open_log(RunFolder(task / "run").recipe()) as log:
        samples, events = await records(log, Topic.SAMPLES), await records(log, Topic.WEIGHTS)
    assert {each.scored_version for each in samples} == {0, 1, 2}
    gap = max(np.abs(s.scored_logprobs - sampled_logprobs(s.trajectories)).max() for s in samples)
    print(f"with {key}, the largest gap between sampler and masker is {gap:.2g}")
    assert gap < 1e-4
    if "routing_replay" in key:
        for event in events:
            shares = {name.rpartition("/")[2]: value for name, value in event.metrics.items()}
            assert (shares["replayed_share"], shares["rerouted_share"]) == pytest.approx((1, 0))
