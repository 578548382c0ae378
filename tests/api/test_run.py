"""`Run`, on runs that the first release has stored: they must open, export and resume."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import fmean
from urllib.request import urlopen

import numpy as np
import pytest

import rollstream
from rollstream import InputError, RollstreamError, Run, open_run
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.runs import attach, chat
from rollstream.store.locks import is_locked
from rollstream.store.run_folder import RunFolder
from tests.support import cli
from tests.support.first_release import unpack_project
from tests.support.records import recipe, weights

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its dashboard lends its broker to every call, so that only one is started."""
    opened = open_run(unpack_project(tmp_path_factory.mktemp("project")) / "runs/tiny")
    opened.page = opened.dashboard(port=0)
    yield opened
    opened.close()
    assert not is_locked(opened.folder / "kafka/lock")


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "aiokafka")]
    handlers = [(each.level, each.handlers[:], each.filters[:]) for each in loggers]
    signals = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), logging.root.manager.disable, handlers, signals


def test_metrics_have_each_step_the_reward_of_all_rollouts_and_the_evaluations(run):
    rows = run.metrics()
    assert [row["version"] for row in rows] == [0, 1, 2, 3, 4]
    assert all("loss" in row for row in rows[1:])
    assert [row.get("eval/reward") for row in rows] == pytest.approx(
        [1 / 3, None, None, None, 5 / 12]
    )
    # The release printed these, and trained on only 8 rollouts in each step.
    assert [round(rows[version]["reward"], 2) for version in (1, 4)] == [0.31, 0.24]
    rollouts = sorted(run.tail("trajectories", from_start=True), key=lambda each: each["time"])
    count = int(rows[1]["rollout/count"])
    assert count > 8
    assert rows[1]["reward"] == pytest.approx(fmean(each["reward"] for each in rollouts[:count]))


def test_it_exports_and_chats_as_that_export_does_and_leaves_the_process_alone(
    run, tmp_path, monkeypatch, capfd
):
    import torch._dynamo  # noqa: F401  (torch sets a variable of its own as this is imported)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loads, open_policy = [], chat.open_policy
    monkeypatch.setattr(
        chat, "open_policy", lambda each, **own: loads.append(each) or open_policy(each, **own)
    )
    monkeypatch.setattr(chat, "MIN_REPLY_TOKENS", 6)
    monkeypatch.chdir(tmp_path)
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "say one"}]
    capfd.readouterr()
    before = process_state()
    newest = run.chat(messages, temperature=0)
    older = run.chat(messages, version=2, temperature=0)
    untrained = run.chat(messages, version=0, temperature=0)
    folder = run.export("tuned", version=np.int64(2))
    assert (process_state(), capfd.readouterr(), len(loads)) == (before, ("", ""), 1)

    assert folder == tmp_path / "tuned"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = prompt["input_ids"]
    reply = AutoModelForCausalLM.from_pretrained(folder).generate(ids)[0, ids.shape[1] :]
    assert newest != older == tokenizer.decode(reply).removesuffix("<end>")
    with closing(open_run(run.folder)) as anew:
        assert newest != untrained == anew.chat(messages, version=0, temperature=0)


def test_it_tells_what_became_of_groups_and_what_went_into_versions(run):
    assert run.ledger()["trained"] == 8
    assert run.status()["bottleneck"] == "the run is over (done): trained to version 4"
    assert run.masks()["tokens"]["total"] > 0
    step = run.explain(4)
    assert step["checksum"] == run.tail("weights")[-1]["checksum"]
    assert step["settings"]["train.lr"] == run.recipe.train.lr == 3e-3
    group = step["groups"][0]
    life = run.explain(group["group"])
    assert "was trained into version 4" in life["summary"]
    rewards = [each["reward"] for each in life["records"] if each["type"] == "trajectory"]
    assert sorted(rewards) == pytest.approx(sorted(group["rewards"]))
    json.dumps([step, life])


def test_its_rollouts_come_as_a_file_and_the_best_as_rows(run, tmp_path):
    lines = run.export_trajectories(tmp_path / "all.jsonl").read_text().splitlines()
    rewards = sorted((json.loads(line)["reward"] for line in lines), reverse=True)
    assert [row["reward"] for row in run.best(top=3)] == rewards[:3]


async def test_it_answers_in_a_running_loop_and_in_a_thread_and_serves_its_page(run):
    assert run.wait_for(3) == 4
    with pytest.raises(RollstreamError, match=r"at version 4, not 5, and is over \(done\)"):
        run.wait_for(5)
    with urlopen(run.page.replace("/?", "/api/flow?")) as page:
        assert json.load(page)["version"] == await asyncio.to_thread(lambda: run.version) == 4


