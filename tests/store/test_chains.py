"""Snapshots and deltas in a store that is a plain folder."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from rollstream.config.loading import override_recipe
from rollstream.engines.follower import fetch_promoted
from rollstream.schemas.errors import InputError, StoreUnreachable, WeightsGone, WeightsUnreadable
from rollstream.schemas.records import StoredVersion
from rollstream.store import checksums
from rollstream.store.cache import VersionCache
from rollstream.store.client import StoreClient, require_usable
from rollstream.store.tensors import read_tensors
from tests.support.first_release import unpack_store
from tests.support.stores import Writer, random_bits, store_recipe, weights_of


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "store").mkdir()
    return store_recipe(tmp_path / "run", tmp_path / "store", timeout=0.01)


class Reader(VersionCache):
    def __init__(self, recipe):
        super().__init__(bucket := StoreClient(recipe.store), recipe.run.folder / "cache")
        get, self.files = bucket.get, []
        bucket.get = lambda uri, *rest: (self.files.append(Path(uri)), get(uri, *rest))

    def downloads(self, stored):
        """For example, `5s 6d` for the snapshot of 5 and the delta of 6."""
        self.files = []
        read_tensors(str(self.fetch(stored)), stored.checksum)
        kinds = (f"{int(f.parent.name[1:7])}{'ds'[f.suffix != '.delta']}" for f in self.files)
        return " ".join(dict.fromkeys(kinds))


def test_a_reader_takes_the_cheapest_way(recipe):
    versions = Writer(recipe).send_up_to(11)
    reader = Reader(recipe)
    assert reader.downloads(versions[3]) == "1s 2d 3d"
    assert reader.downloads(versions[6]) == "4d 5d 6d"
    assert reader.downloads(versions[6]) == ""
    assert Reader(recipe).downloads(versions[11]) == "9s 10d 11d"


def test_a_snapshot_wins_over_deltas_that_add_up_to_more(recipe):
    writer, tensors, versions = Writer(recipe), weights_of(0), {}
    generator = torch.Generator().manual_seed(0)
    for version in range(1, 6):
        noise = random_bits(torch.bfloat16, [4000], generator).view(torch.bfloat16)
        tensors["abc"[version % 3]] = noise.nan_to_num()
        versions[version] = writer.send(version, tensors)
    assert writer.metrics["delta_bytes"] > writer.metrics["snapshot_bytes"] / 4
    reader = Reader(recipe)
    reader.fetch(versions[1])
    assert reader.downloads(versions[5]) == "5s"


@pytest.mark.parametrize("name", ["model-00002-of-00003.delta", "version.json"])
@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (Path.unlink, WeightsGone),
        (lambda file: file.write_bytes(b""), WeightsUnreadable),
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"?"), WeightsUnreadable),
    ],
)
def test_damage_is_named_and_the_next_snapshot_gets_past_it(recipe, name, damage, error):
    versions, reader = Writer(recipe).send_up_to(6), Reader(recipe)
    serving = reader.fetch(versions[1])
    damage(file := Path(versions[3].uri, name))
    with pytest.raises(error, match=str(file)):
        reader.fetch(versions[4])
    assert list(reader.folder.glob("*/")) == [serving]
    read_tensors(str(serving), versions[1].checksum)
    assert reader.downloads(versions[6]).endswith("6d")


def test_a_damaged_snapshot_or_local_copy_is_got_round(recipe):
    versions = Writer(recipe).send_up_to(7)
    next(Path(versions[5].uri).glob("*.safetensors")).write_bytes(b"")
    reader = Reader(recipe)
    assert reader.downloads(versions[6]) == "5s 1s 2d 3d 4d 5d 6d"
    shard = next(reader.held.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"??")
    assert reader.downloads(versions[7]) == "7d 5s 1s 2d 3d 4d 5d 6d"


def test_the_result_is_checked_and_not_just_the_files(recipe):
    forged = Writer(recipe).send_up_to(2)[2].model_copy(update={"checksum": "xxh3-128:0"})
    with pytest.raises(WeightsUnreadable, match="do not match their published checksum"):
        Reader(recipe).fetch(forged)


def test_a_fetched_version_is_hashed_once_unless_it_changes(recipe, monkeypatch):
    versions, reader, hashed = Writer(recipe).send_up_to(2), Reader(recipe), []
    hash_tensors = checksums._hashed
    monkeypatch.setattr(
        checksums, "_hashed", lambda each: (hashed.append(each[0][0]), hash_tensors(each))[1]
    )
    assert [reader.downloads(each) for each in versions.values()] == ["1s", "2d"]
    assert sorted(hashed) == list("aabbcc")
    shard = next(reader.held.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"??")
    os.utime(shard, (0, 0))  # the clock of files may not have moved yet
    with pytest.raises(WeightsUnreadable, match="do not match"):
        read_tensors(str(reader.held), versions[2].checksum)


def test_a_chain_of_the_first_release_is_followed_and_continued(recipe, tmp_path):
    root = Path(unpack_store(tmp_path / "old"))
    recipe = override_recipe(recipe, [f"store.uri={root}"])
    versions = [StoredVersion(**each) for each in json.loads((root / "events.json").read_text())]
    reader, writer = Reader(recipe), Writer(recipe)
    for stored in versions:
        found = read_tensors(str(reader.fetch(stored)), stored.checksum)
        torch.testing.assert_close(dict(found), weights_of(stored.version), rtol=0, atol=0)
    assert reader.files[-1].name == "delta"
    writer.files.fetch(versions[-1])
    assert writer.files.repair(versions[-1])
    assert Reader(recipe).downloads(versions[-1]) == "3s"
    assert reader.downloads(writer.send(4)) == "4d"


def test_use_levels_off_and_every_kept_version_stays_readable(recipe):
    writer, versions, counts = Writer(recipe), {}, []
    for version in range(1, 15):
        versions[version] = writer.send(version)
        writer.files.delete_versions_below(version - 2)
        counts.append(len(writer.files.weights.versions()))
        Reader(recipe).downloads(versions[max(1, version - 2)])
    assert counts[6:] == [3, 4, 5, 6] * 2
    assert len(list(writer.files.draft("a/b").parents[1].glob("*/"))) == 1


def test_a_new_writer_goes_on_with_the_chain_only_from_the_published_bytes(recipe):
    versions = Writer(recipe).send_up_to(2)
    (resumed := Writer(recipe)).files.fetch(versions[2])
    assert Reader(recipe).downloads(resumed.send(3)) == "1s 2d 3d"
    assert Reader(recipe).downloads(Writer(recipe).send(4)) == "4s"


async def test_a_promoted_version_outlasts_its_chain(recipe):
    files = (writer := Writer(recipe)).files
    kept = [files.keep_for_serving(v, files.fetch(v)) for v in writer.send_up_to(3).values()]
    shutil.rmtree(files.weights.root)
    local = [await fetch_promoted(recipe, each) for each in kept]
    assert [Path(each.uri).exists() for each in local] == [False, True, True]
    assert Path(local[2].uri).is_relative_to(recipe.run.folder)
    read_tensors(local[2].uri, kept[2].checksum)


@pytest.mark.integration
def test_only_the_copies_of_dead_readers_are_cleared_away(recipe):
    living = Reader(recipe)
    held = living.fetch(Writer(recipe).send(1))
    code = "import os, pathlib, sys; from rollstream.store.cache import VersionCache\n"
    code += (
        "cache = VersionCache(None, pathlib.Path(sys.argv[1])); print(cache.folder, flush=True)\n"
    )
    code += "os._exit('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, living.folder.parent], text=True)
    assert (dead := Path(output.strip())).exists()
    assert Reader(recipe).folder != dead
    assert (held.exists(), dead.exists()) == (True, False)


def test_a_folder_that_is_not_mounted_is_an_outage_and_no_loss(recipe):
    stored, store = (writer := Writer(recipe)).send(1), Path(recipe.store.uri)
    away = store.rename(store.with_name("away"))
    for call in (lambda: Reader(recipe).fetch(stored), writer.files.weights.versions):
        with pytest.raises(StoreUnreachable, match="not mounted"):
            call()
    with pytest.raises(InputError, match=f"the folder {store} is missing"):
        require_usable(recipe)
    threading.Timer(0.3, away.rename, [store]).start()
    assert Reader(override_recipe(recipe, ["store.timeout=60"])).downloads(stored) == "1s"


def test_an_event_cannot_lead_outside_the_store(recipe, tmp_path):
    stored = Writer(recipe).send(1)
    copy = shutil.copytree(stored.uri, tmp_path / Path(stored.uri).name)
    for uri in (str(copy), f"{recipe.store.uri}/../{copy.name}"):
        with pytest.raises(WeightsGone):
            Reader(recipe).fetch(stored.model_copy(update={"uri": uri}))


@pytest.mark.parametrize(
    "setting",
    [
        "store.uri=s3://key:hunter2@bucket/runs",
        "store.uri=s3://key:hunter2/x@bucket",
        "store.uri=https://127.0.0.1/runs?token=hunter2",
        "store.endpoint=http://key:hunter2@127.0.0.1",
    ],
)
def test_a_secret_in_the_recipe_is_refused_and_not_repeated(recipe, setting):
    with pytest.raises(InputError, match="store") as refusal:
        override_recipe(recipe, ["store.uri=s3://bucket", setting])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.integration
def test_an_unknown_protocol_and_a_missing_extra_are_named(recipe):
    with pytest.raises(InputError, match=r"store\.uri: cannot open nope://x"):
        require_usable(override_recipe(recipe, ["store.uri=nope://x"]))
    code = "import sys; sys.modules['s3fs'] = None\n"
    code += "from rollstream.schemas.recipe import Recipe\n"
    code += "from rollstream.store.client import require_usable\n"
    code += "require_usable(Recipe.model_validate_json(sys.argv[1]))"
    s3 = override_recipe(recipe, ["store.uri=s3://bucket", "store.endpoint=http://127.0.0.1:1"])
    result = subprocess.run([sys.executable, "-c", code, s3.model_dump_json()], capture_output=True)
    assert b"InputError: store.uri: cannot open s3://bucket: it needs the s3 extra" in result.stderr
