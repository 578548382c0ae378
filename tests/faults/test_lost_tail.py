"""The same `up` command, after the ends were cut off the broker's segment files."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from rollstream.log.ledger import open_groups, read_ledger
from rollstream.log.positions import highest_ticket
from rollstream.log.topics import Topic
from rollstream.runs.attach import attach
from rollstream.schemas.base import ticket_group
from tests.support.cli import COMMAND, in_background, rollstream, wait_until, write_task
from tests.support.faults.segments import cut
from tests.support.kafka import records

pytestmark = pytest.mark.slow

UP = ["up", "tiny.yaml", "run.dir=run", "masker.score=false", "train.lr=1e-4"]
# No ticket may end by its deadline, and no rollout of a lost version by its age.
UP += ["rollout.deadline=100000", "staleness.max_lag=1000", "advantage.drop_no_signal=false"]
STEPS = 14
EVERYTHING = {"tiny.tasks": 1, "tiny.trajectories": 9, "tiny.groups": 7, "tiny.samples": 4}
EVERYTHING |= {"tiny.weights": 5, "tiny.control": 9, "tiny.metrics": 50, "tiny.masker-state": 2}
EVERYTHING |= {"__consumer_offsets": 3, "__transaction_state": 7}


def kill_all(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for each in family:
        each.suspend()
    for each in family:
        each.kill()
    psutil.wait_procs(family[1:], 10)


def steps_shown(text):
    return [int(each) for each in re.findall(r"step +(\d+)/", text)]


@pytest.fixture(scope="module")
def crashed(tmp_path_factory, tiny_model):
    """A run that was killed soon after a checkpoint, and the highest version that it showed."""
    folder = write_task(tmp_path_factory.mktemp("crashed"), tiny_model)
    with in_background(*UP, "train.steps=1000", "train.checkpoint_every=12", cwd=folder) as up:
        wait_until(lambda: STEPS in steps_shown((folder / "up.out").read_text()))
        kill_all(up)
    (folder / "run").rename(folder / "as-it-was")
    return folder, max(steps_shown((folder / "up.out").read_text()))


@pytest.fixture
def run(crashed):
    shutil.rmtree(crashed[0] / "run", ignore_errors=True)
    return shutil.copytree(crashed[0] / "as-it-was", crashed[0] / "run")


def check_the_log(run, used, last):
    """Returns the versions that are missing. None up to `used` may have been committed again."""

    async def read():
        async with attach(str(run), None) as attached:
            log = attached.log
            samples = {entry.span: entry.record async for entry in log.scan(Topic.SAMPLES)}
            awaited = {ticket_group(t.number) for t in (await highest_ticket(log)).dispatcher.open}
            assert await open_groups(log, 0) <= awaited
            assert (await read_ledger(log)).trained_twice == 0
            return await records(log, Topic.WEIGHTS), samples, await records(log, Topic.CONTROL)

    events, samples, control = asyncio.run(read())
    versions = [event.version for event in events]
    assert versions == sorted(set(versions))
    assert versions[-1] == last
    repaired = min(each.time for each in control if each.type == "loss")
    later = [event for event in events if event.time > repaired]
    assert later[0].version > used
    missing = set(range(1, last)) - set(versions)
    trained = [samples[span] for event in later for span in event.spans]
    assert trained
    assert missing.isdisjoint(version for sample in trained for version in sample.versions)
    return missing


@pytest.mark.parametrize(
    ("cuts", "remembers", "words"),
    [
        pytest.param({"tiny.weights": 10}, False, "goes on from the checkpoint", id="weights"),
        pytest.param({"tiny.weights": 1}, True, "goes on from", id="marker"),
        pytest.param({"tiny.tasks": 2}, False, "of tasks", id="tasks"),
        pytest.param({"tiny.trajectories": 12}, False, "of trajectories", id="trajectories"),
        pytest.param({"tiny.groups": 6, "tiny.samples": 6}, False, "of samples", id="outputs"),
        pytest.param(EVERYTHING, True, "of control", id="everything"),
    ],
)
def test_a_run_goes_on_and_says_what_was_lost(crashed, run, cuts, remembers, words):
    folder, used = crashed
    if not remembers:  # as with roles that were started by hand
        (run / "ends.json").unlink()
    for topic, batches in cuts.items():
        cut(run / "kafka", topic, batches)
    last = used + 10
    command = [*COMMAND, *UP, f"train.steps={last}", "train.checkpoint_every=12"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    output = result.stdout + result.stderr
    print(output)
    assert result.returncode == 0
    assert "has lost its last records" in output
    assert words in output
    assert "restarting" not in output
    missing = check_the_log(run, used, last)
    if "tiny.weights" in cuts:
        assert missing
    else:  # files that were on their way may as well have been committed, for all that is known
        assert len(missing) <= 1
        assert all(version > used for version in missing)


def test_a_broker_that_comes_back_without_its_tail_while_the_run_is_up(crashed, run):
    folder, used = crashed
    said = (folder / "again.out").read_text
    last = used + 60
    with in_background(*UP, f"train.steps={last}", cwd=folder, output="again.out") as up:
        wait_until(lambda: used + 3 in steps_shown(said()))
        up.send_signal(signal.SIGSTOP)
        (broker,) = json.loads((run / "run.json").read_text())["pids"]["broker"]
        os.kill(broker, signal.SIGKILL)
        wait_until(lambda: psutil.Process(broker).status() == psutil.STATUS_ZOMBIE)
        used = max(steps_shown(said()))
        for topic in ("tiny.weights", "tiny.tasks"):
            cut(run / "kafka", topic, 12)
        up.send_signal(signal.SIGCONT)
        assert up.wait(280) == 0, said()
    assert "starting every role again" in said()
    assert check_the_log(run, used, last)
    assert "was lost" in rollstream("explain", "run", used, cwd=folder).stdout
