"""A whole run through real vLLM."""

import asyncio
import signal

import psutil
import pytest
import torch

from rollstream.log.topics import Topic
from rollstream.store.run_folder import RunFolder
from tests.support.cli import alive, in_background, wait_until, write_task
from tests.support.kafka import broker_in_background, open_log, records
from tests.support.real_vllm import without_network
from tests.support.shares import ways_taken
from tests.support.vllm import write_tied_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TRAINING = [
    "rollout.engine=vllm",
    "staleness.run_ahead=0",
    "masker.spot_check=false",
    "rollout.temperature=0.7",
    "rollout.top_p=0.9",
    "advantage.drop_no_signal=false",
    "train.steps=1000",
    "train.keep_versions=1000",
    "run.dir=run",
]
ADAPTERS = ["lora.rank=4", "vllm.args=--enable-lora --max-loras 5"]


async def read(recipe):
    async with open_log(recipe) as log:
        return [await records(log, each) for each in (Topic.WEIGHTS, Topic.SAMPLES, Topic.METRICS)]


@pytest.mark.parametrize("lora", [[], ADAPTERS], ids=["whole", "adapters"])
def test_a_model_with_tied_embeddings_trains_with_the_maskers_logprobs(tmp_path, lora):
    with without_network(), broker_in_background(tmp_path / "kafka") as bootstrap:
        task = write_task(tmp_path, write_tied_model(tmp_path / "model"))
        said = (task / "up.out").read_text
        settings = [*TRAINING, *(lora or ["train.ranks=2"]), f"kafka.bootstrap={bootstrap}"]
        with in_background("up", "tiny.yaml", *settings, cwd=task) as up:

            def steps():
                assert up.poll() is None and "restarting it" not in said(), said()
                return said().count("/1000 ")

            wait_until(lambda: steps() >= 5, seconds=500)
            family = alive(psutil.Process(up.pid).children(recursive=True))
            sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
            staged = list(task.glob("run/cache/*/v*"))
            key = (task / "run/vllm.key").read_text().strip()
            commands = [" ".join(each.cmdline()) for each in family]
            up.send_signal(signal.SIGINT)
            assert up.wait(60) == 130
        events, samples, metrics = asyncio.run(read(RunFolder(task / "run").recipe()))

    assert bool(lora) == (
        "Loaded new LoRA adapter" in next(task.glob("run/logs/vllm-server*")).read_text()
    )
    assert ways_taken(metrics)[:5] == [False] + 4 * [not lora]
    assert bool(staged) == bool(lora)
    assert len({event.checksum for event in events}) >= 5
    gaps = {}
    for sample in samples:
        segments = [s for each in sample.trajectories for s in each.segments if s.sampled]
        assert {each.version for each in segments} == {sample.scored_version}
        sampled = torch.cat([torch.tensor(each.logprobs) for each in segments])
        gap = float((sampled - torch.tensor(sample.scored_logprobs)).abs().max())
        gaps[sample.scored_version] = max(gap, gaps.get(sample.scored_version, 0))
    print(f"by version, the largest gap to the masker: {gaps}")
    assert gaps.keys() >= set(range(5))
    assert max(gaps.values()) < 1e-4
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert not any(key in each for each in commands)
    wait_until(lambda: not alive(family), seconds=10)
