import shutil
from itertools import cycle

import numpy as np
import psutil
import pytest
import torch

from rollstream.schemas.errors import RollstreamError, WeightsGone
from rollstream.store import checksums
from rollstream.store.tensors import read_tensors, write_stream, write_tensors

TENSORS = {"b": torch.arange(6.0).reshape(2, 3), "a": torch.tensor(7, dtype=torch.bfloat16)}


def test_an_open_version_is_not_mapped_and_outlasts_its_folder(tmp_path):
    folder = tmp_path / "version"
    read = read_tensors(str(folder), write_tensors(folder, TENSORS))
    if hasattr(psutil.Process, "memory_maps"):
        assert not [m for m in psutil.Process().memory_maps() if str(folder) in m.path]
    shutil.rmtree(folder)

    torch.testing.assert_close(dict(read), TENSORS, rtol=0, atol=0)
    assert read.shapes == {"a": (), "b": (2, 3)}
    assert "c" not in read


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1] + b"\x01", "do not match their published checksum"),
        (lambda data: data[:-1], "are unreadable"),
        (lambda data: b"", "are unreadable"),
    ],
)
def test_a_damaged_version_is_refused(tmp_path, damage, message):
    folder = tmp_path / "version"
    checksum = write_tensors(folder, TENSORS)
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(RollstreamError, match=message):
        read_tensors(str(folder), checksum)


@pytest.mark.parametrize("seed", range(5))
def test_tensors_are_checked_in_chunks_and_copied_to_any_target(tmp_path, seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(checksums, "_HASHED_BYTES", int(random.integers(1, 40)))
    monkeypatch.setattr(checksums, "_PARALLEL_FROM_BYTES", seed % 2 * 10**6)
    shapes = [(), (0, 3), *random.integers(1, 6, (4, 2)).tolist()]
    kinds = cycle([torch.float32, torch.bfloat16, torch.float16])
    tensors = {
        f"w{n}": torch.tensor(random.normal(size=s)).to(next(kinds)) for n, s in enumerate(shapes)
    }
    folder = tmp_path / "version"
    read = read_tensors(str(folder), write_tensors(folder, tensors, shard_bytes=50))
    shutil.rmtree(folder)
    for name, tensor in tensors.items():
        with_gaps = torch.ones(*tensor.shape, 2, dtype=tensor.dtype)[..., 0]
        for target in (torch.ones_like(tensor), torch.ones_like(tensor).double(), with_gaps):
            read.copy_to(name, target)
            assert torch.equal(target, tensor.to(target.dtype))


def test_a_version_that_is_let_go_leaves_no_file_open(tmp_path):
    folder = tmp_path / "version"
    read = read_tensors(str(folder), write_tensors(folder, TENSORS))
    assert [each for each in psutil.Process().open_files() if str(folder) in each.path]
    del read
    assert not [each for each in psutil.Process().open_files() if str(folder) in each.path]


def test_a_deleted_version_is_gone(tmp_path):
    with pytest.raises(WeightsGone):
        read_tensors(str(tmp_path / "version"), "")


def test_weights_are_as_readable_as_any_other_file(tmp_path):
    write_tensors(tmp_path / "v1", {"w": torch.ones(2)})
    (tmp_path / "plain").touch()
    (file,) = (tmp_path / "v1").iterdir()
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_stream_that_differs_from_its_plan_is_refused(tmp_path):
    stream = iter([("w", torch.ones(2, dtype=torch.bfloat16))])
    with pytest.raises(RollstreamError, match=r"w torch.bfloat16 \[2\] as w torch.float32"):
        write_stream(tmp_path / "version", {"w": torch.empty(2, device="meta")}, stream, 1e9)
