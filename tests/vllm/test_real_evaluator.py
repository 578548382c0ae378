"""A run whose evaluator starts a real vLLM server of its own."""

import json

import psutil
import pytest

from tests.support.cli import alive, in_background, rollstream, wait_until, write_task
from tests.support.kafka import broker_in_background
from tests.support.real_vllm import without_network
from tests.support.vllm import write_tied_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SETTINGS = ["rollout.engine=vllm", "data.eval=tasks.jsonl", "train.steps=2", "train.lr=0.05"]
SETTINGS += ["advantage.drop_no_signal=false", "masker.score=false", "run.dir=run"]


def replies(file, version):
    rows = map(json.loads, file.read_text().splitlines())
    return {row["row"]: row["completion"] for row in rows if row["version"] == version}


def test_its_greedy_replies_are_the_local_engines(tmp_path):
    with without_network(), broker_in_background(tmp_path / "kafka") as bootstrap:
        task, family = write_task(tmp_path, write_tied_model(tmp_path / "model")), set()
        settings = [*SETTINGS, f"kafka.bootstrap={bootstrap}"]
        with in_background("up", "tiny.yaml", *settings, cwd=task) as up:
            process = psutil.Process(up.pid)

            def has_ended():
                family.update(process.children(recursive=True))
                return up.poll() is not None

            wait_until(has_ended, seconds=700)
        said = (task / "up.out").read_text()
        assert up.returncode == 0 and "restarting it" not in said, said
        wait_until(lambda: not alive(family), seconds=10)
        rollstream("export", "run", "logged.jsonl", "--held-out", cwd=task)
        rollstream("eval", "run", "rollout.engine=local", "--save", "local.jsonl", cwd=task)

    assert next(task.glob("run/logs/evaluator-server*")).read_text()
    first, last = (replies(task / "logged.jsonl", version) for version in (0, 2))
    assert len(first) == 4 and first != last == replies(task / "local.jsonl", 2)
