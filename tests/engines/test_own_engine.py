"""`rollout.engine` names a function of the user's."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollstream.engines import InputError, RollstreamError, Sampling
from rollstream.model.adapters import load_policy, write_version
from rollstream.model.loading import named_weights
from rollstream.producers.policy.loading import open_policy
from rollstream.schemas.records import Promotion
from tests.support.architectures import write_model
from tests.support.cli import assert_learned, rollstream, tail
from tests.support.records import recipe

THIRD_ENGINE = Path(__file__).parents[1] / "support/third_engine.py"
FAULTY = """
from rollstream.engines import Generation, Segment

class Engine:
    async def generate(self, prompt, sampling, watch=None):
        return {reply}
    async def load(self, weights): ...
    async def close(self): ...

async def engine(setup):
    return {made}
"""
SEGMENT = "Segment(tokens=[7], logprobs=[-1.0], version=0)"


@pytest.mark.slow
def test_a_third_engine_trains(task, on_cluster):
    own = [f"rollout.engine={THIRD_ENGINE}:engine", "rollout.engine_options.seed=1"]
    own.append("masker.spot_check=false")  # every token is compared below
    rollstream("up", "tiny.yaml", *own, *on_cluster, cwd=task)
    assert_learned(tail("trajectories", "run", cwd=task))
    for sample in tail("samples", "run", cwd=task):
        segments = [s for each in sample["trajectories"] for s in each["segments"]]
        sampled = [(s["version"], logprob) for s in segments for logprob in s.get("logprobs", [])]
        for (version, logprob), scored in zip(sampled, sample["scored_logprobs"], strict=True):
            assert version != sample["scored_version"] or abs(logprob - scored) < 1e-4


@pytest.mark.slow
def test_a_faulty_engine_fails_the_run_without_a_restart(task, on_cluster):
    (task / "own.py").write_text(FAULTY.format(made="Engine()", reply="[7]"))
    result = rollstream(
        "up", "tiny.yaml", "rollout.engine=own.py:engine", *on_cluster, cwd=task, code=1
    )
    assert "a list, not a Generation" in result.stderr
    assert "restarting" not in result.stdout


@pytest.mark.parametrize(
    ("made", "reply", "words"),
    [
        ("1 / 0", "None", r"raised ZeroDivisionError.* at .*own\.py:11"),
        ("None", "None", "no async method generate"),
        ("Engine()", "[7]", "a list, not a Generation"),
        ("Engine()", "Generation([], 'stop')", "no list of Segments"),
        ("Engine()", f"Generation([{SEGMENT}], 'eos')", "the finish 'eos'"),
        ("Engine()", f"Generation([{SEGMENT}], 'stop')", r"temperature .*0\.5"),
        ("Engine()", "Generation([Segment(tokens=[7])], 'stop', [])", "0 prompt_experts for"),
    ],
)
async def test_an_engines_mistake_is_named(tmp_path, tiny_model, made, reply, words):
    (tmp_path / "own.py").write_text(FAULTY.format(made=made, reply=reply))
    settings = recipe(
        model={"path": str(tiny_model)}, rollout={"engine": f"{tmp_path}/own.py:engine"}
    )
    with pytest.raises(InputError if reply == "None" else RollstreamError, match=words):
        async with open_policy(settings) as policy:
            await policy.engine.generate(np.array([2], np.int32), Sampling(1, temperature=0.5))


COPYING = """
import shutil

class Engine:
    async def generate(self, prompt, sampling, watch=None): ...
    async def load(self, weights):
        shutil.copytree(weights.uri, {target!r})
    async def close(self): ...

def engine(setup):
    return Engine()
"""


@pytest.mark.integration
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
async def test_experts_come_under_the_names_in_the_models_files(tmp_path, lora):
    folder, got = write_model(tmp_path / "moe", "qwen3_moe"), tmp_path / "got"
    (tmp_path / "own.py").write_text(COPYING.format(target=str(got)))
    rollout, run = {"engine": f"{tmp_path}/own.py:engine"}, {"name": "test", "dir": tmp_path}
    settings = recipe(model={"path": str(folder)}, rollout=rollout, lora=lora, run=run)
    model = load_policy(settings, folder, torch.device("cpu"), torch.float32)
    plain = load_policy(recipe(), folder, torch.device("cpu"), torch.float32)
    checksum = write_version(model, tmp_path / "v1")
    async with open_policy(settings) as policy:
        await policy.engine.load(Promotion(version=1, uri=str(tmp_path / "v1"), checksum=checksum))
    wanted = load_file(folder / "model.safetensors")
    torch.testing.assert_close(load_file(got / "model.safetensors"), wanted)
    # An engine that holds a transformers model gets its fused experts back so.
    configs = {"config": plain.config, "generation_config": plain.generation_config}
    loaded = type(plain).from_pretrained(got, **configs)
    torch.testing.assert_close(named_weights(loaded), named_weights(plain))
