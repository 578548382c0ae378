"""A new trainer on a log or a folder that has lost something, with a real learner."""

import shutil
from pathlib import Path

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from safetensors.torch import load_file

from rollstream.engines.follower import Follower
from rollstream.log.control import begin_run
from rollstream.log.history import run_files
from rollstream.log.topics import Topic
from rollstream.schemas.errors import WeightsGone
from rollstream.schemas.records import Metric, Weights
from rollstream.store.folders import weight_folders
from rollstream.store.tensors import read_tensors
from tests.support.architectures import write_model
from tests.support.cli import sabotage
from tests.support.records import sample, weights
from tests.support.trainer_role import train


@pytest.fixture
async def recipe(log, make_recipe):
    """Of a run at version 3, with samples for more."""
    recipe = make_recipe(train={"groups_per_step": 1, "lr": 1e-4}, rejection_sampling=None)
    for number in range(5):
        await log.write(Topic.SAMPLES, sample(f"g{number}"), 0)
    assert (await train(log, recipe, 3))[0] == 0
    return recipe


@pytest.mark.slow
async def test_after_damage_to_the_checkpoint_the_published_weights_win(log, recipe):
    (part,) = recipe.run.folder.glob("checkpoints/*/part-0/model.safetensors")
    part.write_bytes(b"")
    code, output = await train(log, recipe, 4)
    assert code == 0, output
    assert "the optimizer's state is lost" in output
    assert "going on from the published weights of version 3" in output

    # As after a power loss that took the newest events: only later files are left.
    for folder in [*recipe.run.folder.glob("*/v000004-*")]:
        folder.rename(folder.with_name("v000009-00000000"))
    before = await log.newest(Topic.WEIGHTS, Weights)
    code, output = await train(log, recipe, 10)
    assert code == 0, output
    assert "from the checkpoint of version 9" in output
    after = await log.newest(Topic.WEIGHTS, Weights)
    assert (after.version, after.checksum) == (10, before.checksum)
    assert after.trainer.trained == before.trainer.trained


# As at ZeRO stage 3 with several ranks, where a pass that runs out cannot be tried again.
SMALL_GPU = """
import rollstream.trainer.step as step
from rollstream.schemas.errors import RunFailed

def divide(*args, _divide=step.divide, _error=RunFailed, **named):
    if named["budget"] > 256:
        raise _error(f"out of memory in a pass of {named['budget']} tokens")
    return _divide(*args, **named)

step.divide = divide
"""


@pytest.mark.slow
@pytest.mark.gpu
async def test_on_a_gpu_logged_steps_are_trained_again_in_todays_passes(
    gpu, log, make_recipe, tmp_path
):
    """The log has the default size, also for steps that ran at the memory plan's smaller one."""

    def with_passes(**size):
        train = {"groups_per_step": 1} | size
        return make_recipe(model={"device": gpu.type}, train=train, rejection_sampling=None)

    for number in range(2):
        await log.write(Topic.SAMPLES, sample(f"g{number}"), 0)
    assert (await train(log, with_passes(), 1))[0] == 0
    last = await log.newest(Topic.WEIGHTS, Weights)
    await log.write(Topic.WEIGHTS, last.model_copy(update={"checkpoint": None}))

    env = sabotage(tmp_path, "trainer", SMALL_GPU)
    code, output = await train(log, with_passes(micro_batch_tokens=256), 2, env)
    assert code == 0, output
    assert "logged steps to train again: 1" in output


@pytest.mark.slow
async def test_without_the_logged_batches_the_published_weights_win(log, recipe):
    last = await log.newest(Topic.WEIGHTS, Weights)
    await log.write(Topic.WEIGHTS, last.model_copy(update={"checkpoint": None}))
    shutil.rmtree(recipe.run.folder / "checkpoints")
    async with log.cluster.admin() as admin:
        await admin.delete_records(
            {TopicPartition(log.full_name(Topic.SAMPLES), 0): RecordsToDelete(2)}
        )
    code, output = await train(log, recipe, 4)
    assert code == 0, output
    assert "cannot be trained again" in output


@pytest.mark.slow
async def test_in_a_store_the_chain_stays_right_after_damage(log, make_recipe, tmp_path):
    (tmp_path / "store").mkdir()
    recipe = make_recipe(
        train={"groups_per_step": 1, "lr": 1e-5},
        model={"dtype": "bfloat16"},
        store={"uri": str(tmp_path / "store")},
        rejection_sampling=None,
    )
    for number in range(4):
        await log.write(Topic.SAMPLES, sample(f"g{number}"), 0)

    async def train_and_fetch(steps):
        code, output = await train(log, recipe, steps)
        assert code == 0, output
        event = await log.newest(Topic.WEIGHTS, Weights)
        assert (event.version, event.metrics["snapshot_bytes"]) == (steps, 0)
        (await run_files(log, recipe)).fetch(event)
        return event, output

    second, _ = await train_and_fetch(2)
    Path(second.uri, "model.delta").unlink()
    third, output = await train_and_fetch(3)
    assert "the files of version 2 were lost or damaged: wrote them again" in output
    Path(third.checkpoint.uri, "part-0/model.safetensors").write_bytes(b"")
    _, output = await train_and_fetch(4)
    assert f"state is lost (cannot read the checkpoint in {third.checkpoint.uri}" in output


@pytest.mark.slow
async def test_another_runs_files_are_not_deleted(log, make_recipe):
    recipe = make_recipe()
    (theirs := Path(weight_folders(recipe.run.folder).new_uri(7))).mkdir(parents=True)
    code, output = await train(log, recipe, 1)
    assert code == 1
    assert "holds version 7" in output
    assert theirs.exists()


async def test_a_follower_waits_for_a_lost_version_while_the_trainer_recovers(log, make_recipe):
    await begin_run(log, make_recipe())
    await log.write(Topic.WEIGHTS, weights(1, []))
    attempts = []

    async def load(event):
        attempts.append(event.version)
        ready = float(len(attempts) == 2)
        beat = Metric(role="trainer", name="heartbeat", values={"ready": ready}, process="host:1")
        await log.write(Topic.METRICS, beat)
        raise WeightsGone("missing")

    async with Follower.open(log, make_recipe()) as follower:
        with pytest.raises(WeightsGone):
            await follower.load_newest(load)
    assert attempts == [1, 1]


@pytest.mark.slow
async def test_a_version_of_experts_is_recognised_and_mended(log, make_recipe, tmp_path):
    model = write_model(tmp_path / "moe", "qwen3_moe")
    one_group = {"train": {"groups_per_step": 1}, "rejection_sampling": None}
    recipe = make_recipe(model={"path": str(model)}, **one_group)
    for number in range(2):
        await log.write(Topic.SAMPLES, sample(f"g{number}"), 0)
    assert (await train(log, recipe, 1))[0] == 0
    last = await log.newest(Topic.WEIGHTS, Weights)
    (folder,) = recipe.run.folder.glob("weights/v*")
    (folder / "model.safetensors").write_bytes(b"")

    code, output = await train(log, recipe, 2)
    assert code == 0, output
    assert "wrote them again" in output
    assert "bit for bit" not in output
    in_files = load_file(model / "model.safetensors").keys()
    assert read_tensors(str(folder), last.checksum).keys() == in_files
