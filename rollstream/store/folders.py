"""Where a run's versions and checkpoints lie, and which of them are kept."""

import logging
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollstream.schemas.errors import DeleteRefused, WeightsUnreadable
from rollstream.store.client import StoreClient
from rollstream.store.manifest import Manifest

_NAME = re.compile(r"v(\d+)-[0-9a-f]{8}")


class Folders(ABC):
    """One folder for each attempt at a version."""

    root: Path | str
    refusals: Sequence[str] = ()
    """Why the last folder that was to be deleted is still there, if one is."""

    def new_uri(self, version: int) -> str:
        """A name of this attempt's own, so that a fenced trainer overwrites nothing."""
        return f"{self.root}/v{version:06d}-{uuid.uuid4().hex[:8]}"

    def versions(self) -> dict[str, int]:
        """By URI, every folder here, committed or not."""
        matches = filter(None, map(_NAME.fullmatch, self._names()))
        return {f"{self.root}/{match[0]}": int(match[1]) for match in matches}

    def delete_below(self, version: int, spare: Collection[str] = ()) -> None:
        """Deletes the older versions, but for the URIs in `spare`."""
        spared = {Path(uri).name for uri in spare}
        for uri, own in self.versions().items():
            if own < version and Path(uri).name not in spared:
                self.delete(uri)

    @abstractmethod
    def holding(self, uris: Collection[str]) -> set[str]:
        """Of these URIs, those that have not been deleted."""

    @abstractmethod
    def delete(self, uri: str) -> None: ...

    @abstractmethod
    def age(self, uri: str) -> float: ...

    @abstractmethod
    def _names(self) -> Collection[str]: ...


@dataclass(frozen=True)
class VersionFolders(Folders):
    root: Path

    def locate(self, uri: str) -> str:
        """Where the version is now. This folder's copy comes first, so a moved run still opens."""
        here = self.root / Path(uri).name
        return str(here) if here.exists() else uri

    def holding(self, uris: Collection[str]) -> set[str]:
        return {uri for uri in uris if Path(self.locate(uri)).exists()}

    def delete(self, uri: str) -> None:
        shutil.rmtree(uri, ignore_errors=True)

    def age(self, uri: str) -> float:
        return time.time() - Path(uri).stat().st_mtime

    def _names(self) -> Collection[str]:
        return [folder.name for folder in self.root.glob("v*")]


@dataclass(frozen=True)
class StoreFolders(Folders):
    root: str
    store: StoreClient
    refusals: list[str] = field(default_factory=list, compare=False)

    def holding(self, uris: Collection[str]) -> set[str]:
        stored = self.versions()
        return {uri for uri in uris if self.store.locate(uri) in stored}

    def delete(self, uri: str) -> None:
        """Deletes a version. A refusal only costs room in the store, so it is a warning."""
        try:
            self.store.delete(uri)
        except DeleteRefused as error:
            if not self.refusals:
                logging.getLogger("store").warning("%s", error)
            self.refusals[:] = [str(error)]

    def age(self, uri: str) -> float:
        try:
            return time.time() - Manifest.read(self.store, uri).time
        except WeightsUnreadable:
            return 0

    def _names(self) -> Collection[str]:
        return {path.partition("/")[0] for path in self.store.files(self.root)}


def weight_folders(run_folder: Path) -> VersionFolders:
    return VersionFolders(run_folder / "weights")


def promoted_folders(run_folder: Path) -> VersionFolders:
    """Versions that are served or may be rolled back to, however far training has gone on."""
    return VersionFolders(run_folder / "promoted")


def checkpoint_folders(run_folder: Path) -> VersionFolders:
    return VersionFolders(run_folder / "checkpoints")
