"""A run makes progress, or stops with the cause."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.cli import in_background, ledger, rollstream, sabotage, tail, wait_until

LIGHT = ["tiny.yaml", "masker.score=false"]

BROKEN_ENGINE = """
from rollstream.engines.local.scheduler import Scheduler

def step(*_):
    raise RuntimeError("the device fell off the bus")

Scheduler.step = step
"""
MUTE_ENGINE = """
import asyncio
from rollstream.engines.local import LocalEngine

LocalEngine.generate = lambda *_: asyncio.Event().wait()
"""
ONE_CALL_IS_LOST = """
import asyncio
from rollstream.producers.rollout.single_turn import SingleTurn

run = SingleTurn.run

async def unless_lost(self, job, deadline):
    if (job.group, job.slot) == ("ticket-5", 3):
        raise asyncio.CancelledError
    return await run(self, job, deadline)

SingleTurn.run = unless_lost
"""
NAN_IN_THE_THIRD_STEP = """
from itertools import count
import rollstream.trainer.objective as objective

loss, calls = objective.policy, count(1)

def spoilt(*arguments):
    value, tally = loss(*arguments)
    if next(calls) == 3:
        value.register_hook(lambda slope: slope * float("nan"))
    return value, tally

objective.policy = spoilt
"""


def failure(task, on_cluster, *overrides, env=None):
    result = rollstream("up", *LIGHT, *on_cluster, *overrides, cwd=task, code=1, env=env)
    (message,) = result.stderr.splitlines()
    return message, result.stdout


def write_reward(task, expression):
    (task / "reward.py").write_text(f"def reward(task, transcript):\n    return {expression}\n")


@pytest.mark.slow
def test_a_reward_that_always_raises(task, on_cluster):
    write_reward(task, "task['answer']")
    message, _ = failure(task, on_cluster)
    for words in ("KeyError", "'answer'", "reward.py:2", "tasks.jsonl:"):
        assert words in message


@pytest.mark.slow
def test_a_reward_that_is_always_zero_and_then_always_one(task, on_cluster):
    write_reward(task, "0")
    message, _ = failure(task, on_cluster, "run.patience=16")
    assert "dropped in a row (no_signal): all 8 rollouts got the reward 0" in message

    write_reward(task, "1")
    output = rollstream("up", *LIGHT, *on_cluster, "run.patience=16", cwd=task).stdout
    assert "the reward code has changed" in output
    assert "the task is solved" in output


@pytest.mark.slow
def test_an_engine_that_crashes_is_restarted_and_then_given_up(task, on_cluster):
    env = sabotage(task, "rollout", BROKEN_ENGINE)
    message, output = failure(task, on_cluster, "run.restarts=1", env=env)
    assert "gave up after the rollout failed 2 times in a row" in message
    assert "the device fell off the bus" in message
    assert output.count("restarting it") == 1


@pytest.mark.slow
def test_an_engine_that_never_answers(task, on_cluster):
    env = sabotage(task, "rollout", MUTE_ENGINE)
    message, _ = failure(task, on_cluster, "rollout.deadline=20", env=env)
    assert "dropped in a row (expired)" in message


@pytest.mark.slow
def test_a_cancelled_rollout_expires_and_frees_its_ticket(task, on_cluster):
    env = sabotage(task, "rollout", ONE_CALL_IS_LOST)
    settings = ["rollout.deadline=40", "staleness.run_ahead=0", "train.steps=4"]
    rollstream("up", *LIGHT, *on_cluster, *settings, cwd=task, env=env)
    (drop,) = [each for each in tail("drops", "run", cwd=task) if each["reason"] == "expired"]
    assert drop["group"] == "ticket-5"
    assert "7 of 8" in drop["detail"]
    assert ledger("run", cwd=task)["version"] == 4


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_is_never_published(task, on_cluster):
    env = sabotage(task, "trainer", NAN_IN_THE_THIRD_STEP)
    message, output = failure(task, on_cluster, env=env)
    assert "the gradient is not finite" in message
    assert "restarting" not in output
    assert ledger("run", cwd=task)["version"] == 2
    assert sorted(path.name[:7] for path in task.glob("run/weights/*")) == ["v000001", "v000002"]


@pytest.mark.slow
def test_a_role_that_hangs_is_replaced(task, on_cluster):
    settings = [*LIGHT, *on_cluster, "run.hang_timeout=20", "train.steps=40", "train.lr=1e-5"]
    with in_background("up", *settings, cwd=task) as up:
        wait_until(lambda: " 3/40" in (task / "up.out").read_text())
        (pid,) = json.loads((task / "run/run.json").read_text())["pids"]["dispatcher"]
        os.kill(pid, signal.SIGSTOP)
        assert up.wait(120) == 0
    assert "the dispatcher process gave no heartbeat for 20 s" in (task / "up.out").read_text()


FULL_DISK = """
mount -t tmpfs -o size=120m none disk || exit 77
up() { "$0" -m rollstream up tiny.yaml run.dir=disk/run masker.score=false train.lr=1e-5 "$@"; }
up train.steps=1000 > first.out 2>&1 &
until grep -q ' 5/1000' first.out; do sleep 0.1; done
cat /dev/zero > disk/filler
wait $!; echo $? > first.code
up > full.out 2>&1; echo $? > full.code
rm disk/filler
up train.steps=60 > second.out 2>&1 && "$0" -m rollstream ledger disk/run --json > ledger.json
"""


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_it_resumes(task):
    (task / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace of its own")
    code = subprocess.run([*private, "bash", "-c", FULL_DISK, sys.executable], cwd=task).returncode
    if code == 77:
        pytest.skip("cannot mount a small disk")
    for attempt in ("first", "full"):
        output = (task / f"{attempt}.out").read_text()
        assert (task / f"{attempt}.code").read_text() == "1\n", output
        assert "is full" in output.splitlines()[-1]
        assert "Traceback" not in output
    assert code == 0, (task / "second.out").read_text()
    counts = json.loads((task / "ledger.json").read_text())
    assert (counts["version"], counts["trained"], counts["trained_twice"]) == (60, 240, 0)
    assert set(counts["dropped"]) <= {"no_signal"}
