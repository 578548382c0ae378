"""One rank's share of a version: its shards, their digests and their deltas."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from rollstream.schemas.errors import WeightsUnreadable
from rollstream.store.checksums import (
    SERIAL,
    Digests,
    combined,
    shard_digests,
    stored_checksum,
)
from rollstream.store.layout import INDEX, opened_tensors, reading
from rollstream.store.manifest import Delta, StoredFile
from rollstream.store.peers import Peers, on_each, on_first


class VersionShare(NamedTuple):
    files: list[StoredFile]
    """The rank's shards, and on rank 0 any index."""
    digests: Digests
    delta: Delta | None = None

    @classmethod
    def of(cls, folder: Path, shards: Mapping[str, Digests], peers: Peers) -> Self:
        """Describes the shards of these names, whose tensors have been hashed."""
        files = [StoredFile.of_shard(folder / name, each) for name, each in shards.items()]
        if peers.rank == 0 and (folder / INDEX).exists():
            files.append(StoredFile.of(folder / INDEX))
        return cls(files, {name: digest for own in shards.values() for name, digest in own.items()})


def checksum_of_shares(shares: Sequence[VersionShare]) -> str:
    return combined(*(each.digests for each in shares))


def verified_shares(
    folder: Path, own: Sequence[str], checksum: str, peers: Peers
) -> list[VersionShare]:
    """Each rank hashes its `own` shards. Raises WeightsUnreadable unless they make the version.

    For a serial checksum, rank 0 must have them all.
    """
    paths = [folder / name for name in own]

    def share() -> VersionShare:
        with reading(folder, paths):
            return VersionShare.of(
                folder, {path.name: shard_digests(path) for path in paths}, peers
            )

    def serial() -> str:
        with reading(folder, paths), opened_tensors(paths) as tensors:
            return stored_checksum(tensors, checksum)

    shares = on_each(peers, share)
    found = on_first(peers, serial) if checksum.startswith(SERIAL) else checksum_of_shares(shares)
    if found != checksum:
        raise WeightsUnreadable(f"the weights at {folder} do not match their published checksum")
    return shares
