"""explain, status, replay and forks, on one finished run."""

import json
import re
import uuid
from types import SimpleNamespace

import pytest

from tests.support.cli import ledger, rollstream, sabotage, tail, write_task

STEPS = 6
OTHER_ARITHMETIC = """
import torch

silu = torch.nn.functional.silu
torch.nn.functional.silu = lambda x, **_: silu(x) * (1 + 1e-6)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, bootstrap):
    folder = write_task(tmp_path_factory.mktemp("replayed"), tiny_model)
    name = f"replay-{uuid.uuid4().hex[:8]}"
    # Short replies in small groups, so that some groups have no signal.
    settings = ["rollout.group_size=3", "rollout.max_new_tokens=3", f"train.steps={STEPS}"]
    place = [f"kafka.bootstrap={bootstrap}", f"run.name={name}", "run.dir=run"]
    rollstream("up", "tiny.yaml", *place, *settings, cwd=folder)
    events = tail("weights", "run", cwd=folder)
    drops = [each for each in tail("drops", "run", cwd=folder) if each["time"] < events[-1]["time"]]
    return SimpleNamespace(folder=folder, name=name, events=events, drops=drops)


def fork(run, label, *arguments):
    name = f"{run.name}-{label}"
    rollstream("replay", "run", "--into", name, *arguments, cwd=run.folder)
    return name, tail("weights", name, cwd=run.folder)


def checksums(events):
    return {event["version"]: event["checksum"] for event in events}


def test_a_trained_group_is_explained_from_ticket_to_step(run):
    # The masker makes spot checks, so which groups it has scored is a matter of timing.
    scored = {s["group"] for s in tail("samples", "run", cwd=run.folder) if "scored_version" in s}
    *_, (group, version) = (
        (group, event["version"])
        for event in run.events
        for group in event["groups"]
        if group in scored
    )
    lines = rollstream("explain", "run", group, cwd=run.folder).stdout.splitlines()
    assert re.fullmatch(rf"{group} was trained into version {version}, at a lag of \d", lines[0])
    kinds = [line.split()[1] for line in lines[1:] if not line.startswith(" ")]
    assert kinds == ["ticket", *["trajectory"] * 3, "group", "sample", "weights"]
    text = "\n".join(lines)
    assert len(re.findall(r"reward \S+  advantage [+-]\S+\n +v\d: ", text)) == 3
    assert "tasks.jsonl:" in text
    assert "tokens ⟦masked⟧ under v" in text


def test_a_dropped_group_is_explained_with_its_text(run):
    output = rollstream("explain", "run", run.drops[0]["group"], cwd=run.folder).stdout
    assert "was dropped by the grouper (no_signal): all 3 rollouts got the reward" in output
    assert output.count("prompt: <user>say") == 3


def test_a_version_is_explained_by_its_ingredients(run):
    output = rollstream("explain", "run", "2", cwd=run.folder).stdout
    for words in (run.events[1]["checksum"], "(deleted)", "train.lr=0.003", "grad_norm="):
        assert words in output
    assert re.findall(r"(ticket-\d+)  sampled by version", output) == run.events[1]["groups"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["explain", "run", "99"], f"the newest is {STEPS}"),
        (["explain", "run", "nobody"], "has no group 'nobody'"),
        (["replay", "run", "--from", STEPS], f"from 0 to {STEPS - 1}"),
        (["replay", "run", "train.lr=1"], "add --into NAME"),
        (["replay", "run", "--into", "../up"], "run.name must be"),
        (["replay", "run", "--into", "f", "rollout.top_p=0.5"], "cannot change rollout.top_p"),
        (["replay", "run", "--into", "f", "train.lrr=1"], "did you mean train.lr"),
        (["replay", "run", "--into", "f", "--from", "1", "train.ranks=2"], "fork --from 0"),
        (["replay", "run", "--into", "run"], "holds a run already"),
    ],
)
def test_bad_input_is_named(run, arguments, words):
    assert words in rollstream(*arguments, cwd=run.folder, code=2).stderr
    assert not (run.folder / "f").exists()


def test_the_status_of_a_finished_run(run):
    status = json.loads(rollstream("status", "run", "--json", cwd=run.folder).stdout)
    assert status["version"] == STEPS
    assert status["log_bytes"] > 10_000
    assert {role["state"] for role in status["roles"].values()} == {"stopped"}
    assert "the run is over (done)" in rollstream("status", "run", cwd=run.folder).stdout


@pytest.mark.slow
def test_a_replay_notices_another_result(run):
    env = sabotage(run.folder, "replay", OTHER_ARITHMETIC)
    result = rollstream("replay", "run", cwd=run.folder, env=env, code=1)
    assert "version 1  DIFFERENT" in result.stdout
    assert "version 1 did not come out as it was published" in result.stderr


@pytest.mark.slow
def test_a_fork_with_no_change_is_its_parent_and_can_be_replayed(run, bootstrap):
    name, events = fork(run, "same", "--from", "2")
    assert checksums(events) == checksums(run.events[1:])
    assert "all 4 versions" in rollstream("replay", name, cwd=run.folder).stdout
    counts = ledger(name, cwd=run.folder)
    assert (counts["trained"], counts["open"]) == (16, 0)
    again = ["up", "tiny.yaml", f"run.name={name}", f"run.dir={name}"]
    result = rollstream(*again, f"kafka.bootstrap={bootstrap}", cwd=run.folder, code=2)
    assert "is a fork" in result.stderr


@pytest.mark.slow
def test_a_fork_with_another_reward_and_mask_makes_no_new_rollouts(run):
    (run.folder / "other.py").write_text(
        "def score(task, transcript):\n"
        "    assert task['prompt'] == transcript[0]['content']\n"
        "    return sum(map(ord, transcript[-1]['content']))\n"
    )
    mask = "rejection_sampling={metric: ratio, lower: 0.99, upper: 1.01}"
    name, events = fork(run, "other", "reward.function=other.py:score", mask)
    assert not set(checksums(events).values()) & set(checksums(run.events).values())
    assert max(event["metrics"]["masked_share"] for event in events) > 0.2

    def by_id(folder):
        return {each["rollout"]: each for each in tail("trajectories", folder, cwd=run.folder)}

    logged, forked = by_id("run"), by_id(name)
    assert all(each["segments"] == logged[rollout]["segments"] for rollout, each in forked.items())
    assert max(each["reward"] for each in forked.values()) > 100
    # What had no signal under the old reward has some under the new one.
    trained = {group for event in events for group in event["groups"]}
    assert trained & {drop["group"] for drop in run.drops}
