import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from rollstream.log.ledger import read_ledger
from rollstream.log.topics import Topic
from tests.support.cli import in_background, ledger, tail, wait_until
from tests.support.kafka import send_raw, wait_for_records

SCRIPTS = Path(__file__).parents[2] / "examples/kafka"


def rollout(group, number):
    reply = {"tokens": [10 + number, 1], "logprobs": [-3.8, -3.9], "version": 0}
    segments = [{"tokens": [2, 20, 3]}, reply]
    identity = {"format": 1, "group": group, "rollout": f"{group}-{number}"}
    yield identity | {"type": "trajectory", "group_size": 2, "segments": segments}
    yield identity | {"type": "reward", "reward": number}


@pytest.mark.slow
async def test_roles_started_one_by_one_train_on_plain_json(log, bootstrap, tiny_model, tmp_path):
    recipe = {
        "run": {"name": log.name},
        "kafka": {"bootstrap": bootstrap},
        "model": {"path": str(tiny_model), "device": "cpu"},
        "masker": {"score": False},
        "train": {"steps": 2, "groups_per_step": 1, "ranks": 2},
    }
    (tmp_path / "outside.yaml").write_text(json.dumps(recipe))
    await send_raw(log, Topic.TRAJECTORIES, b"garbage")
    await send_raw(log, Topic.SAMPLES, b"garbage")
    for record in (each for group in "ab" for number in (0, 1) for each in rollout(group, number)):
        await send_raw(log, Topic.TRAJECTORIES, json.dumps(record).encode())

    with ExitStack() as stack:
        roles = [
            stack.enter_context(
                in_background("run", role, "outside.yaml", cwd=tmp_path, output=role)
            )
            for role in ("grouper", "masker", "trainer")
        ]
        assert [role.wait(180) for role in roles] == [0, 0, 0], (tmp_path / "trainer").read_text()
    counts = ledger(log.name, "--bootstrap", bootstrap, cwd=tmp_path)
    assert (counts["version"], counts["trained"], counts["open"]) == (2, 2, 0)
    assert counts["rejected_records"] == {"unreadable": 2}


@pytest.mark.slow
async def test_outside_agents_cannot_bypass_the_staleness_limit(log, bootstrap, task):
    for record in (each for group in range(10) for n in (0, 1) for each in rollout(f"g{group}", n)):
        await send_raw(log, Topic.TRAJECTORIES, json.dumps(record).encode())
    settings = ["data=null", "reward=null", "masker.score=false", "train.groups_per_step=2"]
    settings += ["staleness.run_ahead=0", f"run.name={log.name}", f"kafka.bootstrap={bootstrap}"]
    with in_background("up", "tiny.yaml", *settings, cwd=task):
        await wait_for_records(log, Topic.DROPS, 8)
        counts = await read_ledger(log)
    assert (counts.version, counts.trained, counts.dropped, counts.open) == (1, 2, {"stale": 8}, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "script"), [("kcat", ["sh", "produce.sh"]), ("node", ["node", "produce.mjs"])]
)
def test_the_example_scripts_get_a_group_trained(task, program, script):
    if not shutil.which(program) or (program == "node" and not (SCRIPTS / "node_modules").exists()):
        pytest.skip(f"needs {program}; for node, also `npm install --prefix examples/kafka`")
    lines = [json.dumps(each) + "\n" for number in (0, 1) for each in rollout(program, number)]
    (task / "group.jsonl").write_text("".join(lines))
    settings = [
        "data=null",
        "reward=null",
        "masker.score=false",
        "train={steps: 1, groups_per_step: 1}",
    ]
    with in_background("up", "tiny.yaml", "run.dir=run", *settings, cwd=task) as up:
        wait_until((task / "run/run.json").exists)
        subprocess.run([*script, task / "run", task / "group.jsonl"], cwd=SCRIPTS, check=True)
        assert up.wait(180) == 0
    assert [event["groups"] for event in tail("weights", "run", cwd=task)] == [[program]]
