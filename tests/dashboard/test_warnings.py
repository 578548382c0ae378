"""Each warning, on a real run that is built to cause it. The quickstart's test expects none."""

import asyncio
from pathlib import Path

import pytest

from rollstream.log.topics import Topic
from rollstream.schemas.rollouts import Segment
from tests.support.cli import in_background, rollstream, wait_until
from tests.support.dashboard import warnings_ever
from tests.support.kafka import open_log, wait_for_records
from tests.support.records import trajectory

pytestmark = pytest.mark.slow

ENGINE = (Path(__file__).parents[1] / "support/third_engine.py").read_text()
OWN_ENGINE = "rollout.engine=skewed.py:engine rollout.engine_options.seed=1"
SURE = "train.lr=1e-2 train.steps=30 advantage.drop_no_signal=false staleness.run_ahead=0"


@pytest.mark.parametrize(
    ("warning", "reward", "settings", "setting"),
    [
        ("no_signal", "0.5", "run.patience=32", "rollout.group_size"),
        ("cut", "len(reply) < 4", "train.lr=0 train.steps=8", "rollout.max_new_tokens"),
        ("entropy", "reply.count('7') / 12", SURE, "loss.entropy_bonus"),
        ("disagreement", "len(reply)", f"train.steps=1 {OWN_ENGINE}", "model.dtype"),
    ],
)
async def test_a_run_that_goes_wrong(task, on_cluster, warning, reward, settings, setting):
    source = f"def reward(task, said):\n    reply = said[-1]['content']\n    return {reward}"
    (task / "reward.py").write_text(source)
    (task / "skewed.py").write_text(ENGINE.replace("logprobs[token])", "logprobs[token]) - 0.5"))
    code = int(warning == "no_signal")
    rollstream("up", "tiny.yaml", *on_cluster, *settings.split(), cwd=task, code=code)
    assert setting in (await warnings_ever(task / "run"))[warning]


async def test_a_producer_whose_long_rollouts_come_late(task, make_recipe, bootstrap):
    recipe = make_recipe()
    settings = f"kafka.bootstrap={bootstrap} run.name={recipe.run.name} run.dir=run data=null "
    settings += "reward=null staleness.run_ahead=0 train.groups_per_step=16 masker.score=false"

    async def send(length):
        reply = Segment(tokens=[8] * length, logprobs=[-3.0] * length, version=0)
        for number in range(32):
            name, segments = f"{length}-{number // 2}", [Segment(tokens=[2, 7, 3]), reply]
            rollout = trajectory(name, number, number % 2, segments=segments)
            await log.write(Topic.TRAJECTORIES, rollout)

    with in_background("up", "tiny.yaml", *settings.split(), cwd=task):
        await asyncio.to_thread(wait_until, lambda: "is ready" in (task / "up.out").read_text())
        async with open_log(recipe) as log:
            await send(2)
            await wait_for_records(log, Topic.WEIGHTS, 1)
            await send(20)
            await wait_for_records(log, Topic.DROPS, 16)
    found = (await warnings_ever(task / "run"))["long_dropped"]
    assert found.startswith("100% of the longer") and "staleness.max_lag" in found
