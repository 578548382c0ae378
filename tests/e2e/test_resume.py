"""The same `up` command after a crash, after a change, and with --fresh."""

import json
import shutil
import subprocess
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from tests.support.cli import COMMAND, in_background, ledger, rollstream, tail, wait_until

RUN = "runs/tiny"
# Tasks 3 and 7 take for ever, while the file `slow` is there.
REWARD = """
import asyncio, os

async def reward(task, transcript):
    while task["number"] in (3, 7) and os.path.exists("slow"):
        open(f"started-{task['number']}", "w").close()
        await asyncio.sleep(0.1)
    return sum(character.isdigit() for character in transcript[-1]["content"]) / 6
"""


@pytest.mark.slow
def test_after_kill_9_of_everything_it_goes_on_with_other_ranks(task):
    rows = [json.dumps({"prompt": f"say {n}", "number": n}) + "\n" for n in range(20)]
    (task / "tasks.jsonl").write_text("".join(rows))
    (task / "reward.py").write_text(REWARD)
    (task / "slow").touch()
    settings = ["tiny.yaml", "advantage.drop_no_signal=false", "staleness.max_lag=100"]
    settings += ["train.lr=1e-4", "train.checkpoint_every=4", "masker.score=false"]
    with in_background("up", *settings, "train.steps=1000", cwd=task) as up:
        wait_until(lambda: " 6/1000" in (task / "up.out").read_text())
        assert len(list(task.glob("started-*"))) == 2
        family = [psutil.Process(up.pid), *psutil.Process(up.pid).children(recursive=True)]
        for process in family:
            process.kill()
        psutil.wait_procs(family[1:], 10)
    (task / "slow").unlink()

    layout = ["train.ranks=2", "train.zero_stage=3"]
    output = rollstream("up", *settings, *layout, "train.steps=30", cwd=task).stdout
    assert "train.ranks has changed from 1 to 2" in output
    assert "resuming at version" in output

    events = tail("weights", RUN, cwd=task)
    assert [event["version"] for event in events] == list(range(1, 31))
    trained = Counter(group for event in events for group in event["groups"])
    epoch = [ticket for ticket in tail("tasks", RUN, cwd=task) if ticket["number"] < 20]
    assert sorted(ticket["task"]["row"]["number"] for ticket in epoch) == list(range(20))
    assert [trained[ticket["group"]] for ticket in epoch] == [1] * 20
    assert set(trained.values()) == {1}
    slots = [(each["group"], each["slot"]) for each in tail("trajectories", RUN, cwd=task)]
    assert len(slots) == len(set(slots))
    assert "had another layout" in rollstream("replay", RUN, cwd=task).stdout


