"""A trainer's side of a store, without a trainer."""

import threading
from types import SimpleNamespace

import torch

from rollstream.schemas.records import StoredVersion
from rollstream.store.run_files import StoreFiles
from rollstream.store.shares import checksum_of_shares
from rollstream.store.versions import ShardPlan, write_shares
from tests.support.records import recipe


def store_recipe(folder, uri, **store):
    settings = {"uri": str(uri), "snapshot_every": 4, "shard_gb": 1e-5} | store
    return recipe(run={"name": "test", "dir": folder}, store=settings)


def random_bits(dtype, shape, generator):
    """So also NaNs of every payload, infinities and both zeros."""
    size, top = torch.Size(shape).numel() * dtype.itemsize, 2 if dtype == torch.bool else 256
    return torch.randint(top, [size], generator=generator, dtype=torch.uint8)


def weights_of(version):
    """Three shards, and each version changes one more number."""
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(4000, generator=generator).bfloat16() for name in "abc"}
    tensors["b"][:version] += 1
    return tensors


def saver_of(weights):
    """A lone rank's saver, for a model whose tensors `weights()` returns."""
    from rollstream.trainer.pieces import Box
    from rollstream.trainer.ranks import Ranks
    from rollstream.trainer.saving import Saver
    from rollstream.trainer.state import TrainedState

    def pieces(name, kind):
        return {Box.whole((whole := weights()[name]).shape): whole}

    (may_change := threading.Event()).set()
    backend = SimpleNamespace(pieces=pieces, steps=lambda _: 0, may_change=may_change)
    names = {"published": weights(), "optimized": list(weights())}
    model = SimpleNamespace(backend=backend, meta_model=None, loss_scale=None, **names)
    return Saver(TrainedState({"": model}, Ranks(0, 1, torch.device("cpu"), None, None)), 1)


class Writer:
    def __init__(self, recipe, run_id="run"):
        self.files = StoreFiles(recipe, run_id)
        self.files.prepare()

    def send(self, version, tensors=None):
        files, uri = self.files, self.files.weights.new_uri(version)
        tensors = tensors or weights_of(version)
        shares = write_shares(files, uri, ShardPlan.of([tensors], files.shard_bytes), tensors)
        checksum = checksum_of_shares(shares)
        stored = StoredVersion(type="weights", version=version, uri=uri, checksum=checksum)
        self.metrics = files.send_version(stored, shares)
        files.release()
        return stored

    def send_up_to(self, last):
        return {version: self.send(version) for version in range(1, last + 1)}
