"""`held-out`, `tasks` and `compare`, and their counterparts in Python."""

import asyncio
import json
import logging
import re

import pytest

import rollstream
from rollstream.cli import main, named_run
from rollstream.concurrency import run_blocking
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from tests.support import cli
from tests.support.dashboard import HOSTILE, step
from tests.support.gateway import chat_for
from tests.support.held_out import held_out_row, log_evaluation
from tests.support.kafka import open_log
from tests.support.rollout_logs import Script

pytestmark = pytest.mark.integration


@pytest.fixture
def recipe(make_recipe, chat_model):
    data = {"train": "train.jsonl", "eval": "test.jsonl"}
    return make_recipe(model={"path": str(chat_model)}, data=data, reward={"function": "r.py:r"})


@pytest.fixture
async def log(recipe):
    async with open_log(recipe) as opened:
        await begin_run(opened, recipe)
        yield opened


@pytest.fixture
def command(log, capsys, monkeypatch):
    """Runs one in a thread of this process, and returns all that it printed."""
    monkeypatch.setattr(named_run, "run_until_interrupted", run_blocking)

    async def run(name, *words, code=0):
        argv = [name, log.name, *words, "--bootstrap", log.cluster.bootstrap]
        found = await asyncio.to_thread(main.run_command, argv)
        printed = "".join(capsys.readouterr())
        assert found == code and "\x1b" not in printed, printed
        return printed

    yield run
    logging.disable(logging.NOTSET)


async def test_held_out_replies_are_read_compared_and_exported(log, command, tmp_path):
    await log_evaluation(log, 0, [1, 0, 0, *[1] * 110])
    rewards = enumerate([0, 1, 1, *[1] * 110])
    await log_evaluation(log, 4, [held_out_row(*each, reply=HOSTILE) for each in rewards])

    worst = await command("held-out", "--limit", "1")
    assert re.search(r"v4 row 0 .* not passed\n  user: question 0\n  assistant: <img", worst)
    assert worst.endswith("112 more: add --skip 1\n")
    changed = await command("held-out", "--against", "0", "--limit", "2")
    assert re.findall(r"row (\d) is (\w+)", changed) == [("0", "broken"), ("1", "fixed")]
    assert re.findall(r"v(\d) row 2", await command("held-out", "--row", "2")) == ["0", "4"]
    assert "these were: 0, 4" in await command("held-out", "--version", "3", code=2)
    assert "wrote 226" in await command("export", str(tmp_path / "all.jsonl"), "--held-out")

    run = rollstream.Run(log.name, log.cluster.bootstrap)
    both = await asyncio.to_thread(run.compare_versions)
    assert (both["all"]["fixed"], both["all"]["broken"], len(both["rows"])) == (2, 1, 113)
    assert both["summary"] == changed.splitlines()[0]
    rows = await asyncio.to_thread(run.held_out, 0)
    assert [each["passed"] for each in rows[:3]] == [True, False, False]


async def test_tasks_are_listed_and_one_is_followed(log, recipe, chat_model, command):
    script = Script.for_log(log, recipe, chat_for(chat_model).encode)
    await script.group(HOSTILE, [("no", 0), ("no", 0)])
    for version, replies in enumerate([[("five", 0), ("four", 1)], [("four", 1)] * 2]):
        await script.group("two and two", replies, version, source="train.jsonl:2")
    await script.write(log)

    listed = await command("tasks")
    assert listed.startswith("2 tasks: 1 never solved, 1 sometimes, 0 always")
    assert "pass rate: v0 25%, v1 100%" in listed
    assert re.search(r"3/4 +50% +100% +0 +two and two", listed)
    assert "two and two" not in await command("tasks", "--solved", "never")
    replies = re.findall(r"(\d)x  (\w+)", await command("tasks", "train.jsonl:2"))
    assert (sorted(replies[:2]), replies[2:]) == ([("1", "five"), ("1", "four")], [("2", "four")])

    run = rollstream.Run(log.name, log.cluster.bootstrap)
    (task,) = await asyncio.to_thread(run.tasks, "sometimes")
    followed = await asyncio.to_thread(run.task, task["id"])
    assert (task["pass_rate"], [each["version"] for each in followed["groups"]]) == (0.75, [0, 1])


async def test_runs_are_compared(log, recipe, command):
    train = recipe.train.model_copy(update={"lr": 0.5})
    named = recipe.run.model_copy(update={"name": f"{log.name}-b"})
    other = recipe.model_copy(update={"run": named, "train": train})
    async with open_log(other) as second:
        await begin_run(second, other)
        await second.write(Topic.METRICS, step(1, seconds=3))
    headings, *rows = map(str.split, (await command("compare", second.name)).splitlines())
    assert (headings[0], headings[-1]) == ("run", "train.lr")
    assert [[row[0], row[-1]] for row in rows] == [[log.name, "1e-06"], [second.name, "0.5"]]

    runs = [rollstream.Run(each.name, log.cluster.bootstrap) for each in (log, second)]
    printed = (await command("compare", second.name, "--json")).splitlines()
    assert await asyncio.to_thread(rollstream.compare, runs) == list(map(json.loads, printed))


@pytest.mark.slow
def test_eval_shows_and_saves_the_replies_of_each_set(tmp_path, tiny_model):
    cli.write_task(tmp_path, tiny_model)
    words = ["eval", "tiny.yaml", "data.eval.a=tasks.jsonl", "data.eval.b=tasks.jsonl"]
    words += ["--show", "3", "--save", "rows.jsonl"]
    printed = cli.rollstream(*words, cwd=tmp_path).stdout
    assert printed.count("  assistant: ") == 3 and "the set b, on" in printed
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert {each["dataset"] for each in rows} == {"a", "b"}
    assert "exists already" in cli.rollstream(*words, cwd=tmp_path, code=2).stderr
