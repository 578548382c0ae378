"""`up` on real Ray and real Slurm, with a trainer of two nodes."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.cli import COMMAND, wait_until
from tests.support.s3 import start_s3
from tests.support.schedulers import start_ray, start_slurm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SETTINGS = ["train.ranks=2", "train.nodes=2", "train.zero_stage=2", "scheduler.cpus=1"]
SETTINGS += ["train.lr=1e-4", "advantage.drop_no_signal=false", "train.checkpoint_every=2"]


def roles_on(*hosts):
    """Each `rollstream run` process, with its role, rank and host."""
    found = []
    for host in hosts:
        for pid in host.pids():
            with suppress(psutil.Error):
                words = (process := psutil.Process(pid)).cmdline()
                if words[1:5] == ["-P", "-m", "rollstream", "run"]:
                    found.append((words[5], process.environ().get("RANK"), host.name, pid))
    return found


def exercise(task, head, nodes, *settings):
    """Kills a rank, kills `up`, stops it, and lets the same command finish. Returns its roles."""
    command = ["up", task / "tiny.yaml", "run.dir=run", f"kafka.host={head.address}", *SETTINGS]
    up = head.start("up.out", *COMMAND, *command, *settings, "train.steps=1000")
    said = (head.folder / "up.out").read_text

    def steps():
        assert up.poll() is None, said()
        return said().count("/1000 ")

    wait_until(lambda: steps() >= 3, seconds=400)
    roles = roles_on(*nodes)
    (pid,) = [pid for role, rank, _, pid in roles if (role, rank) == ("trainer", "1")]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: "resuming at version" in said(), seconds=300)
    before = steps()
    wait_until(lambda: steps() > before)
    assert "bit for bit" not in said()
    assert said().count("restarting it") == 1
    (crash,) = json.loads(head.rollstream("status", "run", "--json").stdout)["crashes"]
    assert crash["role"] == "trainer" and crash["cause"] in said()

    up.kill()
    wait_until(lambda: not roles_on(head, *nodes), seconds=60)
    seldom = ["train.steps=1000", "train.checkpoint_every=1000"]  # so that the stop must save one
    up = head.start("up.out", *COMMAND, *command, *settings, *seldom)
    before = steps()
    wait_until(lambda: steps() > before, seconds=400)
    up.terminate()
    assert up.wait(180) == 130
    assert "saved a checkpoint of version" in said()
    wait_until(lambda: not roles_on(head, *nodes), seconds=60)
    version = json.loads(head.rollstream("ledger", "run", "--json").stdout)["version"]
    output = head.rollstream(*command, *settings, f"train.steps={version + 2}").stdout
    assert f"trained to version {version + 2}" in output
    wait_until(lambda: not roles_on(head, *nodes), seconds=60)
    counts = json.loads(head.rollstream("ledger", "run", "--json").stdout)
    assert (counts["trained"], counts["trained_twice"]) == (4 * (version + 2), 0)
    return roles


def test_a_run_on_three_ray_nodes_that_share_no_run_folder(task, network):
    head = network.host("head")
    (head.folder / "run").mkdir()
    nodes = [network.host(name) for name in ("one", "two")]
    for node in nodes:
        (node.folder / "run").mkdir()
        node.mounts[head.folder / "run"] = node.folder / "run"
    start_ray(head, *nodes)
    env, uri = start_s3(head)
    head.env |= env
    roles = exercise(task, head, nodes, "scheduler.type=ray", f"store.uri={uri}")
    assert {role for role, *_ in roles} == {"rollout", "grouper", "masker", "trainer"}
    assert {host for _, rank, host, _ in roles if rank} == {"one", "two"}


def test_a_run_on_slurm(task, network):
    start_slurm(node := network.host("node"))
    exercise(task, node, [node], "scheduler.type=slurm")
    wait_until(lambda: not node.run("squeue", "-h").stdout, seconds=60)
    jobs = node.run("squeue", "-h", "--states=all", "-o%j").stdout.split()
    assert set(jobs) == {f"tiny.{role}" for role in ("rollout", "grouper", "masker", "trainer")}

    inside = ["scheduler.type=slurm", "kafka.host=node", "scheduler.cpus=1", "train.steps=1"]
    command = [*COMMAND, "up", task / "tiny.yaml", "run.name=inside", *inside]
    assert "trained to version 1" in node.run("salloc", "--ntasks=4", *command).stdout
    assert len(node.run("squeue", "-h", "--states=all").stdout.splitlines()) == len(jobs) + 1

    refused = ["scheduler.type=slurm", "kafka.host=node", "scheduler.args=-p nowhere"]
    result = node.rollstream("up", task / "tiny.yaml", *refused, "run.restarts=0", code=1)
    assert "Invalid partition" in result.stderr
