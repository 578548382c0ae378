from types import SimpleNamespace

import pytest
import torch

from rollstream.schemas.errors import RunFailed
from rollstream.store import disk
from rollstream.store.run_files import RunFiles
from rollstream.store.versions import ShardPlan, write_shares


def write_finite(folder, tensors):
    return write_shares(RunFiles(folder), str(folder), ShardPlan.of([tensors], 1e9), tensors)


def weights(*values):
    return {"ok": torch.ones(2), "head": torch.tensor(values)}


@pytest.mark.parametrize("bad", [[1.0, torch.nan], [torch.inf, -torch.inf], [-torch.inf]])
def test_weights_that_are_not_finite_are_never_stored(tmp_path, bad):
    with pytest.raises(RunFailed, match="made head not finite"):
        write_finite(tmp_path / "version", weights(*bad))
    assert not list(tmp_path.iterdir())


def test_a_version_that_does_not_fit_on_the_disk_is_not_begun(tmp_path, monkeypatch):
    free = SimpleNamespace(free=disk.RESERVE_BYTES + 11)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: free)
    with pytest.raises(RunFailed, match=f"the disk of {tmp_path} is full"):
        write_finite(tmp_path / "weights/version", weights(1.0))
    assert not list(tmp_path.iterdir())
    free.free += 1
    assert write_finite(tmp_path / "weights/version", weights(1.0))
