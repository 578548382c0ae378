"""The server that the evaluator or a command holds at one version, on the stand-in."""

import asyncio
import json

import pytest
import torch

from rollstream.engines import InputError, RollstreamError, Sampling, StoredVersion
from rollstream.engines.servers.client import ServerStateError
from rollstream.engines.servers.labels import version_in
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.model.adapters import load_policy, write_version
from rollstream.planning.trial import run_trial
from rollstream.producers.evaluation.evaluator import open_harness, run_evaluator
from rollstream.producers.policy import held_server
from rollstream.producers.policy.loading import open_policy
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.records import Evaluation, Task
from tests.support.kafka import records, running, wait_for_records
from tests.support.records import recipe
from tests.support.sglang import Stub, ids, spans_of, until
from tests.support.sglang_weights import publish

SGLANG = {"engine": "sglang", "max_new_tokens": 3, "group_size": 2}
ROW = {"prompt": "1 + 1", "answer": "2"}
REWARD = {"function": "rollstream.producers.rewards.maths:reward"}
ADAPTERS = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}
ADAPTERS |= {"lora_strict_loading": True, "max_device_loras": 5}


@pytest.fixture
async def server(chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr(held_server, "WATCH_SECONDS", 0.01)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ROLLSTREAM_SGLANG", str(tmp_path / "none"))
    stub = await Stub("default", chat_model).start()
    yield stub
    await stub.stop()


@pytest.fixture
def sections(chat_model, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    data = {"train": str(rows), "eval": str(rows)}
    return {"model": {"path": str(chat_model)}, "rollout": SGLANG, "data": data, "reward": REWARD}


@pytest.fixture
def attached(server, sections, tmp_path):
    run = {"name": "run", "dir": str(tmp_path / "run")}
    return lambda **more: recipe(run=run, sglang={"urls": [server.url]}, **sections, **more)


def version(settings, model, folder, number):
    loaded = load_policy(settings, model, torch.device("cpu"), torch.float32)
    checksum = write_version(loaded, uri := folder / f"v{number}")
    return {"version": number, "uri": str(uri), "checksum": checksum}


def stored(*arguments, **changes):
    return StoredVersion(type="base", **version(*arguments) | changes)


@pytest.mark.integration
async def test_try_samples_from_a_running_server_and_makes_no_run_folder(server, attached):
    settings = attached()
    trial = await run_trial(settings, [Task(source="rows:1", row=ROW)], pytest.fail)
    assert len(trial.rollouts) == len(server.requests) == 2
    assert not settings.run.folder.exists()


@pytest.mark.parametrize("label", ["run/7", "run/0123abcd/7", "run-base", "run.evaluator/7"])
async def test_a_command_leaves_a_runs_server_alone(server, attached, label):
    server.label, said = label, []
    async with open_policy(attached(), notify=said.append) as policy:
        await policy.engine.generate(ids(5), Sampling(1))
    assert (server.calls, server.requests) == ([], [])
    assert "left alone" in said[0] and "SGLang is not installed" in said[1]


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "adapters"])
async def test_each_reply_is_of_the_version_loaded_last(
    server, attached, chat_model, tmp_path, lora
):
    server.info |= ADAPTERS
    settings = attached(lora=lora)
    async with open_policy(settings) as policy:
        for number in (5, 2, 2):
            folder = tmp_path / str(len(server.calls))
            await policy.engine.load(stored(settings, chat_model, folder, number))
            assert spans_of(await policy.engine.generate(ids(5), Sampling(2))) == [(number, 2)]
        with pytest.raises(WeightsUnreadable):
            await policy.engine.load(stored(settings, chat_model, tmp_path, 6, checksum="other"))
        assert spans_of(await policy.engine.generate(ids(5), Sampling(2))) == [(2, 2)]
        await policy.engine.load_base()
        assert spans_of(await policy.engine.generate(ids(5), Sampling(2))) == [(0, 2)]
    assert all(bool(lora) == ("lora_path" in each) for each in server.requests)
    assert len(server.adapters) == 2 * bool(lora)


async def test_nothing_is_sampled_after_a_load_has_failed(server, attached, chat_model, tmp_path):
    async with open_policy(settings := attached()) as policy:
        server.canned["/update_weights_from_disk"] = 400, "text/plain", "no"
        with pytest.raises(InputError):
            await policy.engine.load(stored(settings, chat_model, tmp_path, 1))
        with pytest.raises(ServerStateError, match="a load has failed"):
            await policy.engine.generate(ids(5), Sampling(2))


@pytest.mark.integration
@pytest.mark.parametrize("label", ["default", pytest.param("run/0", marks=pytest.mark.slow)])
async def test_no_score_comes_from_a_server_whose_weights_change(server, attached, label):
    async with open_harness(attached()) as harness:
        server.hold_after = 1
        measuring = asyncio.create_task(harness.measure())
        await until(lambda: server.held)
        server.label, server.hold_after = label, None
        with pytest.raises(RollstreamError, match=f"has {label} in place of version 0"):
            await measuring


@pytest.mark.integration
async def test_the_evaluator_measures_on_a_server_that_the_run_never_hears_of(
    log, make_recipe, server, sections, chat_model, tmp_path
):
    settings = make_recipe(**sections, sglang={"eval_url": server.url}, eval={"every": 1})
    await begin_run(log, settings)

    def measured(count):
        return lambda found: sum(isinstance(each, Evaluation) for each in found) == count

    async with running(run_evaluator(settings, log)):
        await wait_for_records(log, Topic.CONTROL, measured(1))
        await publish(log, version(settings, chat_model, tmp_path, 1))
        await wait_for_records(log, Topic.CONTROL, measured(2))
    assert server.label == f"{log.name}.evaluator/1" and len(server.requests) == 2
    assert version_in(server.label, log.name) is None
    assert not any(each.name == "server" for each in await records(log, Topic.METRICS))

    server.label, before = f"{log.name}/1", len(server.calls)
    with pytest.raises(InputError, match=r"samples for the run, so it cannot be sglang\.eval_url"):
        await run_evaluator(settings, log)
    assert len(server.calls) == before


@pytest.mark.integration
async def test_an_evaluator_on_a_host_without_the_server_says_so_and_samples_by_itself(
    log, make_recipe, server, sections
):
    async with open_policy(make_recipe(**sections), log, "evaluator") as policy:
        assert spans_of(await policy.engine.generate(ids(5), Sampling(1))) == [(0, 1)]
    assert any("is not installed" in each.message for each in await records(log, Topic.METRICS))
    with pytest.raises(InputError, match="is not installed"):
        async with open_policy(make_recipe(**sections, gpus={"evaluator": 2}), log, "evaluator"):
            pass
