"""Whole runs with a store. On a real S3 server, the run's folder holds nothing that it needs."""

import asyncio
import shutil

import pytest
import s3fs
from transformers import AutoModelForCausalLM

from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.model.loading import named_weights
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.store.tensors import checksum
from tests.support.cli import rollstream, wait_until
from tests.support.gateway import user
from tests.support.kafka import records
from tests.support.online import online_run
from tests.support.s3 import s3_on_loopback

SETTINGS = [
    "model.dtype=bfloat16",
    "train.lr=1e-5",
    "train.ranks=2",
    "train.zero_stage=2",
    "train.checkpoint_every=2",
    "train.keep_versions=2",
    "staleness.run_ahead=0",
    "masker.score=false",
    "store.snapshot_every=3",
    "store.shard_gb=0.00005",
]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_run_on_s3_goes_on_from_an_empty_folder(task, on_cluster, bootstrap, monkeypatch):
    name = on_cluster[1].partition("=")[2]

    async def read(topic):
        async with RunLog.open(name, Cluster.of(KafkaSettings(), bootstrap)) as log:
            return await records(log, topic)

    def command(verb, *arguments):
        return rollstream(verb, name, *arguments, "--bootstrap", bootstrap, cwd=task).stdout

    with s3_on_loopback(task) as s3:
        for variable, value in s3.env.items():
            monkeypatch.setenv(variable, value)
        up = ["up", "tiny.yaml", *on_cluster, *SETTINGS, f"store.uri={s3.uri}"]
        rollstream(*up, "train.steps=3", cwd=task)
        assert not list(task.glob("run/[wc][eh]*"))
        shutil.rmtree(task / "run")
        command("rollback", "2")
        output = rollstream(*up, "train.steps=8", cwd=task).stdout
        assert "resuming at version 3" in output
        assert "going on from the published weights" not in output

        events = asyncio.run(read(Topic.WEIGHTS))
        assert events[3].checksum == events[1].checksum != events[2].checksum
        assert [e.version for e in events if e.metrics["snapshot_bytes"]] == [1, 4, 7]
        assert [e.version for e in events if e.metrics["delta_bytes"]] == [2, 3, 5, 6, 7, 8]
        stored = s3fs.S3FileSystem(skip_instance_cache=True).find(f"{s3.uri}/{name}")
        kept = {"/".join(path.split("/")[4:6])[:-9] for path in stored}
        assert kept == {
            *("weights/v000007", "weights/v000008", "promoted/v000002"),
            *("checkpoints/v000004", "checkpoints/v000008"),
        }
        assert s3.env["AWS_SECRET_ACCESS_KEY"] not in str(asyncio.run(read(Topic.CONTROL)))

        shutil.rmtree(task / "run")
        command("export", "model")
        exported = AutoModelForCausalLM.from_pretrained(task / "model")
        assert checksum(named_weights(exported)) == events[-1].checksum
        assert f"{events[4].uri} (deleted)" in command("explain", "5")
        assert "trained to version 6" in command(
            "replay", "--into", f"{name}-fork", "--from", "5", "train.steps=6"
        )
        assert set(stored) <= set(s3fs.S3FileSystem(skip_instance_cache=True).find(s3.uri))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_forgetting_and_starting_over_with_a_store(task):
    (store := task / "store").mkdir()
    settings = [f"store.uri={store}", "train.groups_per_step=1", "train.steps=1000"]

    def train_on(run, person, version):
        run.rate(run.say(user("hi"), user=person), 1)
        wait_until(lambda: run.served_version() == version)

    with online_run(task, *settings) as run:
        train_on(run, "bob", 1)
        train_on(run, "ann", 2)
        verdict = run.cli("forget", "--user", "ann")
        assert "versions trained on them: 2." in verdict
        assert "can still go to is 1" in verdict
        run.process.terminate()
        run.process.wait(60)
    (old,) = store.glob("*/*/weights")
    kept = sorted(old.rglob("*"))
    (task / "run/run.json").unlink(missing_ok=True)

    with online_run(task, *settings, "--fresh") as run:
        assert run.served_version() == 0
        train_on(run, "bob", 1)
    assert len(list(store.glob("*/*/weights"))) == 2
    assert sorted(old.rglob("*")) == kept
