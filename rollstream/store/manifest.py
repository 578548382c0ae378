"""A version in a store: `version.json`, beside a snapshot, a delta, or both."""

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

import xxhash
from pydantic import Field, ValidationError, model_validator

from rollstream.schemas.base import Count, Finite, Part
from rollstream.schemas.errors import WeightsGone, WeightsUnreadable
from rollstream.store.checksums import TREE, Digests, combined, shard_digests
from rollstream.store.client import StoreClient

_FILE = "version.json"
Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class StoredFile(Part):
    name: Name
    size: Count
    digest: str
    """Of its bytes. From format 2 on, a shard has the checksum of its tensors instead."""

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        return cls(name=path.name, size=path.stat().st_size, digest=digest)

    @classmethod
    def of_shard(cls, path: Path, digests: Digests) -> Self:
        return cls(name=path.name, size=path.stat().st_size, digest=combined(digests))

    @property
    def is_shard(self) -> bool:
        return self.name.endswith(".safetensors")

    def download(self, store: StoreClient, version_uri: str, folder: Path) -> Digests | None:
        """Fetches and checks the file. Returns its tensors' digests, if the check took them."""
        uri, path = f"{version_uri}/{self.name}", folder / self.name
        try:
            store.get(uri, path, self.size)
        except FileNotFoundError as error:
            raise WeightsGone(f"the weights at {uri} are missing") from error
        damaged = WeightsUnreadable(f"the weights at {uri} are damaged or cut short")
        try:
            digests = shard_digests(path) if self.digest.startswith(TREE) else None
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise damaged from error
        if self != (self.of(path) if digests is None else self.of_shard(path, digests)):
            raise damaged
        return digests


class Delta(Part):
    base: Name
    """The folder, beside this one, of the version that it applies to."""
    files: dict[Name, StoredFile] = {}
    """By the shard that each applies to."""
    file: StoredFile | None = None
    """In format 1, the one file for all shards."""

    @property
    def size(self) -> int:
        return self.file.size if self.file else sum(each.size for each in self.files.values())


class Manifest(Part):
    format: Literal[1, 2] = 2
    time: Finite = Field(default_factory=time.time)
    shards: dict[Name, str] = {}
    """Each one's checksum, by which a rank verifies those that it fetches. Format 1 has none."""
    snapshot: list[StoredFile]
    delta: Delta | None = None
    chain_from: Count
    """The newest version, up to this one, that has a snapshot."""

    @model_validator(mode="after")
    def _leads_to_weights(self) -> Self:
        if not (self.snapshot or self.delta):
            raise ValueError("it names no file")
        return self

    @classmethod
    def whole(cls, files: Iterable[StoredFile], version: int) -> Self:
        snapshot = list(files)
        shards = {each.name: each.digest for each in snapshot if each.is_shard}
        return cls(shards=shards, snapshot=snapshot, chain_from=version)

    @classmethod
    def read(cls, store: StoreClient, version_uri: str) -> Self:
        uri = f"{version_uri}/{_FILE}"
        try:
            return cls.model_validate_json(store.read(uri))
        except FileNotFoundError as error:
            raise WeightsGone(f"the weights at {uri} are missing") from error
        except ValidationError as error:
            raise WeightsUnreadable(f"{uri} is damaged, or of a format above 2") from error

    def write(self, store: StoreClient, version_uri: str) -> None:
        store.write(f"{version_uri}/{_FILE}", self.model_dump_json(exclude_none=True).encode())


def snapshot_of(folder: Path) -> list[StoredFile]:
    return [
        StoredFile.of_shard(file, shard_digests(file))
        if file.suffix == ".safetensors"
        else StoredFile.of(file)
        for file in sorted(folder.iterdir())
    ]
