"""A tiny mixture of experts and a tiny vision-language model, each through the whole loop."""

import json
import os
import signal
from statistics import fmean

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from rollstream.images.files import digest_of
from rollstream.log.topics import Topic
from rollstream.schemas.rollouts import Segment
from tests.support.architectures import write_model
from tests.support.cli import assert_learned, rollstream, tail, wait_until, write_task
from tests.support.gateway import user
from tests.support.online import online_run
from tests.support.records import trajectory
from tests.support.vision import png, url, write_vision_model

pytestmark = pytest.mark.slow

# Only the image says whether digits or letters are wanted, so a blind model gets 0.5 at most.
BY_COLOUR = """
def reward(task, transcript):
    right = "0123456789" if task["colour"] == "red" else "abcdefghij"
    return float(transcript[-1]["content"] in set(right))
"""


@pytest.mark.timeout(600)
def test_a_mixture_of_experts_learns_on_a_mesh_and_its_steps_replay(tmp_path, on_cluster):
    write_task(tmp_path, model := write_model(tmp_path / "moe", "qwen3_moe"))
    layout = ["ranks=2", "zero_stage=3", "parallel.tensor=2", "parallel.expert=2", "steps=16"]
    moe = ["moe.routing_replay=true", "moe.aux_loss_weight=0.001"]
    rollstream("up", "tiny.yaml", *on_cluster, *moe, *(f"train.{s}" for s in layout), cwd=tmp_path)
    assert_learned(tail("trajectories", "run", cwd=tmp_path))
    metrics = [event["metrics"] for event in tail("weights", "run", cwd=tmp_path)]
    assert [each["replayed_share"] for each in metrics] == pytest.approx([1] * 16)
    assert metrics[0]["rerouted_share"] == 0 < max(each["rerouted_share"] for each in metrics)
    assert metrics[0]["logprob_gap_max"] < 1e-4
    shards = list(max(tmp_path.glob("run/weights/*")).glob("*.safetensors"))
    assert len(shards) == 2
    assert {name for shard in shards for name in load_file(shard)} == load_file(
        model / "model.safetensors"
    ).keys()

    rollstream("replay", "run", cwd=tmp_path)
    rollstream("export", "run", "exported", cwd=tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "exported").config.num_experts == 8


@pytest.mark.timeout(900)
def test_a_vision_language_model_learns_what_only_the_image_says(tmp_path, on_cluster):
    write_task(tmp_path, write_vision_model(tmp_path / "vlm"))
    (tmp_path / "reward.py").write_text(BY_COLOUR)
    images = {colour: png(colour, (32, 32)) for colour in ("red", "blue")}
    for colour, data in images.items():
        (tmp_path / f"{colour}.png").write_bytes(data)
    rows = [{"prompt": "say", "image": f"{colour}.png", "colour": colour} for colour in images]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ["model.images=true", "rollout.max_new_tokens=1", "train.steps=30", "train.lr=1e-3"]
    settings += ["rollout.group_size=16", "advantage.drop_no_signal=false", "staleness.run_ahead=1"]
    settings += ["train.ranks=2", "train.zero_stage=3", "loss.entropy_bonus=0.05"]
    rollstream("up", "tiny.yaml", *on_cluster, *settings, cwd=tmp_path)

    trajectories = sorted(tail("trajectories", "run", cwd=tmp_path), key=lambda t: t["time"])
    digests = set(map(digest_of, images.values()))
    assert {file.name for file in (tmp_path / "run/images/1").iterdir()} == digests
    for digest in digests:
        own = [
            t["reward"] for t in trajectories if t["segments"][0]["images"][0]["digest"] == digest
        ]
        print(f"reward {fmean(own[:32]):.2f} -> {fmean(own[-32:]):.2f}")
        assert fmean(own[:32]) < 0.4
        assert fmean(own[-32:]) > 0.8
    assert tail("weights", "run", cwd=tmp_path)[0]["metrics"]["logprob_gap_max"] < 1e-4
    rollstream("export", "run", "exported", cwd=tmp_path)
    assert "bit for bit" in rollstream("replay", "run", cwd=tmp_path).stdout
    rollstream(
        "replay", "run", "--into", f"{on_cluster[1][9:]}-fork", "train.steps=2", cwd=tmp_path
    )
    AutoModelForImageTextToText.from_pretrained(tmp_path / "exported")
    assert "image_pad" in AutoProcessor.from_pretrained(tmp_path / "exported").chat_template


def test_the_trainer_drops_a_group_whose_image_is_gone_and_goes_on(tmp_path):
    write_task(tmp_path, write_vision_model(tmp_path / "vlm"))
    prompt = Segment(tokens=[5, 6], images=[{"digest": "0" * 64, "at": 0}])
    reply = Segment(tokens=[7], logprobs=[-1.0], version=0)
    gone = trajectory("gone", size=1, segments=[prompt, reply])
    with online_run(tmp_path, "model.images=true", "train.groups_per_step=1") as run:
        run.on_log(lambda log: log.write(Topic.TRAJECTORIES, gone))
        (drop,) = wait_until(lambda: run.records(Topic.DROPS))
        assert (drop.group, drop.stage, drop.reason) == ("gone", "trainer", "bad_image")
        image = {"type": "image_url", "image_url": {"url": url("red")}}
        group = run.rate(run.say(user([image])), 1)
        assert wait_until(lambda: run.records(Topic.WEIGHTS))[0].groups == [group]

        # A trainer that starts now cannot train that step again.
        (tmp_path / "run/images/1" / digest_of(png("red"))).unlink()
        os.kill(run.status()["pids"]["trainer"][0], signal.SIGKILL)
        group = run.rate(run.say(user("hi")), 0)
        assert wait_until(lambda: run.records(Topic.WEIGHTS)[1:])[0].groups == [group]
        assert "going on from the published weights" in run.output()
