"""Base, SFT, a reward model or DPO, and RL: each through `up`, on the export of the one before."""

import json
import math
import os
import random
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rollstream.model.loading import named_weights
from rollstream.store.tensors import checksum
from tests.support.cli import (
    first_and_last_reward,
    in_background,
    ledger,
    rollstream,
    tail,
    wait_until,
    write_task,
)
from tests.support.tiny import TEMPLATE

OFFLINE = """
algorithm: {algorithm}
model: {{path: {model}, device: cpu}}
data: {{train: pairs.jsonl, eval: held.jsonl, max_tokens: 40}}
train: {{epochs: 1, groups_per_step: 8, lr: 3e-3, lr_schedule: linear, min_lr_ratio: 0.5}}
eval: {{every: 5}}
"""
UNFIT = {"empty": 1, "identical": 1, "too_long": 1}


def write_pairs(folder, model, algorithm):
    """Digits are preferred to letters. Of 120 rows, 20 are held out and 3 of the rest are unfit."""
    draw = random.Random(0)

    def word(alphabet):
        return "".join(draw.choices(alphabet, k=draw.randint(3, 5)))

    rows = [
        {"prompt": f"say {word('xyz')}", "chosen": word("123"), "rejected": word("abcdefgh")}
        for _ in range(120)
    ]
    rows[0]["chosen"], rows[1]["rejected"], rows[2]["chosen"] = "", rows[1]["chosen"], "1" * 50
    for name, own in (("pairs", rows[:100]), ("held", rows[100:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    recipe = OFFLINE.format(algorithm=algorithm, model=json.dumps(str(model)))
    (folder / f"{algorithm}.yaml").write_text(recipe)
    return folder


def evaluations(run, cwd):
    return [each for each in tail("control", run, cwd=cwd) if each["type"] == "evaluation"]


def assert_one_epoch(run, cwd, epochs=1):
    counts = ledger(run, cwd=cwd)
    assert counts["dropped"] == {reason: count * epochs for reason, count in UNFIT.items()}
    assert (counts["trained"], counts["open"], counts["trained_twice"]) == (97 * epochs, 0, 0)


@pytest.fixture(scope="module")
def sft(tmp_path_factory, tiny_model, bootstrap):
    """From a model with no chat template."""
    folder = tmp_path_factory.mktemp("sft")
    shutil.copytree(tiny_model, folder / "base", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / "chat.jinja").write_text(TEMPLATE)
    write_pairs(folder, folder / "base", "sft")
    options = ["sft.yaml", "model.chat_template=chat.jinja", f"kafka.bootstrap={bootstrap}"]
    output = rollstream("up", *options, cwd=folder).stdout
    rollstream("export", "runs/sft", "tuned", "--version", "best", cwd=folder)
    return SimpleNamespace(folder=folder, output=output, options=options)


def test_an_epoch_ends_with_a_short_batch_and_every_row_accounted_for(sft):
    assert_one_epoch("runs/sft", sft.folder)
    events = tail("weights", "runs/sft", cwd=sft.folder)
    assert [len(event["groups"]) for event in events] == [8] * 12 + [1]
    assert events[-1]["checkpoint"]["version"] == 13
    rates = [event["metrics"]["lr"] for event in events]
    assert rates == sorted(rates, reverse=True)
    assert (rates[0], rates[-1]) == pytest.approx((3e-3, 3e-3 * (1 - 6 / 13)))
    assert re.search(r"step 13/13  loss \S+  accuracy", sft.output)
    assert "trained on 97 rows; passed over: " in sft.output


def test_the_first_and_last_version_are_evaluated_and_the_best_is_exported(sft):
    found = evaluations("runs/sft", sft.folder)
    first, last = found[0], found[-1]
    assert (first["version"], last["version"], last["rows"]) == (0, 13, 20)
    assert last["metrics"]["loss"]["high"] < first["metrics"]["loss"]["low"]
    best = min(found, key=lambda each: each["metrics"]["loss"]["mean"])
    model = AutoModelForCausalLM.from_pretrained(sft.folder / "tuned")
    assert checksum(named_weights(model)) == best["checksum"]
    assert AutoTokenizer.from_pretrained(sft.folder / "tuned").chat_template == TEMPLATE
    assert len(list((sft.folder / "runs/sft/promoted").iterdir())) == 1


@pytest.mark.slow
def test_eval_repeats_the_runs_own_figures(sft):
    again = json.loads(rollstream("eval", "runs/sft", "--json", cwd=sft.folder).stdout)
    last = evaluations("runs/sft", sft.folder)[-1]
    assert again["version"] == 13
    assert again["metrics"]["loss"] == pytest.approx(last["metrics"]["loss"], rel=1e-5)


@pytest.mark.slow
def test_more_epochs_go_on_and_replay_bit_for_bit(sft):
    assert "raise train.epochs" in rollstream("up", *sft.options, cwd=sft.folder).stdout
    other = rollstream("up", *sft.options, "algorithm=dpo", cwd=sft.folder, code=2)
    assert "another kind of algorithm" in other.stderr
    rollstream("up", *sft.options, "train.epochs=2", cwd=sft.folder)
    assert_one_epoch("runs/sft", sft.folder, epochs=2)
    assert "bit for bit" in rollstream("replay", "runs/sft", cwd=sft.folder).stdout


@pytest.mark.slow
def test_a_fork_keeps_the_schedule_of_the_epochs_at_any_batch_size(sft):
    def forked(name, *changes):
        rollstream("replay", "runs/sft", "--into", name, "--from", 0, *changes, cwd=sft.folder)
        return tail("weights", f"runs/{name}", cwd=sft.folder)

    parent = tail("weights", "runs/sft", cwd=sft.folder)
    same = forked("sft-same")
    assert [each["checksum"] for each in same[:12]] == [each["checksum"] for each in parent[:12]]
    halved = forked("sft-halved", "train.groups_per_step=4")
    assert [each["lr_share"] for each in halved[:24:2]] == [e["lr_share"] for e in parent[:12]]


@pytest.mark.slow
def test_dpo_on_two_ranks_begins_at_ln_2_and_loses_no_pair_to_crashes(sft, tmp_path, on_cluster):
    write_pairs(tmp_path, sft.folder / "tuned", "dpo")
    layout = ["train.ranks=2", "train.zero_stage=3", "train.lr=1e-3", "train.checkpoint_every=3"]
    with in_background("up", "dpo.yaml", *layout, *on_cluster, cwd=tmp_path) as up:
        wait_until(lambda: re.search(r"step +4/", (tmp_path / "up.out").read_text()))
        pids = json.loads((tmp_path / "run/run.json").read_text())["pids"]
        for role in ("dispatcher", "rollout", "masker", "trainer", "evaluator"):
            os.kill(pids[role][0], signal.SIGKILL)
        assert up.wait(240) == 0, (tmp_path / "up.out").read_text()
    assert_one_epoch("run", tmp_path)
    steps = [event["metrics"] for event in tail("weights", "run", cwd=tmp_path)]
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert steps[-1]["margin"] == pytest.approx(
        steps[-1]["chosen_reward"] - steps[-1]["rejected_reward"]
    )
    last = evaluations("run", tmp_path)[-1]
    assert (last["version"], last["metrics"]["accuracy"]["mean"]) == (13, 1)


@pytest.mark.slow
def test_a_reward_model_ranks_and_then_rewards_a_policy(task, tiny_model, on_cluster):
    write_pairs(task, tiny_model, "reward_model")
    rollstream("up", "reward_model.yaml", on_cluster[0], cwd=task)
    assert_one_epoch("runs/reward_model", task)
    assert evaluations("runs/reward_model", task)[-1]["metrics"]["accuracy"]["mean"] >= 0.95
    rollstream("export", "runs/reward_model", "rater", cwd=task)

    rewards = ["reward.model=rater", "reward.model_weight=1", "reward.function=unused.py:reward"]
    (task / "unused.py").write_text(
        "from reward import reward as digits\n"
        "def reward(task, transcript):\n"
        "    return {'digits': digits(task, transcript), 'reward': 0}\n"
    )
    rollstream("up", "tiny.yaml", *rewards, *on_cluster, cwd=task)
    rollouts = tail("trajectories", "run", cwd=task)
    before, after = first_and_last_reward(rollouts)
    assert after > before + 1
    digits = [each | {"reward": each["reward_parts"]["digits"]} for each in rollouts]
    before, after = first_and_last_reward(digits)
    assert after > before + 0.2

    rater = AutoModelForSequenceClassification.from_pretrained(task / "rater")
    # One that reads the same as text: no special token, and no end of its own.
    rollout = next(each for each in rollouts if min(each["segments"][-1]["tokens"]) > 5)
    ids = [token for segment in rollout["segments"] for token in segment["tokens"]]
    score = rater(torch.tensor([[*ids, 1]])).logits.item()
    assert rollout["reward"] == pytest.approx(score, abs=1e-4)


@pytest.mark.slow
def test_only_adapters_travel_and_none_is_applied_twice_after_a_resume(task, on_cluster):
    options = ["tiny.yaml", *on_cluster, "lora.rank=4", "train.lr=1e-2", "staleness.run_ahead=0"]
    options += ["data.eval=tasks.jsonl", "eval.samples=4", "eval.every=4"]
    rollstream("up", *options, "train.steps=6", cwd=task)
    rollstream("up", *options, cwd=task)
    events = tail("weights", "run", cwd=task)
    assert max(event["metrics"]["logprob_gap_max"] for event in events) < 1e-3
    assert all(".lora_" in name for name in load_file(f"{events[-1]['uri']}/model.safetensors"))
    found = evaluations("run", task)
    assert set(found[0]["metrics"]) == {
        "reward",
        *["pass@1", "pass@2", "pass^2", "pass@4", "pass^4"],
    }
    assert found[-1]["metrics"]["reward"]["low"] > found[0]["metrics"]["reward"]["high"]

    rollstream("export", "run", "merged", "--version", "best", cwd=task)
    rollstream("export", "run", "adapter", "--version", "best", "--adapter", cwd=task)
    path = json.loads((task / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    prompt = torch.tensor([[2, 30, 1, 3]])
    base = AutoModelForCausalLM.from_pretrained(path)
    untrained = base(prompt).logits
    adapted = PeftModel.from_pretrained(base, task / "adapter")(prompt).logits
    merged = AutoModelForCausalLM.from_pretrained(task / "merged")(prompt).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert (merged - untrained).abs().max() > 0.5


@pytest.mark.slow
def test_ppo_with_a_reference_resumes_exactly_and_its_best_rollouts_teach(task, on_cluster):
    options = ["tiny.yaml", *on_cluster, "algorithm=ppo", "advantage.kl_ctl=0.001"]
    options += ["train.checkpoint_every=4", "train.lr=2e-3"]
    rollstream("up", *options, "train.steps=6", cwd=task)
    assert "bit for bit" not in rollstream("up", *options, "train.steps=16", cwd=task).stdout
    before, after = first_and_last_reward(tail("trajectories", "run", cwd=task))
    assert after > before + 0.3
    assert "bit for bit" in rollstream("replay", "run", cwd=task).stdout
    fork = ["replay", "run", "--into", f"{on_cluster[1].partition('=')[2]}-f", "loss.kl_weight=1"]
    assert "reference_kl" in rollstream(*fork, cwd=task).stdout

    (task / "best.jsonl").write_text(rollstream("best", "run", "--top", 40, cwd=task).stdout)
    path = json.loads((task / "run/recipe.json").read_text())["recipe"]["model"]["path"]
    write_pairs(task, path, "sft")
    data = [
        "data.train=best.jsonl",
        "data.eval=",
        "data.holdout=8",
        "train.epochs=3",
        "run.name=taught",
    ]
    rollstream("up", "sft.yaml", on_cluster[0], *data, cwd=task)
    rollstream("export", "runs/taught", "taught", cwd=task)
    measure = ["eval", "tiny.yaml", "model.path=taught", "data.eval=tasks.jsonl", "--json"]
    assert json.loads(rollstream(*measure, cwd=task).stdout)["metrics"]["reward"]["mean"] > 0.8


@pytest.mark.slow
def test_distillation_needs_no_reward(sft, tmp_path, tiny_model, on_cluster):
    write_task(tmp_path, tiny_model)
    options = ["algorithm=distill", f"teacher.path={sft.folder / 'tuned'}", "reward.function="]
    rollstream("up", "tiny.yaml", *options, *on_cluster, cwd=tmp_path)
    gaps = [event["metrics"]["teacher_kl"] for event in tail("weights", "run", cwd=tmp_path)]
    assert gaps[-1] < gaps[0] / 2
