"""The functions that write or take a recipe."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers.utils import logging

import rollstream
from rollstream import InputError
from tests.support import synth as cast

ROWS = [{"prompt": f"{n}+1=", "answer": n + 1} for n in range(6)]


@pytest.fixture(autouse=True)
def leaves_no_trace(tmp_path, monkeypatch, capsys):
    def state():
        variables = {k: v for k, v in os.environ.items() if k.startswith("ROLLSTREAM")}
        handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)))
        return variables, handlers, list(sys.path), logging.is_progress_bar_enabled()

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLSTREAM_SANDBOX", raising=False)
    logging.enable_progress_bar()
    before = state()
    yield
    assert state() == before
    assert capsys.readouterr().out == ""


@pytest.fixture
def recipe(tiny_model):
    def reward(task, transcript):
        return float(task["answer"])

    return {
        "model": {"path": tiny_model, "device": "cpu"},
        "data": {"train": ROWS, "fields": ["answer"]},
        "reward": {"function": reward},
        "rollout": {"group_size": 2, "max_new_tokens": 3},
    }


@pytest.mark.integration
async def test_what_init_writes_is_checked_under_a_running_loop(tiny_model):
    written = rollstream.init("my task", model=tiny_model)
    assert (written.run_name, written.algorithm) == ("my-task", "grpo")
    assert sorted(written.files) == sorted(os.listdir("my task"))
    report = rollstream.check(written, {"train.steps": 3, "staleness.max_lag": 2})
    assert report.plan["data"].startswith("81 tasks")
    assert "\nsteps      3 of 4 groups x 8 rollouts" in str(report)
    assert report.plan["memory"].count("\n") > 1
    assert [each[:26] for each in report.warnings] == ["warning: staleness.max_lag"]
    assert not Path("runs").exists()


def test_init_reports_its_choice_for_the_users_rows():
    Path("rows.csv").write_text("ask,say\nHello,Good day to you\nBye,See you soon\n")
    written = rollstream.init("mine", data="rows.csv", prompt="ask", answer="say")
    assert (written.path, written.algorithm) == (Path("mine/recipe.yaml"), "sft")
    assert written.report[0].startswith("SFT, because 'say' holds free text")


def test_an_areal_config_is_imported():
    Path("a.yaml").write_text("actor: {path: a/b}\ntrain_dataset: {type: sft, path: c/d}\nown: 1")
    written = rollstream.import_areal("a.yaml")
    assert (written.path, written.algorithm) == (Path("a.rollstream.yaml"), "sft")
    assert "  - own: not a setting of AReaL's trainer" in "\n".join(written.report)
    assert "path: a/b" in Path(written).read_text()


@pytest.mark.integration
def test_a_dict_with_a_function_and_rows_is_tried_in_a_thread(recipe):
    with ThreadPoolExecutor() as threads:
        trial = threads.submit(rollstream.try_recipe, recipe, groups=2).result()
    assert [each.group for each in trial.rollouts] == [0, 0, 1, 1]
    for each in trial.rollouts:
        assert each.reward == each.row["answer"]
        assert each.transcript[0]["content"] == each.row["prompt"]
        assert each.transcript[-1]["role"] == "assistant"
    assert trial.mean_reward == sum(each.reward for each in trial.rollouts) / 4
    assert trial.groups_with_signal == 0 and "only if its rewards differ" in trial.problem


@pytest.mark.integration
def test_a_reward_that_fails_raises(recipe):
    def broken(task, transcript):
        return task["missing"]

    with pytest.raises(InputError, match="KeyError: 'missing'"):
        rollstream.try_recipe(recipe, {"reward.function": broken}, groups=1)


@pytest.mark.integration
async def test_the_model_is_evaluated_under_a_running_loop(recipe):
    result = rollstream.evaluate(recipe, {"data.eval": ROWS[:3]})
    assert (result.version, result.rows, result.metrics["reward"].mean) == (0, 3, 2)


@pytest.mark.slow
async def test_synth_writes_its_files_and_resumes(chat_model, on_cluster):
    shutil.copy(cast.__file__, "cast.py")
    recipe = {"model.path": chat_model}
    Path("tasks.jsonl").write_text(json.dumps(cast.HELD_OUT))
    overrides = [*cast.CAST, *on_cluster, "synth.tasks_per_plan=1", "synth.rounds=1"]
    kept = rollstream.synth(recipe, overrides)
    assert kept.tasks == len(kept.tasks_file.read_text().splitlines()) == 1
    assert kept.dialogues == len(kept.dialogues_file.read_text().splitlines()) == 1
    asked = Path("asked.jsonl").read_text()
    assert rollstream.synth(recipe, overrides) == kept
    assert Path("asked.jsonl").read_text() == asked


def test_the_schemas():
    assert "Trajectory" in rollstream.schema()["$defs"]
    assert rollstream.schema("recipe")["required"] == ["model"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda recipe: rollstream.check(recipe, {"train.step": 3}), "did you mean train.steps"),
        (lambda recipe: rollstream.try_recipe(recipe, groups=0), "groups must be a whole number"),
        (rollstream.evaluate, "nothing to evaluate on"),
        (rollstream.synth, "the recipe has no synth block"),
        (lambda _: rollstream.init(3), "^folder: "),
        (lambda _: rollstream.import_areal("none.yaml"), "cannot read the config none.yaml"),
        (lambda _: rollstream.schema("rows"), "'records' or 'recipe'"),
    ],
)
def test_bad_input_raises(recipe, call, message):
    with pytest.raises(InputError, match=message):
        call(recipe)
