"""A version in a store: `version.json`, beside a snapshot, a delta, or both."""

import hashlib
import time
from pathlib import Path
from typing import Annotated, Literal, Self

import xxhash
from pydantic import Field, ValidationError, model_validator

from rollstream.schemas.base import Count, Finite, Part
from rollstream.schemas.errors import WeightsGone, WeightsUnreadable
from rollstream.store.client import StoreClient

_FILE = "version.json"
Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class StoredFile(Part):
    name: Name
    size: Count
    digest: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        return cls(name=path.name, size=path.stat().st_size, digest=digest)

    def download(self, store: StoreClient, version_uri: str, folder: Path) -> Path:
        uri, path = f"{version_uri}/{self.name}", folder / self.name
        try:
            store.get(uri, path, self.size)
        except FileNotFoundError as error:
            raise WeightsGone(f"the weights at {uri} are missing") from error
        if StoredFile.of(path) != self:
            raise WeightsUnreadable(f"the weights at {uri} are damaged or cut short")
        return path


class Delta(Part):
    base: Name
    """The folder, beside this one, of the version that it applies to."""
    file: StoredFile


class Manifest(Part):
    format: Literal[1] = 1
    time: Finite = Field(default_factory=time.time)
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
    def read(cls, store: StoreClient, version_uri: str) -> Self:
        uri = f"{version_uri}/{_FILE}"
        try:
            return cls.model_validate_json(store.read(uri))
        except FileNotFoundError as error:
            raise WeightsGone(f"the weights at {uri} are missing") from error
        except ValidationError as error:
            raise WeightsUnreadable(f"{uri} is damaged, or of a format above 1") from error

    def write(self, store: StoreClient, version_uri: str) -> None:
        store.write(f"{version_uri}/{_FILE}", self.model_dump_json(exclude_none=True).encode())


def snapshot_of(folder: Path) -> list[StoredFile]:
    return [StoredFile.of(file) for file in sorted(folder.iterdir())]