def test_a_finished_runs_version_is_read_again_only_once_it_was_resumed(run, monkeypatch):
    opened, real = [], attach.attach
    monkeypatch.setattr(attach, "attach", lambda *a, **k: opened.append(a) or real(*a, **k))
    monkeypatch.chdir(run.folder.parents[1])
    other = open_run("tiny")
    monkeypatch.chdir("/")
    assert repr(other) == f"<Run {run.folder}: not up>"
    assert (other.version, other.version, len(opened)) == (4, 4, 1)
    assert repr(other).endswith("at version 4>")
    RunFolder(run.folder).save_recipe(run.recipe)  # as each start does
    assert (other.version, len(opened)) == (4, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: open_run("nowhere"), "is not a run's folder"),
        (lambda run: open_run(3), "run: "),
        (lambda run: run.export(None), "folder: "),
        (lambda run: run.export("new", version="latest"), "version: "),
        (lambda run: run.export("new", dtype="int8"), "dtype: "),
        (lambda run: run.export("new", dtype="float16", adapter=True), "^--dtype is for a whole"),
        (lambda run: run.export_trajectories("rows.csv"), "must end in .jsonl"),
        (lambda run: run.chat([]), "must end with one of the role user"),
        (lambda run: run.chat([{"role": "user"}]), "without text"),
        (lambda run: run.chat("hi", temperature=-1), "--temperature must be"),
        (lambda run: run.tail("rollouts"), "choose from tasks, trajectories"),
        (lambda run: run.wait_for(-1), "version: "),
        (lambda run: run.best(top=0), "top: "),
        (lambda run: run.rate("good"), "reward: "),
        (lambda run: run.rate(float("nan")), "reward: "),
        (lambda run: run.forget(), "either --conversation or --user"),
        (lambda run: run.evaluate({"train.lr": object()}), "train.lr: "),
        (lambda run: run.send_metrics({"train": {"lr": 1}}), "^only keys of sinks .* 'train.lr'$"),
        (lambda run: run.dashboard(port=70_000), "--port takes"),
        (lambda run: run.openai_client(), "has no gateway$"),
    ],
)
def test_bad_input_is_refused_before_a_broker_starts(call, message, tmp_path):
    RunFolder(tmp_path).save_recipe(recipe())
    with pytest.raises(InputError, match=message):
        call(Run(tmp_path))
    assert not (tmp_path / "kafka").exists()


async def test_waiting_ends_with_the_version_the_timeout_or_the_run(log, make_recipe):
    settings = make_recipe()
    await begin_run(log, settings)
    with pytest.raises(RollstreamError, match="is not up"):
        open_run(log.name, log.cluster.bootstrap).wait_for(1)

    folder, run = RunFolder(settings.run.folder), Run(settings.run.folder)
    with ThreadPoolExecutor() as threads:
        with folder.hold():
            folder.claim(settings)
            folder.publish(log.name, log.cluster.bootstrap, {})
            first, second = (threads.submit(run.wait_for, version) for version in (1, 2))
            with pytest.raises(TimeoutError, match=r"version 1 did not come within 0\.3 s"):
                run.wait_for(1, timeout=0.3)
            await log.write(Topic.WEIGHTS, weights(1))
            assert (first.result(), second.done()) == (1, False)
        with pytest.raises(RollstreamError, match="at version 1, not 2, and is not up"):
            second.result()


def test_a_client_needs_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(InputError, match=r"rollstream\[openai\]"):
        Run("run").openai_client()


@pytest.mark.slow
def test_it_evaluates_and_forks_with_rows_and_functions(run):
    def reward(task, transcript):
        return float(len(transcript[-1]["content"]) % 3)

    measured = run.evaluate({"data.eval": [{"prompt": "say six"}] * 3}, version="best")
    assert (measured.version, measured.rows) == (4, 3)
    fork = run.fork("other", {"reward": {"function": reward}, "train.steps": 1})
    assert (fork.folder, fork.version) == (run.folder.with_name("other"), 1)
    assert {each["reward"] for each in fork.tail("trajectories")} <= {0, 1, 2}


@pytest.mark.slow
def test_a_run_of_the_first_release_resumes(tmp_path):
    run = open_run(unpack_project(tmp_path) / "runs/tiny")
    assert run.version == 4
    cli.rollstream("up", "tiny.yaml", "train.steps=6", cwd=tmp_path)
    assert run.version == 6
    assert run.replay(start=4) == [5, 6]

    # One model is left to the garbage collector, and one, with a page, to the interpreter's end.
    script = "import rollstream\nfor _ in 'ab': (run := rollstream.open_run('tiny')).chat('a')"
    script += "\nrun.dashboard(port=0)"
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=200
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


@pytest.mark.slow
def test_an_online_run_of_the_first_release_goes_on_learning(tmp_path):
    project = unpack_project(tmp_path)
    with rollstream.start(project / "online.yaml", {"run.dir": project / "runs/online"}) as run:
        client = run.openai_client()
        assert run.keys()[0]["name"] == "agent"
        rated = {row["user"]: row["reward"] for row in run.conversations(min_reward=0)}
        assert rated == {"ann": 1, "bob": 0}
        for reward in (1, 0):
            messages = [{"role": "user", "content": f"say {reward}"}]
            reply = client.chat.completions.create(model="any", messages=messages)
            assert run.rate(reward)["interaction_id"] == reply.id
        assert run.wait_for(version=2) == 2
        assert run.rollback() == 1
        assert run.wait_for(version=3) == 3
        with pytest.raises(InputError, match=r"needs gateway\.serve=promoted"):
            run.promote()
        run.revoke_key("agent")
        keys = run.keys()
        assert "agent" not in [key["name"] for key in keys]
        assert run.forget(user="ann")["conversations"] == 1
        assert "ann" not in [row["user"] for row in run.conversations()]
    with pytest.raises(InputError, match="no run is up"):
        run.openai_client()
