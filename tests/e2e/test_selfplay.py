"""Roles through the whole loop: self-play on tasks, and games that are rated online."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from rollstream.log.topics import Topic
from tests.support.cli import rollstream, tail, wait_until
from tests.support.gateway import user
from tests.support.online import online_run

RECIPE = Path(__file__).parents[2] / "examples/selfplay/nim.yaml"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_self_play_alone_teaches_it_to_beat_a_perfect_player(chat_model, on_cluster, tmp_path):
    settings = [f"model.path={chat_model}", "model.device=cpu", "train.lr=1e-3"]
    output = rollstream("up", RECIPE, *settings, *on_cluster, cwd=tmp_path).stdout
    assert re.search(r"reward 0\.\d\d \(first 0\.\d\d, second 0\.\d\d\)", output)

    first, *_, last = [r for r in tail("control", "run", cwd=tmp_path) if r["type"] == "evaluation"]
    assert (first["version"], first["rows"], last["rows"]) == (0, 3, 3)
    before, after = (each["metrics"]["reward"]["mean"] for each in (first, last))
    print(f"it won {before:.1%} of 192 games before, and {after:.1%} after")
    assert before < 0.55, "the game is too easy"
    # Always taking two stones wins two of the three rows.
    assert after > 0.8, f"its share of wins went from {before:.2f} to {after:.2f}"
    assert {"reward/role/first", "reward/role/second"} <= last["metrics"].keys()


@pytest.mark.slow
def test_each_roles_running_baseline_outlasts_the_trainer_and_is_replayed(task):
    settings = ["train.groups_per_step=1", "train.steps=9", "advantage.baseline_window=1000000"]
    with online_run(task, *settings) as run:

        def game(number, *rating):
            for role in ("x", "o"):
                labels = {"conversation_id": f"game-{number}", "rollstream_role": role}
                run.say(user(f"you are {role}"), metadata=labels)
            said = run.cli("rate", *rating)
            wait_until(lambda: len(run.records(Topic.WEIGHTS)) == number)
            return said

        assert "gave x 1, o -1 to" in game(1, "x=1", "o=-1")
        game(2, "x=0", "o=2")
        os.kill(run.status()["pids"]["trainer"][0], signal.SIGKILL)
        assert "nothing has rated the role 'o'" in game(3, "--role", "x", "-4")

        baselines = run.records(Topic.WEIGHTS)[-1].baseline.roles
        # Beside 1 and 0, the -4 is pulled in to -1. A trainer that had lost those would have -4.
        assert [each.value for each in baselines["x"].recent] == [1, 0, -4]
        assert [baselines[role].mean for role in "xo"] == pytest.approx([0, 0.5], abs=1e-4)
        explained = run.cli("explain", "2")
        assert re.search(r"as x\n.*\n +advantages +-1.00\n +as o\n.*\n.* \+1.00", explained)
        assert "reward 1.00 (o 2.00, x 0.00)" in run.output()
        assert "role_unrated" in run.output()
        assert json.loads(run.cli("best", "--top", "1"))["reward"] == 2
        assert "reward 0 (o -1, x 1)" in run.cli("tail", "samples", "--from-start", "--no-follow")
        run.cli("replay")  # exits with 1 if a checksum differs
