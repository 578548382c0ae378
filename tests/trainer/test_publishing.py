from types import SimpleNamespace

import pytest
import torch

from rollstream.schemas.errors import RunFailed
from rollstream.store import disk
from rollstream.trainer.jobs import publish


def learner(*values):
    weights = {"ok": torch.ones(2), "head": torch.tensor(values)}
    return SimpleNamespace(
        weights=lambda: weights, hold_weights=lambda: lambda: None, stream=lambda _: None
    )


@pytest.mark.parametrize("bad", [[1.0, torch.nan], [torch.inf, -torch.inf], [-torch.inf]])
def test_weights_that_are_not_finite_are_never_stored(tmp_path, bad):
    with pytest.raises(RunFailed, match="made head not finite"):
        publish(learner(*bad), tmp_path / "version")
    assert not list(tmp_path.iterdir())


def test_a_version_that_does_not_fit_on_the_disk_is_not_begun(tmp_path, monkeypatch):
    free = SimpleNamespace(free=disk.RESERVE_BYTES + 11)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: free)
    with pytest.raises(RunFailed, match=f"the disk of {tmp_path} is full"):
        publish(learner(1.0), tmp_path / "weights/version")
    assert not list(tmp_path.iterdir())
    free.free += 1
    assert publish(learner(1.0), tmp_path / "weights/version")
