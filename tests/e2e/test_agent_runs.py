"""An agent that imports only `openai`, in another process, through the whole loop."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import assert_learned, in_background, ledger, rollstream, tail, wait_until

ROOT = Path(__file__).parents[2]
AGENT = """
import openai

connections = openai.DefaultAsyncHttpxClient()

async def run(task, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=connections)
    question = {"role": "user", "content": task["prompt"]}
    reply = await client.chat.completions.create(model="any", messages=[question])
    return sum(map(str.isdigit, reply.choices[0].message.content)) / 6
"""


@pytest.mark.slow
def test_a_function_teaches_the_tiny_model_though_its_gateway_is_killed(task, on_cluster):
    (task / "agent.py").write_text(AGENT)
    settings = [
        "reward=null",
        "agent.function=agent.py:run",
        "gateway.port=0",
        "masker.score=false",
    ]
    with in_background("up", "tiny.yaml", *settings, *on_cluster, cwd=task) as up:
        wait_until(lambda: "step  3/12" in (task / "up.out").read_text())
        os.kill(
            json.loads((task / "run/run.json").read_text())["pids"]["gateway"][0], signal.SIGKILL
        )
        assert up.wait(240) == 0, (task / "up.out").read_text()
    assert_learned(tail("trajectories", "run", cwd=task))
    counts = ledger("run", cwd=task)
    assert (counts["trained"], counts["trained_twice"], counts["failed_rollouts"]) == (48, 0, {})


@pytest.mark.slow
def test_try_runs_the_example_command_without_a_broker(task):
    shutil.copy(ROOT / "examples/agents/ask.py", task)
    settings = ["agent.command=python ask.py", "rollout.group_size=2", "--groups", "1"]
    output = rollstream("try", "tiny.yaml", *settings, cwd=task).stdout
    assert "user: say" in output
    assert "mean reward" in output


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_remote_agent_teaches_the_real_model():
    command = [sys.executable, "-m", "benchmarks.agent", "remote"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
