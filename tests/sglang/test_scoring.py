"""Scoring on stand-in servers: the policy, frozen models, and the masker that holds neither."""

import asyncio
import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from rollstream.consumers.masker.masker import apply_masks, run_masker
from rollstream.consumers.masker.scoring import FrozenModels, ServedPolicy
from rollstream.engines import InputError, RollstreamError
from rollstream.engines.servers import router
from rollstream.engines.sglang import frozen
from rollstream.log.topics import Topic
from tests.support.kafka import running, wait_for_records
from tests.support.records import recipe, weights
from tests.support.sglang import (
    ABLE,
    RUN,
    Stub,
    branched_group,
    engine_on,
    sampled_paths,
    stub_logprob,
    until,
)

GROUP = branched_group()
SAMPLE = apply_masks(GROUP, None, 0, None)
SERVED = {"rollout": {"engine": "sglang"}, "masker": {"engine": "sglang"}}
URL = "http://127.0.0.1:1"


def expected(label):
    return pytest.approx([stub_logprob(path, label) for path in sampled_paths(GROUP)], abs=1e-6)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(router, "PROBE_SECONDS", 0.02)
    monkeypatch.setattr(frozen, "RETRY_SECONDS", 0.02)


@pytest.fixture
async def teacher(tiny_model):
    server = await Stub("default", tiny_model).start()
    yield server
    await server.stop()


def frozen_on(server, model, **sections):
    return FrozenModels(recipe(teacher={"path": str(model), "url": server.url}, **sections))


async def score(engine, group=GROUP, newest=0, notices=None, **sections):
    async def tell(notice):
        notices.append(notice)

    policy = ServedPolicy(recipe(**sections), engine.router, tell)
    return await policy.score_group(group, SimpleNamespace(newest=newest))


async def test_a_tree_takes_one_request_for_each_branch():
    async with engine_on(server := Stub()) as engine:
        assert await score(engine) == (expected("0"), 0)
    assert len(server.requests) == 5


async def test_a_group_that_an_update_cuts_in_two_is_scored_again():
    async with engine_on(server := Stub()) as engine:
        server.next_labels = [f"{RUN}/0", f"{RUN}/1"]
        assert await score(engine) == (expected("1"), 1)


async def test_scoring_waits_out_an_outage_a_restart_and_an_old_version():
    async with engine_on(server := Stub()) as engine:
        server.label = "default"
        scoring = asyncio.create_task(score(engine))
        await until(lambda: server.requests and not engine.router.versions)
        await server.stop()
        server.label = f"{RUN}/1"
        await server.start()
        assert await scoring == (expected("1"), 1)
        scoring = asyncio.create_task(score(engine, newest=2))
        await asyncio.sleep(0.05)
        server.label = f"{RUN}/2"
        assert await scoring == (expected("2"), 2)


async def test_servers_of_promoted_versions_are_not_expected_to_have_the_newest():
    guarded = {"newest": 5, "gateway": {"serve": "promoted"}}
    async with engine_on(Stub()) as engine:
        assert await score(engine, **guarded) == (expected("0"), 0)
        assert await score(engine, branched_group(version=1), **guarded) is None


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((400, '{"error": "no"}'), "with 400"),
        ((500, "{}"), "failed 8 times"),
        ((200, '{"meta_info": {"finish_reason": {"type": "abort"}}}'), "aborted"),
        ((200, '{"meta_info": {"finish_reason": {"type": "length"}}}'), "cannot be read"),
    ],
)
async def test_a_group_that_no_server_scores_is_left_to_the_trainer(answer, words):
    notices = []
    async with engine_on(server := Stub()) as engine:
        server.canned["/generate"] = (answer[0], "application/json", answer[1])
        assert await score(engine, notices=notices) is None
    assert words in notices[0]


async def test_a_frozen_model_drops_only_what_it_can_never_score(teacher, tiny_model):
    models = frozen_on(teacher, tiny_model)
    assert await models.check() == []
    warm = apply_masks(branched_group(temperature=0.7), None, 0, None)
    assert (await models.add_logprobs(warm)).reason == "other_temperature"
    assert not teacher.requests

    await teacher.stop()
    scoring = asyncio.create_task(models.add_logprobs(SAMPLE))
    await asyncio.sleep(0.05)
    await teacher.start()
    assert (await scoring).teacher_logprobs == expected("default")

    teacher.info["max_req_input_len"] = 10
    assert (await frozen_on(teacher, tiny_model).add_logprobs(SAMPLE)).reason == "too_long"
    await teacher.stop()
    with pytest.raises(RollstreamError, match=r"teacher\.url could not be used for 0\.1 s"):
        await frozen_on(teacher, tiny_model, sglang={"wait": 0.1}).add_logprobs(SAMPLE)