@pytest.mark.slow
def test_changes_are_reported_or_refused_and_fresh_keeps_the_old_run(task, tiny_model, on_cluster):
    shutil.copytree(tiny_model, task / "model")
    up = ["up", "tiny.yaml", *on_cluster, "model.path=model", "masker.score=false"]
    synchronous = [*up, "staleness.run_ahead=0"]
    rollstream(*synchronous, "train.steps=3", cwd=task)

    (newest,) = task.glob("run/weights/v000003-*/model.safetensors")
    newest.write_bytes(b"")
    with (task / "tasks.jsonl").open("a") as file:
        file.write('{"prompt": "say nine"}\n')
    output = rollstream(*synchronous, "train.steps=4", "train.lr=1e-3", cwd=task).stdout
    for words in ("the data has changed", "train.lr has changed", "wrote them again"):
        assert words in output
    assert "reward code" not in output
    assert tail("weights", "run", cwd=task)[3]["metrics"]["lag_max"] == 0
    # Each step is trained again under the recipe that it had.
    assert "all 4 versions" in rollstream("replay", "run", cwd=task).stdout

    assert "run.seed=" in rollstream(*up, "run.seed=77", cwd=task, code=2).stderr
    tokenizer = json.loads((task / "model/tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (task / "model/tokenizer.json").write_text(json.dumps(tokenizer))
    assert "the tokenizer in model.path" in rollstream(*up, cwd=task, code=2).stderr

    assert "earlier/1" in rollstream(*up, "--fresh", "train.steps=2", cwd=task).stdout
    assert "already finished" in rollstream(*up, "train.steps=2", cwd=task).stdout
    assert [ledger(run, cwd=task)["version"] for run in ("run", "run/earlier/1")] == [2, 4]
    assert len(list(task.glob("run/earlier/1/weights/*/model.safetensors"))) == 3


@pytest.mark.slow
def test_a_second_up_from_another_folder_is_refused(task, on_cluster):
    settings = ["tiny.yaml", *on_cluster, "data=null", "reward=null", "masker.score=false"]
    with in_background("up", *settings, cwd=task):
        wait_until(lambda: "grouper is ready" in (task / "up.out").read_text())
        result = rollstream("up", *settings, "run.dir=other", cwd=task, code=2)
        assert f"is already up in {task / 'run'}" in result.stderr

        wait_until(lambda: "waits for outside producers" in (task / "up.out").read_text())

        def status():
            return json.loads(rollstream("status", "run", "--json", cwd=task).stdout)

        wait_until(lambda: "waits for outside producers" in status()["bottleneck"], 30)
        assert {each["state"] for each in status()["roles"].values()} == {"up"}

        (name,) = status()["roles"]["trainer"]["processes"]
        psutil.Process(int(name.rpartition(":")[2])).kill()
        wait_until(lambda: "restarting it" in (task / "up.out").read_text())
        assert name not in status()["roles"]["trainer"]["processes"]


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["trainer-first", "trainer-last"])
def test_roles_resume_in_either_order_with_nothing_queued(task, on_cluster, order):
    settings = ["tiny.yaml", *on_cluster, "staleness.run_ahead=0"]
    rollstream("up", *settings, "train.steps=3", cwd=task)
    began = len(tail("metrics", "run", cwd=task))

    def ready():
        return [m["role"] for m in tail("metrics", "run", cwd=task)[began:] if m["name"] == "ready"]

    with ExitStack() as stack:
        for role in ["trainer", "masker", "grouper", "rollout", "dispatcher"][::order]:
            start = in_background("run", role, *settings, "train.steps=4", cwd=task, output=role)
            process = stack.enter_context(start)
            wait_until(lambda role=role: role in ready())
        assert process.wait(120) == 0
    last = tail("weights", "run", cwd=task)[-1]
    assert (last["version"], last["metrics"]["lag_max"]) == (4, 0)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_run_whose_log_was_cut_resumes_replays_and_forks(task):
    settings = ["tiny.yaml", "kafka.keep_gb=0.001", "train.checkpoint_every=10", "train.lr=1e-5"]
    settings += ["advantage.drop_no_signal=false", "staleness.max_lag=100"]
    with in_background("up", *settings, "train.steps=1000", cwd=task):
        wait_until(lambda: " 205/1000" in (task / "up.out").read_text())
    assert "bit for bit" not in rollstream("up", *settings, "train.steps=230", cwd=task).stdout

    counts = ledger(RUN, cwd=task)
    assert (counts["trained"], counts["trained_twice"], counts["dropped"]) == (920, 0, {})
    assert "kafka.keep_gb" in rollstream("explain", RUN, "1", cwd=task, code=2).stderr
    assert "came out bit for bit" in rollstream("replay", RUN, cwd=task).stdout
    rollstream("replay", RUN, "--into", "fork", cwd=task)
    newest = [tail("weights", run, cwd=task)[-1] for run in (RUN, "fork")]
    assert len({(each["version"], each["checksum"]) for each in newest}) == 1


@pytest.mark.slow
def test_up_is_refused_beside_roles_that_were_started_by_hand(task, on_cluster):
    place = dict(each.split("=") for each in on_cluster)
    watch = [*COMMAND, "tail", place["run.name"], "control", "--no-follow", "--json"]
    watch += ["--bootstrap", place["kafka.bootstrap"]]
    with in_background("run", "dispatcher", "tiny.yaml", *on_cluster, cwd=task):
        wait_until(lambda: "inputs" in subprocess.run(watch, capture_output=True, text=True).stdout)
        result = rollstream("up", "tiny.yaml", *on_cluster, cwd=task, code=2)
    assert "is already up" in result.stderr
