"""Whole runs through items that kill their roles, and through a move of their project."""

import shutil

import pytest

from tests.support.cli import ledger, rollstream, sabotage, tail

pytestmark = pytest.mark.slow

KILLERS = """
import os, signal

def kills(owner, name, is_bad):
    original = getattr(owner, name)

    def watched(*arguments, _is_bad=is_bad, _os=os, _kill=signal.SIGKILL):
        if _is_bad(*arguments):
            _os.kill(_os.getpid(), _kill)
        return original(*arguments)

    setattr(owner, name, watched)

if "masker" in sys.orig_argv:
    from rollstream.consumers.masker.masker import Masker
    kills(Masker, "_score", lambda _, group: group.group == "ticket-1")
if "trainer" in sys.orig_argv:
    from rollstream.trainer import objective
    kills(objective, "policy", lambda _, p, __: "ticket-2" in [t.group for t in p.trajectories])
if "rollout" in sys.orig_argv:
    from rollstream.producers.rollout.single_turn import SingleTurn
    kills(SingleTurn, "_sampling", lambda _, job, __: job.group == "ticket-3")
"""


@pytest.mark.timeout(1200)
def test_items_that_kill_their_roles_are_named_and_dropped(task, on_cluster):
    settings = ["masker.score=false", "train.steps=3", "train.groups_per_step=2"]
    env = sabotage(task, "run", KILLERS)
    output = rollstream("up", "tiny.yaml", *on_cluster, *settings, cwd=task, env=env).stdout
    assert "masker: dropped the group ticket-1 (crashed)" in output
    assert "trainer: dropped the group ticket-2 (" in output
    assert "rollout: dropped the task " in output
    drops = [each for each in tail("drops", "run", cwd=task) if each["scope"] == "group"]
    dropped = {each["group"] for each in drops if each["reason"] != "no_signal"}
    assert dropped == {"ticket-1", "ticket-2", "ticket-3"}
    assert "all 3 versions" in rollstream("replay", "run", cwd=task).stdout


@pytest.mark.timeout(900)
def test_a_project_that_has_moved_is_exported_resumed_and_replayed(task, tiny_model):
    (old := task / "old").mkdir()
    for name in ("tiny.yaml", "tasks.jsonl", "reward.py"):
        (task / name).rename(old / name)
    shutil.copytree(tiny_model, old / "model")
    (old / "own.py").write_text("def scores(rewards, rollouts):\n    return rewards - 0.2\n")
    up = ["up", "tiny.yaml", "model.path=model", "advantage.function=own.py:scores"]
    up += ["masker.score=false"]
    rollstream(*up, "train.steps=2", cwd=old)

    new = old.rename(task / "new")
    assert "have moved" in rollstream("export", "runs/tiny", "out", cwd=new).stderr
    assert (new / "out/model.safetensors").exists()
    assert "bit for bit" not in rollstream(*up, "train.steps=3", cwd=new).stdout
    assert ledger("runs/tiny", cwd=new)["version"] == 3
    assert "all 3 versions" in rollstream("replay", "runs/tiny", cwd=new).stdout


def test_a_store_moves_with_its_project_and_a_copy_of_the_run_cannot_spoil_it(task):
    (old := task / "old").mkdir()
    for name in ("tiny.yaml", "tasks.jsonl", "reward.py"):
        (task / name).rename(old / name)
    (old / "store").mkdir()
    up = ["up", "tiny.yaml", "store.uri=store", "train.checkpoint_every=2", "masker.score=false"]
    rollstream(*up, "train.steps=3", cwd=old)

    new = old.rename(task / "new")
    rollstream("export", "runs/tiny", "out", cwd=new)
    assert (new / "out/model.safetensors").exists()
    said = rollstream(*up, "train.steps=4", cwd=new).stdout
    assert "trained to version 4" in said
    assert "warning" not in said
    assert "optimizer" not in said

    shutil.copytree(new / "runs/tiny", new / "runs/copy")
    refused = rollstream(*up, "train.steps=5", "run.dir=runs/copy", cwd=new, code=2)
    assert f"is a copy of {new / 'runs/tiny'}" in refused.stderr

    (new / "store").rename(new / "unmounted")
    (new / "other/store").mkdir(parents=True)
    refused = rollstream(*up, "train.steps=5", "store.uri=other/store", cwd=new, code=2)
    assert "lacks the run's version 4" in refused.stderr
