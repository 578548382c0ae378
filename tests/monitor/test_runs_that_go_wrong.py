"""Each warning, in the terminal of a real run that is built to cause it."""

import asyncio
import json
import re
from collections import defaultdict
from contextlib import chdir
from pathlib import Path
from statistics import fmean

import pytest

from rollstream import train
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.rollouts import Segment
from tests.support.cli import in_background, rollstream, tail, wait_until
from tests.support.kafka import open_log, wait_for_records
from tests.support.records import trajectory
from tests.support.tiny import ALPHABET, SPECIALS

pytestmark = pytest.mark.slow

ENGINE = (Path(__file__).parents[1] / "support/third_engine.py").read_text()
OWN_ENGINE = "rollout.engine=skewed.py:engine rollout.engine_options.seed=1"
SURE = "train.lr=1e-2 train.steps=30 advantage.drop_no_signal=false staleness.run_ahead=0"


@pytest.mark.parametrize(
    ("warning", "reward", "settings", "setting"),
    [
        ("so they teach nothing", "0.5", "run.patience=48", "rollout.group_size"),
        (
            "cut at the length limit",
            "len(reply) < 4",
            "train.lr=0 train.steps=8",
            "rollout.max_new_tokens",
        ),
        ("Entropy has fallen", "reply.count('7') / 12", SURE, "loss.entropy_bonus"),
        ("trainer disagree", "len(reply)", f"train.steps=1 {OWN_ENGINE}", "model.dtype"),
    ],
)
def test_a_run_that_goes_wrong(task, on_cluster, warning, reward, settings, setting):
    source = f"def reward(task, said):\n    reply = said[-1]['content']\n    return {reward}"
    (task / "reward.py").write_text(source)
    (task / "skewed.py").write_text(ENGINE.replace("logprobs[token])", "logprobs[token]) - 0.5"))
    code = int("patience" in settings)
    said = rollstream("up", "tiny.yaml", *on_cluster, *settings.split(), cwd=task, code=code).stdout
    (text,) = re.findall(rf"warning: (.*{warning}.*)\n  prompt: .*say.*\n  reply: ", said)
    assert setting in text


LABELS = """
def reward(task, said):
    reply = said[-1]["content"]
    return float(reply == task["label"]) + 0.1 * (reply in tuple("abcd"))
"""


def test_a_collapse_to_one_of_four_labels_is_told_within_three_steps_worth(task, on_cluster):
    """Nothing in a prompt tells its label, and the learning rate is far too high."""
    rows = [{"prompt": f"text {n}", "label": "abcd"[n * 7 % 31 % 4]} for n in range(400)]
    (task / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (task / "reward.py").write_text(LABELS)
    settings = ["rollout.max_new_tokens=1", "train.lr=1e-2", "train.steps=200"]
    events = []
    with chdir(task), pytest.raises(RollstreamError, match="collapsed to one reply") as stop:
        train("tiny.yaml", [*on_cluster, *settings], on_event=events.append)
    assert re.search(r"0\.1 in \d+ groups and 1\.1 in \d+, 0\.\d+ on average", str(stop.value))
    (at,) = [n for n, each in enumerate(events) if "collapsed" in each.message]
    warning, prompt, reply = events[at : at + 3]
    assert (warning.kind, "train.lr, which is 0.01" in warning.message) == ("warning", True)
    assert "text" in prompt.message

    # By the rollouts themselves: from which group on do they hardly say anything else?
    token, replies = len(SPECIALS) + ALPHABET.index(reply.message[-1]), defaultdict(list)
    for each in tail("trajectories", "run", cwd=task):
        replies[each["group"]].append(each["segments"][-1]["tokens"] == [token])
    closed = [e["message"] for e in tail("metrics", "run", cwd=task) if e["name"] == "group"]
    shares = [fmean(replies[group]) for group in closed]
    began = next(n for n in range(len(shares)) if fmean(shares[n : n + 12]) >= 0.95)
    told = int(warning.values["groups"])
    assert told <= began + 3 * 4
    assert fmean(shares[told - 10 : told]) >= 0.85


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
        await asyncio.to_thread(wait_until, lambda: "with longer" in (task / "up.out").read_text())
    assert re.search(
        r"longer .* 0% of the others.*staleness\.max_lag", (task / "up.out").read_text()
    )
