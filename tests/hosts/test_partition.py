"""Roles started by hand on three hosts that share no disk, and a network that splits."""

import json
import os
import signal
import time

import pytest

from tests.support.cli import COMMAND, wait_until
from tests.support.s3 import start_s3

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

SETTINGS = ["train.ranks=2", "train.nodes=2", "train.zero_stage=3", "train.checkpoint_every=3"]
SETTINGS += ["train.lr=1e-4", "advantage.drop_no_signal=false", "train.steps=100000"]
SETTINGS += ["run.dir=/mnt/run", "kafka.timeout=100"]
# As systemd or Kubernetes would.
RESTARTING = ["sh", "-c", 'until "$@"; do echo "exited with $?"; sleep 1; done', "-"]


def test_a_trainer_on_two_hosts_goes_on_after_a_partition_heals(task, network):
    hub, one, two = hosts = [network.host(name) for name in ("hub", "one", "two")]
    bootstrap = hub.start_kafka()
    env, uri = start_s3(hub)
    for host in hosts:
        host.env |= env
        host.mounts["/mnt"] = host.folder
    recipe = [task / "tiny.yaml", *SETTINGS, f"kafka.bootstrap={bootstrap}", f"store.uri={uri}"]

    def start(host, role, **variables):
        host.start(f"{role}.log", *RESTARTING, *COMMAND, "run", role, *recipe, env=variables)

    def read(command, *arguments):
        where = ["tiny", *arguments, "--bootstrap", bootstrap, "--json"]
        return [json.loads(line) for line in hub.rollstream(command, *where).stdout.splitlines()]

    def version():
        return read("ledger")[0]["version"]

    def go_on(steps=3):
        goal = version() + steps
        wait_until(lambda: time.sleep(3) or version() >= goal, seconds=400)

    def exits(host):
        return (host.folder / "trainer.log").read_text().count("exited with")

    for role in ("dispatcher", "grouper", "masker"):
        start(hub, role)
    start(one, "trainer", NODE_RANK="0")
    start(two, "trainer", NODE_RANK="1")
    start(two, "rollout")
    wait_until(lambda: "is joining" in (hub.folder / "dispatcher.log").read_text())
    go_on(4)

    # A short one, around the host that commits and uploads.
    one.cut_off()
    time.sleep(5)
    stalled = version()
    time.sleep(45)  # past the time-outs of Kafka's client
    assert version() == stalled
    one.connect()
    go_on()
    assert (exits(one), exits(two)) == (0, 0)

    # A long one, in which the other side also loses its rank, so that no socket ever tells.
    two.cut_off()
    for pid in one.pids():
        with open(f"/proc/{pid}/environ", "rb") as variables:
            if b"RANK=0" in variables.read().split(b"\0"):
                os.kill(pid, signal.SIGKILL)
    wait_until(lambda: exits(two), seconds=300)
    two.connect()
    go_on()

    for host in (one, two):
        host.cut_off()
    time.sleep(3)
    (counts,) = read("ledger")
    events = read("tail", "weights", "--from-start", "--no-follow")
    notices = [each["message"] for each in read("tail", "metrics", "--from-start", "--no-follow")]
    print(counts, "exits:", exits(one), exits(two))
    assert [each["version"] for each in events] == list(range(1, counts["version"] + 1))
    assert (counts["trained"], counts["trained_twice"]) == (4 * counts["version"], 0)
    tickets = {each["group"] for each in read("tail", "tasks", "--from-start", "--no-follow")}
    assert counts["trained"] + sum(counts["dropped"].values()) + counts["open"] == len(tickets)
    assert counts["open"] <= 12
    assert any("resuming at version" in each for each in notices)
    assert not any("going on from the published weights" in each for each in notices)
