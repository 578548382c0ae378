"""Each rank stores and loads its own share of a version and of a checkpoint."""

import errno
import math
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from rollstream.schemas.errors import RunFailed, StoreUnreachable, WeightsUnreadable
from rollstream.schemas.records import Checkpoint, StoredVersion
from rollstream.store.checkpoints import CheckpointUnreadable
from rollstream.store.checksums import SERIAL
from rollstream.store.run_files import RunFiles, StoreFiles
from rollstream.store.tensors import checksum, read_tensors, write_tensors
from rollstream.trainer.pieces import Box, flat_pieces
from tests.support import reference_trainer as reference
from tests.support.first_release import unpack_project
from tests.support.gradients import ADAMW, after_steps, weights_of
from tests.support.reference_trainer import flat, make_batch
from tests.support.stores import store_recipe
from tests.support.tiny import write_tiny_model
from tests.support.trainer_cases import layout, slow


@given(shape=st.lists(st.integers(1, 5), max_size=4), ranks=st.integers(1, 7))
def test_the_ranks_pieces_of_a_flattened_tensor_make_the_whole(shape, ranks):
    whole = torch.arange(1, math.prod(shape) + 1).view(shape)
    padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks), value=-1)
    found = torch.zeros_like(whole)
    for rank, own in enumerate(padded.view(ranks, -1)):
        pieces = flat_pieces(shape, rank * len(own), own)
        assert len(pieces) <= max(1, 2 * len(shape) - 1)
        for box, piece in pieces.items():
            found[box.within(Box.whole(shape))] += piece
    assert torch.equal(found, whole)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Large enough that a share outweighs the manifests, with rows that four ranks cut through."""
    return write_tiny_model(tmp_path_factory.mktemp("model"), intermediate_size=1602)


@pytest.fixture(scope="module")
def samples(folder):
    return make_batch(reference.load(folder))[:1]


@pytest.fixture
def start(pool, folder):
    def start(size=2, stage=3, parallel="", dtype="bfloat16"):
        train = {"ranks": size, "zero_stage": stage, "parallel": layout(parallel), "lr": 1e-6}
        pool(size).start(folder, dtype=dtype, **ADAMW | train)
        return pool(size)

    return start


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    recipe = store_recipe(tmp_path / "run", tmp_path / "store", shard_gb=3e-4)
    (files := StoreFiles(recipe, tmp_path.name, timeout=0)).prepare()
    return files


def draft(files, version):
    uri = files.weights.new_uri(version)
    return StoredVersion(type="weights", version=version, uri=uri, checksum="")


def publish(ranks, files, version):
    (stored, metrics), *_ = ranks.store(files, draft(files, version))
    return stored, metrics


@pytest.mark.parametrize(
    ("size", "stage", "parallel"),
    [(2, 3, ""), slow(4, 3, ""), slow(4, 0, ""), slow(4, 2, ""), slow(4, 3, "t2 p2")],
)
def test_no_rank_handles_much_more_than_an_even_share(start, size, stage, parallel, tmp_path):
    ranks = start(size, stage, parallel, "bfloat16" if stage else "float32")
    ranks.count_shares(tmp_path / "imports")  # which are read too
    for own in ranks.count_shares(tmp_path / "counted"):
        if stage == 0:  # every rank needs all of it
            assert own["restore"].pop("sent") == pytest.approx(size - 1, rel=0.3)
        assert max(figure for job in own.values() for figure in job.values()) <= 1.3, own
        for job, kind in [
            *(("version", "hashed"), ("version", "uploaded"), ("checkpoint", "uploaded")),
            *(("restore", "read"), ("restore", "hashed"), ("restore", "downloaded")),
        ]:
            assert own[job][kind] > 0.5, own
        assert own["checkpoint"]["sent"] == 0


def test_a_chain_of_shares_is_followed_resumed_repaired_and_written_again(start, samples, store):
    def check(stored):
        assert checksum(ranks.weights()[0]) == stored.checksum
        read_tensors(
            str((follower := StoreFiles(*store._arguments)).fetch(stored)), stored.checksum
        )
        follower.close()

    ranks = start()
    first, _ = publish(ranks, store, 1)
    trained = after_steps(ranks, samples)
    second, metrics = publish(ranks, store, 2)
    assert metrics["delta_bytes"] > metrics["snapshot_bytes"] == 0
    check(second)

    # New ranks fetch only their own shards, and go on with the chain.
    start(stage=2).forget_copies()
    ranks.load_stored(store, second)
    assert torch.equal(weights_of(ranks), trained)
    ranks.step(samples)
    third, metrics = publish(ranks, store, 3)
    assert metrics["snapshot_bytes"] == 0
    check(third)

    max(Path(first.uri).glob("*.safetensors")).unlink()
    assert ranks.repair(store, second) == [False, False]
    assert ranks.repair(store, third) == [True, True]
    check(third)

    ranks.forget_copies()
    max(Path(third.uri).glob("*.safetensors")).write_bytes(b"")
    for wanted in (True, False):
        assert ranks.rewrite_if_damaged(store, third, draft(store, 3).uri) == [wanted] * 2
    check(third)


@pytest.mark.parametrize(
    ("fault", "in_store", "error", "words"),
    [
        ("full disk", False, RunFailed, r"is full .* \(on rank 1\)"),
        ("own disk", False, RunFailed, "rank 0 does not find what rank 1 has written"),
        ("outage", True, StoreUnreachable, r"no answer \(on rank 1\)"),
        ("failed write", True, Exception, rf"cannot write .*Errno {errno.EIO}.* \(on rank 1\)"),
    ],
)
def test_a_fault_on_one_rank_fails_all_and_the_ranks_go_on(
    start, store, tmp_path, fault, in_store, error, words
):
    ranks, files = start(), store if in_store else RunFiles(tmp_path / "run")
    checkpoint = Checkpoint(version=1, uri=files.checkpoints.new_uri(1))
    for what in ([draft(files, 1)], [None, checkpoint]):
        for answer in ranks.attempt("store_with_a_fault_on_the_last_rank", fault, files, *what):
            with pytest.raises(error, match=words):
                raise answer
    assert not list(tmp_path.rglob("version.json"))
    stored, _ = publish(ranks, files, 1)
    assert read_tensors(str(files.fetch(stored)), stored.checksum)


def test_damage_to_another_ranks_files_is_raised_on_all(start, samples, tmp_path):
    ranks = start()
    published = ranks.publish_in_shards(tmp_path / "version", math.inf)[0]
    ranks.save_checkpoint(tmp_path / "checkpoint")
    trained = after_steps(ranks, samples)
    for file in (max(tmp_path.glob("version/model-*")), max(tmp_path.glob("checkpoint/*/*"))):
        file.write_bytes(file.read_bytes()[:-2] + b"??")
    faults = ranks.attempt("load_version", tmp_path / "version", published)
    assert list(map(type, faults)) == [WeightsUnreadable] * 2
    assert torch.equal(weights_of(ranks), trained)
    faults = ranks.attempt("load_checkpoint", tmp_path / "checkpoint")
    assert list(map(type, faults)) == [CheckpointUnreadable] * 2
    assert "part-1 does not match its checksum (on rank 1)" in str(faults[0])


def test_a_store_that_is_away_is_not_taken_for_a_lost_checkpoint(start, store, tmp_path):
    ranks, checkpoint = start(), Checkpoint(version=1, uri=store.checkpoints.new_uri(1))
    ranks.store(store, None, checkpoint)
    shutil.move(tmp_path / "store", tmp_path / "away")
    assert (
        list(map(type, ranks.attempt("load_stored", store, checkpoint))) == [StoreUnreachable] * 2
    )


@pytest.mark.parametrize(("stage", "parallel"), [slow(3, ""), (1, ""), slow(3, "t2")])
def test_a_checkpoint_is_written_beside_the_next_step_and_untouched_by_it(
    start, samples, stage, parallel, tmp_path
):
    ranks = start(2, stage, parallel, "float32")
    ranks.step(samples)
    ranks.save_checkpoint(tmp_path / "before")
    before = ranks.checksum()
    assert (
        ranks.publish_slowly_beside_a_step(tmp_path / "v", samples, tmp_path / "beside") == before
    )
    assert ranks.checksum() != before
    manifests = {(tmp_path / name / "checkpoint.json").read_text() for name in ("before", "beside")}
    assert len(manifests) == 1


def test_the_first_releases_checkpoint_and_version_load_on_two_ranks(pool, tmp_path):
    run = unpack_project(tmp_path) / "runs/tiny"
    published = load_file(max(run.glob("weights/*/model.safetensors")))
    serial = checksum(published, SERIAL)
    (ranks := pool(2)).start(tmp_path / "model", zero_stage=3, **ADAMW)
    ranks.load_checkpoint(max(run.glob("checkpoints/*")))
    assert ranks.checksum(serial)[0] == serial != ranks.checksum()[0]
    write_tensors(tmp_path / "other", other := {name: each + 1 for name, each in published.items()})
    ranks.load_version(tmp_path / "other", checksum(other, SERIAL))
    assert torch.equal(weights_of(ranks), flat(other))


@pytest.mark.gpu
@pytest.mark.parametrize("has_room", [True, False])
def test_a_devices_checkpoint_needs_no_room_on_the_host(
    pool_on, folder, samples, has_room, tmp_path
):
    (ranks := pool_on(2, "gpu")).start(folder, zero_stage=2, dtype="bfloat16", **ADAMW)
    saved = after_steps(ranks, samples)
    ranks.save_beside_a_step(tmp_path, samples, has_room)
    expected = weights_of(ranks)
    ranks.load_checkpoint(tmp_path)
    assert torch.equal(weights_of(ranks), saved)
    assert torch.equal(after_steps(ranks, samples), expected)


@pytest.mark.gpu
def test_a_devices_copy_is_made_beside_the_next_passes_and_before_their_update(
    pool_on, folder, samples, tmp_path
):
    (ranks := pool_on(2, "gpu")).start(folder, zero_stage=2, dtype="bfloat16", **ADAMW)
    saved, before = after_steps(ranks, samples), ranks.checksum()
    late = ranks.publish_slowly_beside_a_step(
        tmp_path / "version", samples, tmp_path / "checkpoint", copying=True
    )
    assert late == before != ranks.checksum()
    ranks.load_checkpoint(tmp_path / "checkpoint")
    assert torch.equal(weights_of(ranks), saved)
