"""A run's versions and checkpoints in a store. The run's folder holds only passing copies."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Checkpoint, StoredVersion
from rollstream.store.bucket import Bucket
from rollstream.store.cache import Cache
from rollstream.store.deltas import write_delta
from rollstream.store.folders import StoreFolders
from rollstream.store.layout import content_checksum
from rollstream.store.manifest import Delta, Manifest, StoredFile, snapshot_of
from rollstream.store.run_files import RunFiles


def cache_folder(recipe: Recipe) -> Path:
    return recipe.run.folder / "cache"


class StoreFiles(RunFiles):
    in_store = True

    def __init__(self, recipe: Recipe, run_id: str, patience: float | None = None) -> None:
        self._bucket = bucket = Bucket(recipe.store, patience)
        self._cache = Cache(bucket, cache_folder(recipe))
        self._snapshot_every = recipe.store.snapshot_every
        self.shard_bytes = recipe.store.shard_gb * 1e9
        self.place = f"{bucket.uri}/{recipe.run.name}/{run_id}"
        self.weights = StoreFolders(f"{self.place}/weights", bucket)
        self.checkpoints = StoreFolders(f"{self.place}/checkpoints", bucket)
        self.promoted = StoreFolders(f"{self.place}/promoted", bucket)

    def prepare(self) -> None:
        self._bucket.mark()

    def fetch(self, stored: StoredVersion) -> Path:
        folder = self._cache.fetch(stored)
        self.release()
        return folder

    def fetch_checkpoint(self, checkpoint: Checkpoint) -> Path:
        with suppress(FileNotFoundError):
            self._bucket.get_folder(self._bucket.locate(checkpoint.uri), self.draft(checkpoint.uri))
        return self.draft(checkpoint.uri)

    def release(self) -> None:
        self._cache.keep_only(self._cache.held)

    def close(self) -> None:
        self._cache.keep_only()

    def draft(self, uri: str) -> Path:
        return self._cache.folder.joinpath(*Path(uri).parts[-2:])

    def send_version(self, stored: StoredVersion) -> dict[str, float]:
        """A snapshot has its delta too, so that a follower that keeps up needs only deltas."""
        began, folder = time.monotonic(), self.draft(stored.uri)
        patch = folder.with_name("delta")
        delta, chain_from = self._delta(folder, patch, stored.version)
        whole = delta is None or stored.version - chain_from >= self._snapshot_every
        manifest = Manifest(
            snapshot=snapshot_of(folder) if whole else [],
            delta=delta,
            chain_from=stored.version if whole else chain_from,
        )
        manifest.write(self._bucket, stored.uri)
        if delta:
            self._bucket.put(patch, f"{stored.uri}/{patch.name}")
        if whole:
            self._bucket.put_folder(folder, stored.uri)
        # A trainer whose commit fails ends, so no delta is ever built on an uncommitted version.
        self._cache.held = folder.rename(self._cache.folder / folder.name)
        return {
            "delta_bytes": float(delta.file.size if delta else 0),
            "snapshot_bytes": float(sum(file.size for file in manifest.snapshot)),
            "upload_seconds": time.monotonic() - began,
        }

    def send_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._bucket.put_folder(self.draft(checkpoint.uri), checkpoint.uri)

    def send_promoted(self, stored: StoredVersion) -> None:
        folder = self.draft(stored.uri)
        # The manifest first: by its time, an upload that was cut short is cleared away.
        _whole(folder, stored).write(self._bucket, stored.uri)
        self._bucket.put_folder(folder, stored.uri)
        shutil.rmtree(folder)

    def replace(self, stored: StoredVersion, folder: Path) -> None:
        """As a snapshot, so that nothing before it matters any more."""
        uri = self._bucket.locate(stored.uri)
        self._bucket.put_folder(folder, uri)
        _whole(folder, stored).write(self._bucket, uri)
        self._cache.held = folder.rename(self._cache.folder / Path(stored.uri).name)

    def mend(self, stored: StoredVersion) -> bool:
        held = self._cache.held
        if held is None or content_checksum(held) != stored.checksum:
            return False
        self.replace(stored, held)
        return True

    def delete_versions_below(self, version: int) -> None:
        """Spares the snapshot and the deltas that lead to that version."""
        needed = []
        for uri, own in self.weights.versions().items():
            if own == version:
                with suppress(WeightsUnreadable):
                    needed.append(Manifest.read(self._bucket, uri).chain_from)
        if needed:
            self.weights.delete_below(min(version, *needed))

    def _delta(self, folder: Path, patch: Path, version: int) -> tuple[Delta | None, int]:
        """Also returns the version at which its chain begins."""
        if base := self._cache.held:
            with suppress(WeightsUnreadable):
                before = Manifest.read(self._bucket, f"{self.weights.root}/{base.name}")
                if write_delta(base, folder, patch):
                    return Delta(base=base.name, file=StoredFile.of(patch)), before.chain_from
        return None, version


def _whole(folder: Path, stored: StoredVersion) -> Manifest:
    return Manifest(snapshot=snapshot_of(folder), chain_from=stored.version)
