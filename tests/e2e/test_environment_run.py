"""An environment through the whole loop, with episodes that break, and then its pass rates."""

import asyncio
import json
import shutil

import pytest

from rollstream.runtime.synthesis import pass_rates
from tests.support import synth as cast
from tests.support.cli import assert_learned, ledger, rollstream, tail
from tests.support.synth import CAST

GAME = """
import random
from rollstream.agents import Sandbox

class Game:
    tools = []

    def __init__(self, task):
        self.task = task

    async def check(self, transcript):
        if random.random() < 0.05:
            raise ConnectionError("a passing fault")
        if self.task["prompt"] == "say ten" and random.random() < 0.1:
            assert (await Sandbox().run("while :; do :; done")).stopped == "it ran for over 0.2 s"
        first = next(each["content"] for each in transcript if each["role"] == "assistant")
        return sum(map(str.isdigit, first)) / 6

def user(task, messages):
    return "again?" if task["prompt"] == "say six" or len(messages) < 3 else "###STOP###"
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_tiny_model_learns_in_an_environment(bubblewrap, task, on_cluster):
    (task / "game.py").write_text(GAME)
    settings = ["environment={function: 'game.py:Game', max_turns: 2, overflow: mask, retries: 5}"]
    settings += ["user.script=game.py:user", "sandbox.timeout=0.2", "reward=null", "train.steps=20"]
    settings += ["gateway.port=0", "masker.score=false"]
    rollstream("up", "tiny.yaml", *settings, *on_cluster, cwd=task)

    trajectories = tail("trajectories", "run", cwd=task)
    assert_learned(trajectories)
    counts = ledger("run", cwd=task)
    assert (counts["trained"], counts["failed_rollouts"]) == (80, {})
    assert counts["dropped"]["all_masked"] > 0
    assert "a passing fault" in "".join(log.read_text() for log in task.glob("run/logs/rollout*"))
    rates = asyncio.run(pass_rates(str(task / "run"), print))
    assert sorted(json.dumps(each.row) for each in rates) == sorted(
        (task / "tasks.jsonl").read_text().splitlines()
    )
    assert sum(each.tried for each in rates) == len(trajectories)
    assert sum(each.passed for each in rates) == sum(each["reward"] >= 1 for each in trajectories)

    shutil.copy(cast.__file__, task / "cast.py")
    (task / "synth.yaml").write_text("model: {path: unused}\nrun: {name: steered}")
    steered = [*CAST, "data.eval=null", "synth.rounds=1", "synth.steer=run"]
    said = rollstream("synth", "synth.yaml", *steered, cwd=task).stdout
    assert f"steering by the pass rates of {len(rates)} tasks" in said
    asked = json.loads((task / "asked.jsonl").read_text().splitlines()[0])
    assert sum(kind["tasks"] for kind in asked["steering"].values()) == len(rates)
