"""What a producer in any language is given: the JSON Schema, and the client for Python."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from rollstream.client import connect
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.schemas import wire
from rollstream.schemas.errors import BadRecord, WeightsGone
from rollstream.store.tensors import checksum, read_tensors
from tests.support.kafka import records
from tests.support.records import weights
from tests.support.stores import Writer, store_recipe, weights_of

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "docs/reference/producer.schema.json").read_text())
GOOD = [json.loads(line) for line in (ROOT / "examples/kafka/group.jsonl").read_text().splitlines()]


def test_the_published_schema_is_current():
    assert wire.producer_schema() == SCHEMA, (
        "rollstream schema > docs/reference/producer.schema.json"
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"group": ""},
        {"group_size": 0},
        {"reward": "1"},
        {"segments": []},
        {"more": 1},
    ]
    + [{"segments": [{"tokens": tokens}]} for tokens in ([], ["a"], [0.5])],
)
def test_the_schema_and_the_reader_agree(change):
    for record in GOOD:
        jsonschema.validate(record, SCHEMA)
        wire.decode(json.dumps(record).encode())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(GOOD[0] | change, SCHEMA)
    with pytest.raises(BadRecord):
        wire.decode(json.dumps(GOOD[0] | change).encode())


async def test_the_client_writes_what_the_grouper_reads(log, bootstrap):
    reply = {"tokens": np.array([8, 1]), "logprobs": np.float32([-1, -2]), "version": 0}
    async with connect(log.name, bootstrap) as run:
        assert await run.newest_version() == (0, None)
        await run.send_trajectory("g", "a", [{"tokens": [2, 3]}, reply], group_size=2)
        await run.send_reward("g", "a", np.float32(0.5))
        await run.send_failure("g", "b", "crashed", group_size=2)
        with pytest.raises(ValueError, match="reward"):
            await run.send_reward("g", "a", float("nan"))
        await log.write(Topic.WEIGHTS, weights(3, uri="there"))
        assert await run.newest_version() == (3, "there")
    sent, reward, failure = await records(log, Topic.TRAJECTORIES)
    assert (sent.segments[1].logprobs.tolist(), reward.reward, failure.reason) == (
        [-1, -2],
        0.5,
        "crashed",
    )


async def test_the_client_fetches_whole_versions_from_a_store(log, bootstrap, tmp_path):
    await begin_run(log, recipe := store_recipe(tmp_path / "run", tmp_path))
    versions, folders = Writer(recipe).send_up_to(4), []

    async def publish(version):
        stored = versions[version]
        await log.write(Topic.WEIGHTS, weights(version, uri=stored.uri, checksum=stored.checksum))

    async with connect(log.name, bootstrap) as run:
        for version in (2, 3):
            assert not list(Path(versions[version].uri).glob("*.safetensors"))
            await publish(version)
            number, folder = await run.newest_version()
            assert number == version
            assert checksum(read_tensors(folder, versions[version].checksum)) == checksum(
                weights_of(version)
            )
            folders.append(Path(folder))
        assert [folder.exists() for folder in folders] == [False, True]
        await publish(4)
        shutil.rmtree(versions[4].uri)
        with pytest.raises(WeightsGone):
            await run.newest_version()
    assert not folders[1].exists()


@pytest.mark.integration
def test_the_client_imports_no_torch():
    check = "import sys, rollstream.client; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
