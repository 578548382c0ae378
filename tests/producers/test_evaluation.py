"""The evaluator on a real broker, with versions that the test publishes."""

import json

import pytest
import torch

from rollstream.data import evaluation_tasks
from rollstream.log.topics import Topic
from rollstream.model.loading import named_weights
from rollstream.producers.evaluation.evaluator import open_harness, run_evaluator
from rollstream.producers.evaluation.harness import NothingMeasured
from rollstream.schemas.records import Ending, Evaluation, Start, Stop
from rollstream.store.tensors import write_tensors
from tests.support import reference_trainer as reference
from tests.support.kafka import open_log, records, running, wait_for_records
from tests.support.records import weights

DONE = Stop(outcome="done", message="trained")
REWARD = """
def reward(task, transcript):
    return 1 / task["divisor"]
"""
AGENT = """
import json, urllib.request

def agent(task, base_url, api_key):
    body = {"model": "m", "messages": [{"role": "user", "content": "a"}], "temperature": 0}
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    url, data = f"{base_url}/chat/completions", json.dumps(body).encode()
    urllib.request.urlopen(urllib.request.Request(url, data, headers)).read()
    return 1 / task["divisor"]
"""


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def evaluations(found):
    return [each for each in found if isinstance(each, Evaluation)]


async def test_the_best_version_is_kept_and_measured_again_on_new_data(
    make_recipe, tiny_model, tmp_path
):
    def on(answer):
        rows = [{"prompt": "say", "completion": answer}, {"prompt": "say", "completion": ""}]
        data = {"eval": write_rows(tmp_path / "held.jsonl", rows)}
        return make_recipe(algorithm="sft", data=data, eval={"every": 2})

    async def publish(version, loudness):
        """The louder a random model is, the larger its loss."""
        model = reference.load(tiny_model)
        with torch.no_grad():
            model.model.norm.weight *= loudness
        uri = tmp_path / f"run/weights/v{version}"
        checksum = write_tensors(uri, named_weights(model))
        await log.write(Topic.WEIGHTS, weights(version, uri=uri, checksum=checksum))

    async def wait_for(count):
        await wait_for_records(log, Topic.CONTROL, lambda found: len(evaluations(found)) >= count)

    async with open_log(settings := on("123")) as log:
        async with running(run_evaluator(settings, log)) as evaluator:
            await wait_for(1)
            for count, (version, loudness) in enumerate([(2, 3), (4, 0.1)], 2):
                await publish(version, loudness)
                await wait_for(count)
            await publish(5, 2)
            await log.write(Topic.CONTROL, Ending(stop=DONE))
            stop = await evaluator
            assert stop.outcome == "done"
            assert stop.message.startswith("trained; the best is version 4: held-out loss")
        found = evaluations(await records(log, Topic.CONTROL))
        assert [(e.version, bool(e.uri)) for e in found] == [(0, 0), (2, 1), (4, 1), (5, 0)]
        assert (found[0].rows, found[0].left_out) == (1, {"empty": 1})
        assert list(map(str, (tmp_path / "run/promoted").iterdir())) == [found[2].uri]

        await log.write(Topic.CONTROL, Start(recipe={}, rollstream="0"))
        await log.write(Topic.CONTROL, Ending(stop=DONE))
        await run_evaluator(on("abc"), log)
        anew = evaluations(await records(log, Topic.CONTROL))[4:]
        assert [(e.version, e.uri) for e in anew] == [(0, None), (4, found[2].uri), (5, None)]
        assert anew[1].metrics != found[2].metrics


@pytest.mark.parametrize(
    ("block", "code", "reason"),
    [("reward", REWARD, "reward_error"), ("agent", AGENT, "agent_error")],
)
async def test_a_task_that_fails_is_counted_and_never_scores_0(
    make_recipe, tmp_path, block, code, reason
):
    def on(*divisors):
        file = write_rows(tmp_path / "t.jsonl", [{"prompt": "a", "divisor": d} for d in divisors])
        own = {block: {"function": f"{tmp_path}/own.py:{block}"}}
        sampling = {"rollout": {"max_new_tokens": 3}, "eval": {"samples": 2}}
        return make_recipe(data={"train": file, "eval": file}, **own, **sampling)

    (tmp_path / "own.py").write_text(code)
    async with open_harness(settings := on(1, 2, 0)) as judge:
        measures = await judge.measure()
    result = measures.evaluation(0)
    assert (len(evaluation_tasks(settings)), result.rows, result.left_out) == (3, 2, {reason: 1})
    assert [each.figures.get("reward") for each in measures.rows] == [1, 0.5, None]
    assert [each.passed for each in measures.rows] == [True, False, None]
    assert [(each.role, each.content) for each in measures.rows[0].prompt] == [("user", "a")]
    assert [each.role for each in measures.rows[0].replies[1].messages] == ["assistant"]
    assert measures.rows[2].replies[0].failure == reason
    assert "ZeroDivisionError" in measures.rows[2].replies[0].error
    means = {name: each.mean for name, each in result.metrics.items()}
    assert means == {"reward": 0.75, "pass@1": 0.5, "pass@2": 0.5, "pass^2": 0.5}
    async with open_harness(on(0)) as judge:
        with pytest.raises(NothingMeasured, match="ZeroDivisionError"):
            await judge.measure()


async def test_each_set_of_a_mix_has_its_own_figure(make_recipe, tmp_path):
    (tmp_path / "own.py").write_text(REWARD)
    mix = {}
    for name, divisors in (("one", [1]), ("two", [2, 2, 2])):
        file = write_rows(
            tmp_path / f"{name}.jsonl", [{"prompt": "a", "divisor": d} for d in divisors]
        )
        mix[name] = {"path": file, "eval": file, "reward": f"{tmp_path}/own.py:reward"}
    async with open_harness(make_recipe(data={"mix": mix}, rollout={"max_new_tokens": 2})) as judge:
        metrics = (await judge.measure()).metrics
    assert [metrics[name].mean for name in ("reward", "reward/one", "reward/two")] == [
        0.625,
        1,
        0.5,
    ]