@pytest.mark.parametrize(("label", "words"), [("run/3", "follows a run"), ("v2", "have changed")])
async def test_a_server_whose_weights_change_is_no_frozen_model(teacher, tiny_model, label, words):
    await (models := frozen_on(teacher, tiny_model)).check()
    teacher.label = label
    with pytest.raises(InputError, match=rf"teacher\.url: .*{words}"):
        await models.add_logprobs(SAMPLE)


async def test_another_frozen_model_is_refused_as_far_as_that_shows(teacher, tiny_model, tmp_path):
    other, right = shutil.copytree(tiny_model, tmp_path / "other"), teacher.info
    for path in (other, "/elsewhere"):
        teacher.info = right | {"model_path": str(path)}
        (notice,) = await frozen_on(teacher, tiny_model).check()
        assert f"started from {path}" in notice
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"vocab_size": 9}))
    for info, words in [
        ({"model_path": str(other)}, "its vocab_size is 9"),
        ({"model_path": "/elsewhere", "model_type": "gpt2"}, "it is a gpt2"),
    ]:
        teacher.info = right | info
        with pytest.raises(InputError, match=words):
            await frozen_on(teacher, tiny_model).check()


async def test_the_masker_scores_without_any_weights(
    log, make_recipe, teacher, tiny_model, tmp_path
):
    bare = shutil.copytree(tiny_model, tmp_path / "bare", ignore=lambda *_: ["model.safetensors"])
    frozen_model = {"reference": {"url": teacher.url}, "loss": {"kl_weight": 0.1}}
    settings = make_recipe(model={"path": str(bare)}, **SERVED, **frozen_model)
    server = await Stub(f"{log.name}/1").start()
    await log.write(Topic.WEIGHTS, weights(1))
    await log.write(Topic.METRICS, ABLE.announce(server.url, 1, "sglang"))
    for group in (GROUP, branched_group("warm", temperature=0.7)):
        await log.write(Topic.GROUPS, group)
    async with running(run_masker(settings, log)):
        (sample,) = await wait_for_records(log, Topic.SAMPLES, 1)
        (drop,) = await wait_for_records(log, Topic.DROPS, 1)
    await server.stop()
    assert (sample.scored_logprobs, sample.scored_version) == (expected("1"), 1)
    assert sample.reference_logprobs == expected("default")
    assert (drop.group, drop.reason, len(server.requests)) == ("warm", "other_temperature", 5)


@pytest.mark.integration
async def test_it_imports_no_torch(teacher, tiny_model):
    settings = recipe(teacher={"path": str(tiny_model), "url": teacher.url}, **SERVED)
    script = (
        "import asyncio, sys\n"
        "from rollstream.consumers.masker.masker import FrozenModels, Recipe\n"
        "asyncio.run(FrozenModels(Recipe.model_validate_json(sys.argv[1])).check())\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    arguments = "-c", script, settings.model_dump_json()
    assert await (await asyncio.create_subprocess_exec(sys.executable, *arguments)).wait() == 0


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"masker": {"engine": "sglang"}}, "set rollout.engine=sglang"),
        (SERVED | {"moe": {"routing_replay": True}}, "would not replay"),
        (SERVED | {"gateway": {"temperature": 0.5}}, "needs gateway.temperature=1, not 0.5"),
        ({"reference": {"url": URL}, "rollout": {"temperature": 0.7}}, "url needs rollout.temp"),
        ({"teacher": {"path": "t", "url": URL, "sharded": True}}, "teacher.url and teacher.shard"),
        ({"reference": {"url": URL}, "sglang": {"urls": [f"{URL}/"]}}, "is among sglang.urls"),
    ],
)
def test_a_recipe_that_would_get_wrong_scores_is_refused(sections, words):
    with pytest.raises(ValueError, match=words):
        recipe(**sections)
