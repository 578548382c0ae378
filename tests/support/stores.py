"""A trainer's side of a store, without a trainer."""

import torch

from rollstream.schemas.records import StoredVersion
from rollstream.store.run_files import StoreFiles
from rollstream.store.tensors import write_tensors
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


class Writer:
    def __init__(self, recipe, run_id="run"):
        self.files = StoreFiles(recipe, run_id)
        self.files.prepare()

    def send(self, version, tensors=None):
        files, uri = self.files, self.files.weights.new_uri(version)
        checksum = write_tensors(
            files.draft(uri), tensors or weights_of(version), files.shard_bytes
        )
        stored = StoredVersion(type="weights", version=version, uri=uri, checksum=checksum)
        self.metrics = files.send_version(stored)
        files.release()
        return stored

    def send_up_to(self, last):
        return {version: self.send(version) for version in range(1, last + 1)}
