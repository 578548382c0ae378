"""A version's tensors, written and opened by several ranks, each with shards of its own."""

import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from rollstream.schemas.errors import RollstreamError, RunFailed
from rollstream.schemas.records import StoredVersion
from rollstream.store.layout import reading
from rollstream.store.peers import ALONE, Peers, on_each, require_room_for_all
from rollstream.store.run_files import RunFiles
from rollstream.store.shares import VersionShare, verified_shares
from rollstream.store.tensors import (
    TensorFile,
    bytes_of,
    digests,
    in_batches,
    shard_names,
    write_index,
    write_shard,
    writing,
)


class ShardPlan(NamedTuple):
    """Which rank writes which tensors to which file. It is the same on every rank."""

    shards: list[dict[str, list[str]]]
    """By rank and file, the tensors' names."""
    size: int

    @classmethod
    def of(cls, owned: Sequence[Mapping[str, torch.Tensor]], shard_bytes: float) -> "ShardPlan":
        """`owned` has each rank's tensors, which may be on the meta device."""
        batches = [in_batches(each, shard_bytes) for each in owned]
        names = iter(shard_names(sum(map(len, batches))))
        shards = [{next(names): list(batch) for batch in own} for own in batches]
        return cls(shards, sum(tensor.nbytes for own in owned for tensor in own.values()))

    def to_read(self, rank: int, stored: Sequence[str]) -> list[str]:
        """A rank's part of a stored version's shards. Those that it writes serve its next delta."""
        if set(stored) == {file for own in self.shards for file in own}:
            return list(self.shards[rank])
        return list(stored[rank :: len(self.shards)])


def write_shares(
    files: RunFiles,
    uri: str,
    plan: ShardPlan,
    tensors: Mapping[str, torch.Tensor],
    peers: Peers = ALONE,
) -> list[VersionShare]:
    """Writes this rank's `tensors` and their delta to the draft of `uri`. Returns every share.

    If a weight on any rank is not finite, or a disk lacks room, nothing is written.
    """
    folder = files.draft(uri)
    shards = {file: {n: tensors[n] for n in own} for file, own in plan.shards[peers.rank].items()}
    on_each(peers, partial(_require_finite, tensors))
    size = sum(tensor.nbytes for tensor in tensors.values())
    require_room_for_all(peers, folder, size, is_shared=not files.in_store)

    def write() -> VersionShare:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for file, shard in shards.items():
                write_shard(folder / file, shard)
            if peers.rank == 0:
                write_index(
                    folder, {f: n for own in plan.shards for f, n in own.items()}, plan.size
                )
            share = VersionShare.of(
                folder, {file: digests(each) for file, each in shards.items()}, peers
            )
            data = {file: {n: bytes_of(t) for n, t in own.items()} for file, own in shards.items()}
            return share._replace(delta=files.write_delta(folder, data))

    try:
        return on_each(peers, write)
    except RollstreamError:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def open_share(
    files: RunFiles, stored: StoredVersion, plan: ShardPlan, peers: Peers = ALONE
) -> TensorFile:
    """This rank's part of a version that has been verified. Raises WeightsUnreadable on all."""
    with files.fetching_share(stored, partial(plan.to_read, peers.rank), peers) as (folder, own):
        verified_shares(folder, own, stored.checksum, peers)
        opened = []

        def open_own() -> None:
            with reading(folder, paths := [folder / name for name in own]):
                opened.append(TensorFile(paths))

        on_each(peers, open_own)
    return opened[0]


def _require_finite(tensors: Mapping[str, torch.Tensor]) -> None:
    # A finite gradient can still overflow in the update. One bad number spoils the sum, which is
    # quick to take. In float16 good numbers can spoil it too.
    for name, tensor in tensors.items():
        if not (tensor.sum().isfinite() or tensor.isfinite().all()):
            raise RunFailed(
                f"the update made {name} not finite, so it was not published: lower train.lr"
            )
