"""Stopping, killing and resuming `up`."""

import json
import os
import signal

import psutil
import pytest

from tests.support.cli import alive, in_background, ledger, rollstream, tail, wait_until

# Never solved and never short of groups, so that it runs until it is told to stop.
ENDLESS = ["train.lr=1e-5", "advantage.drop_no_signal=false", "train.steps=100000"]
ROLES = {"dispatcher", "rollout", "grouper", "masker", "trainer"}


def printed(task, words):
    return lambda: words in (task / "up.out").read_text()


def status(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.mark.slow
def test_ctrl_c_stops_everything_and_the_same_command_goes_on(task):
    settings = ["tiny.yaml", *ENDLESS, "train.checkpoint_every=3"]
    with in_background("up", *settings, cwd=task) as up:
        wait_until(printed(task, " 5/100000"))
        family = psutil.Process(up.pid).children(recursive=True)
        pids = status(task / "runs/tiny")["pids"]
        assert set(pids) == ROLES | {"broker"}
        assert {pid for each in pids.values() for pid in each} <= {each.pid for each in family}
        sockets = [c for p in alive(family) for c in p.net_connections() if c.status == "LISTEN"]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        assert "already up" in rollstream("up", *settings, cwd=task, code=2).stderr
        assert (
            "other settings" in rollstream("run", "rollout", "tiny.yaml", cwd=task, code=2).stderr
        )

        with in_background("tail", "runs/tiny", "weights", cwd=task, output="tail.out") as follower:
            wait_until(lambda: (task / "tail.out").read_text().count("weights v") > 11)
            up.send_signal(signal.SIGINT)
            assert up.wait(60) == 130
            assert follower.wait(60) == 0
    assert not alive(family)
    assert "Traceback" not in (task / "up.out").read_text()
    assert not (task / "runs/tiny/run.json").exists()

    stopped_at = ledger("runs/tiny", cwd=task)["version"]
    output = rollstream("up", *settings, f"train.steps={stopped_at + 4}", cwd=task).stdout
    assert f"resuming at version {stopped_at}" in output
    assert "bit for bit" not in output
    counts = ledger("runs/tiny", cwd=task)
    assert (counts["trained"], counts["trained_twice"]) == (4 * (stopped_at + 4), 0)
    assert counts["dropped"] == {}
    slots = [(each["group"], each["slot"]) for each in tail("trajectories", "runs/tiny", cwd=task)]
    assert len(slots) == len(set(slots))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_after_ctrl_c_no_step_is_trained_again_and_the_run_replays(task, ranks):
    settings = ["tiny.yaml", *ENDLESS, "train.checkpoint_every=1000", f"train.ranks={ranks}"]
    with in_background("up", *settings, "train.keep_every=2", cwd=task) as up:
        wait_until(printed(task, " 7/100000"))
        up.send_signal(signal.SIGINT)
        assert up.wait(60) == 130
    last = ledger("runs/tiny", cwd=task)["version"]
    output = rollstream("up", *settings, f"train.steps={last + 2}", cwd=task).stdout
    assert f"resuming at version {last}; logged steps to train again: 0" in output
    replayed = json.loads(rollstream("replay", "runs/tiny", "--json", cwd=task).stdout)
    assert replayed["same"] == list(range(1, last + 3))
    rollstream("export", "runs/tiny", "second", "--version", "2", cwd=task)
    rollstream("export", "runs/tiny", "third", "--version", "3", cwd=task, code=2)


@pytest.mark.slow
def test_a_run_that_ends_early_has_a_checkpoint_of_its_last_version(task):
    rollstream("up", "tiny.yaml", "train.steps=1000", "train.checkpoint_every=1000", cwd=task)
    last = ledger("runs/tiny", cwd=task)["version"]
    (checkpoint,) = (task / "runs/tiny/checkpoints").iterdir()
    assert last < 1000 and checkpoint.name.startswith(f"v{last:06}")


def test_no_process_outlives_a_killed_supervisor(task):
    with in_background("up", "tiny.yaml", *ENDLESS, cwd=task) as up:
        wait_until(printed(task, "rollout is ready"))
        family = psutil.Process(up.pid).children(recursive=True)
        assert len(family) > len(ROLES) + 1
        os.kill(status(task / "runs/tiny")["pids"]["grouper"][0], signal.SIGSTOP)
        up.kill()
    wait_until(lambda: not alive(family), seconds=10)
