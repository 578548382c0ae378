"""Whole runs with images, through real SGLang and real vLLM."""

import asyncio
import json
from contextlib import nullcontext

import numpy as np
import pytest

from rollstream.log.topics import Topic
from rollstream.schemas.rollouts import sampled_logprobs
from rollstream.store.run_folder import RunFolder
from tests.support.cli import rollstream, write_task
from tests.support.kafka import broker_in_background, open_log, records
from tests.support.real_sglang import require_sglang
from tests.support.real_vllm import without_network
from tests.support.vision import noise, write_smol_vision_model, write_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TRAINING = [
    "model.images=true",
    "staleness.run_ahead=0",
    "masker.spot_check=false",
    "advantage.drop_no_signal=false",
    "train.steps=3",
    "run.dir=run",
]


async def read(recipe):
    async with open_log(recipe) as log:
        return await records(log, Topic.WEIGHTS), await records(log, Topic.SAMPLES)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_vision_model_trains_with_the_trainers_logprobs(tmp_path, engine):
    settings = [*TRAINING, f"rollout.engine={engine}", f"masker.engine={engine}"]
    if engine == "vllm":
        model = write_smol_vision_model(tmp_path / "model", num_attention_heads=2)
        settings.append("model.image_options={do_image_splitting: false}")
    else:
        require_sglang()
        model = write_vision_model(tmp_path / "model", wide=True)
    write_task(tmp_path, model)
    for n in range(4):
        (tmp_path / f"{n}.png").write_bytes(noise(n))
    rows = [json.dumps({"prompt": "say", "image": f"{n}.png"}) for n in range(4)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(rows))
    apart = without_network() if engine == "vllm" else nullcontext()
    with apart, broker_in_background(tmp_path / "kafka") as bootstrap:
        rollstream(
            "up", "tiny.yaml", *settings, f"kafka.bootstrap={bootstrap}", cwd=tmp_path, env={}
        )
        events, samples = asyncio.run(read(RunFolder(tmp_path / "run").recipe()))

    gaps = [event.metrics["logprob_gap_max"] for event in events]
    print(f"by step, the largest gap to the trainer: {gaps}")
    assert len({event.checksum for event in events}) == 3
    assert max(gaps) < 1e-4
    assert {sample.scored_version for sample in samples} >= {0, 1, 2}
    for sample in samples:
        assert all(each.segments[0].images for each in sample.trajectories)
        sampled = sampled_logprobs(sample.trajectories)
        np.testing.assert_allclose(sample.scored_logprobs, sampled, atol=1e-4)
