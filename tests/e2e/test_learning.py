"""A tiny random model through the whole loop, with a broker that `up` starts itself."""

import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollstream.model.loading import named_weights
from rollstream.store.tensors import checksum
from tests.support.cli import (
    RUN,
    assert_learned,
    in_background,
    ledger,
    rollstream,
    sabotage,
    tail,
    wait_until,
    write_task,
)

# The engine takes each version's number and keeps its old weights.
DEAF_ENGINE = """
import rollstream.engines.local.scheduler

rollstream.engines.local.scheduler.assign_weights = lambda model, tensors: None
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    folder = write_task(tmp_path_factory.mktemp("trained"), tiny_model)
    output = rollstream("up", "tiny.yaml", cwd=folder).stdout
    # The dashboard lends its broker, or each command would start one.
    with in_background("dashboard", RUN, "--port", "0", cwd=folder, output="page.out") as page:
        wait_until(lambda: "http://" in (folder / "page.out").read_text())
        read = {name: tail(name, RUN, cwd=folder) for name in ("weights", "trajectories", "tasks")}
        read["counts"] = ledger(RUN, cwd=folder)
        page.send_signal(signal.SIGINT)
        page.wait(60)
    return SimpleNamespace(folder=folder, output=output, events=read.pop("weights"), **read)


def test_the_reward_rises(trained):
    assert_learned(trained.trajectories)


@pytest.mark.slow
def test_it_does_not_rise_if_weights_stop_reaching_the_engine(task, on_cluster):
    rollstream("up", "tiny.yaml", *on_cluster, cwd=task, env=sabotage(task, "rollout", DEAF_ENGINE))
    with pytest.raises(AssertionError, match="the reward went from"):
        assert_learned(tail("trajectories", "run", cwd=task))


def test_sampling_ran_ahead_of_training(trained):
    assert [event["version"] for event in trained.events] == list(range(1, 13))
    assert max(event["metrics"]["lag_max"] for event in trained.events) > 0


def test_up_shows_a_line_a_step_and_a_sample(trained):
    line = (
        r"step +(\d+)/12  reward [\d.]+  lag \S+  masked \S+%  entropy \S+  \S+ tokens/s  dropped"
    )
    assert re.findall(line, trained.output) == [str(step) for step in range(1, 13)]
    assert re.search(r"before \(version 0,.*after \(version .*say", trained.output, re.DOTALL)


def test_the_ledger_balances(trained):
    counts, tickets = trained.counts, len(trained.tasks)
    assert (counts["version"], counts["trained"], counts["trained_twice"]) == (12, 48, 0)
    assert counts["trained"] + counts["open"] + sum(counts["dropped"].values()) == tickets
    assert counts["open"] <= 12


@pytest.mark.slow
def test_old_versions_are_deleted(trained):
    kept = sorted(path.name[:7] for path in (trained.folder / RUN / "weights").iterdir())
    assert kept == ["v000010", "v000011", "v000012"]
    result = rollstream("export", RUN, "old", "--version", "2", cwd=trained.folder, code=2)
    assert "train.keep_versions" in result.stderr


@pytest.mark.slow
def test_a_moved_run_exports_a_model_that_plain_transformers_loads(trained, tmp_path):
    shutil.move(trained.folder / RUN, tmp_path / "moved")
    try:
        rollstream("export", "moved", "model", cwd=tmp_path)
    finally:
        shutil.move(tmp_path / "moved", trained.folder / RUN)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert checksum(named_weights(model)) == trained.events[-1]["checksum"]
    chat = [{"role": "user", "content": "say six"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        reply = model.generate(prompt["input_ids"], max_new_tokens=6, do_sample=False)[0, -6:]
    assert tokenizer.decode(reply).isdigit()


def test_a_finished_run_says_so(trained):
    output = rollstream("up", "tiny.yaml", cwd=trained.folder).stdout
    assert "already finished" in output
    assert not re.search(r"step +\d", output)


def test_a_runs_weights_are_not_handed_to_another_log(trained, bootstrap):
    elsewhere = f"kafka.bootstrap={bootstrap}"
    result = rollstream("up", "tiny.yaml", elsewhere, cwd=trained.folder, code=2)
    assert "knows nothing of" in result.stderr
