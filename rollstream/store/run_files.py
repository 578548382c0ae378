"""Writing, fetching and deleting a run's versions and checkpoints, in its folder or a store."""

import math
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollstream.schemas.errors import RollstreamError, RunFailed, WeightsGone, WeightsUnreadable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Checkpoint, StoredVersion
from rollstream.store.cache import VersionCache
from rollstream.store.checksums import SERIAL
from rollstream.store.client import StoreClient
from rollstream.store.deltas import delta_of, write_deltas
from rollstream.store.disk import flush, flush_tree, make_private, require_room, uncache
from rollstream.store.folders import (
    Folders,
    StoreFolders,
    checkpoint_folders,
    promoted_folders,
    weight_folders,
)
from rollstream.store.layout import INDEX, reading, shards_in
from rollstream.store.manifest import Delta, Manifest, StoredFile, snapshot_of
from rollstream.store.peers import ALONE, Peers, on_each, on_first
from rollstream.store.shares import VersionShare, verified_shares
from rollstream.store.threads import in_parallel

KEPT_PROMOTIONS = 4
# A younger folder may be a candidate that is still being evaluated.
_CANDIDATE_SECONDS = 86_400

Sizes = dict[str, int]
"""Of files, by their paths below a version's or a checkpoint's folder."""
Choose = Callable[[list[str]], list[str]]
"""Picks a rank's shards from a version's."""


class RunFiles:
    """A run's versions and checkpoints in its own folder, used as they lie.

    Its methods block. Those that take `peers` are collective, and fail on all ranks alike.
    """

    in_store = False
    shard_bytes = math.inf

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self.place = str(run_folder)
        self.weights: Folders = weight_folders(run_folder)
        self.checkpoints: Folders = checkpoint_folders(run_folder)
        self.promoted: Folders = promoted_folders(run_folder)

    def prepare(self) -> None:
        """Makes the place for a run's first version."""
        make_private(self._folder)

    def fetch(self, stored: StoredVersion) -> Path:
        """A folder on this host with the whole version, until the next fetch or send."""
        in_weights = weight_folders(self._folder).locate(stored.uri)
        return Path(promoted_folders(self._folder).locate(in_weights))

    @contextmanager
    def fetching_share(
        self, stored: StoredVersion, choose: Choose, peers: Peers
    ) -> Iterator[tuple[Path, list[str]]]:
        """Yields a folder on this host, and this rank's shards in it, for the block to verify."""
        yield on_each(peers, lambda: self._fetch_share(stored, choose, peers))[peers.rank]

    def _fetch_share(
        self, stored: StoredVersion, choose: Choose, peers: Peers
    ) -> tuple[Path, list[str]]:
        with reading(folder := self.fetch(stored), [folder / INDEX]):
            shards = [each.name for each in shards_in(folder)]
        if stored.checksum.startswith(SERIAL):  # which only one rank can compute
            return folder, [] if peers.rank else shards
        return folder, choose(shards)

    def read(self, checkpoint: Checkpoint, name: str) -> bytes:
        """One of a checkpoint's small files."""
        return Path(checkpoint_folders(self._folder).locate(checkpoint.uri), name).read_bytes()

    @contextmanager
    def fetching_part(self, checkpoint: Checkpoint, name: str) -> Iterator[Path]:
        """Yields a part's folder on this host. It may be incomplete."""
        yield Path(checkpoint_folders(self._folder).locate(checkpoint.uri), name)

    def release(self) -> None:
        """Deletes this host's copies, but for the version that the next delta builds on."""

    def close(self) -> None:
        """Deletes this host's copies."""

    def draft(self, uri: str) -> Path:
        """Where to write what is then sent to a new URI."""
        return Path(uri)

    def free_cache_for(self, version: int) -> None:
        """Frees the cached pages of the version before last, so that writing this one reuses them.

        A virtual machine may hand pages that stay free to its host, and is slow to get them back.
        """
        for uri, own in weight_folders(self._folder).versions().items():
            if own == version - 2:
                uncache(Path(uri))

    def write_delta(
        self, folder: Path, shards: Mapping[str, Mapping[str, memoryview]]
    ) -> Delta | None:
        """Adds deltas to these shards of a draft, if that saves their readers bytes."""
        return None

    def send_version(
        self, stored: StoredVersion, shares: Sequence[VersionShare], peers: Peers = ALONE
    ) -> dict[str, float]:
        """Makes every rank's draft durable at its URI, and returns metrics."""
        self._send(Path(stored.uri), stored.uri, [_sizes(each.files) for each in shares], peers)
        return {}

    def send_checkpoint(
        self, checkpoint: Checkpoint, shares: Sequence[Sizes], peers: Peers = ALONE
    ) -> None:
        self._send(self.draft(checkpoint.uri), checkpoint.uri, shares, peers)

    def _send(self, folder: Path, uri: str, shares: Sequence[Sizes], peers: Peers) -> None:
        """Makes each rank's files durable, and checks that all lie where a reader will look."""

        def flush_own() -> None:
            paths = [folder / name for name in shares[peers.rank]] if peers.rank else []
            with _flushing(folder):
                flush(*paths, *{path.parent for path in paths})

        def flush_all() -> None:
            with _flushing(folder):
                paths = {name: folder / name for share in shares for name in share}
                found = {name: path.stat().st_size for name, path in paths.items() if path.exists()}
                _require_all(uri, shares, found)
                flush_tree(folder)

        on_each(peers, flush_own)
        on_first(peers, flush_all)

    def send_promoted(self, stored: StoredVersion) -> None:
        with _flushing(folder := Path(stored.uri)):
            flush_tree(folder)

    def replace(
        self,
        stored: StoredVersion,
        folder: Path,
        shares: Sequence[VersionShare],
        peers: Peers = ALONE,
    ) -> None:
        """Puts a sound copy in the place of a committed version's files."""

        def swap() -> None:
            target = weight_folders(self._folder).root / Path(stored.uri).name
            shutil.rmtree(target, ignore_errors=True)
            with _flushing(target):
                flush_tree(folder.rename(target))

        self._send(folder, str(folder), [_sizes(each.files) for each in shares], peers)
        on_first(peers, swap)

    def repair(self, stored: StoredVersion, peers: Peers = ALONE) -> bool:
        """Replaces a version's files with the ranks' own copies. False if there are none."""
        return False

    def delete_versions_below(self, version: int, spare: Collection[str] = ()) -> None:
        self.weights.delete_below(version, spare)

    def whole_multiples(self, intervals: Collection[int]) -> list[str]:
        """The URIs of the versions that `train.keep_every` has kept, at any of these values."""
        stored = self.weights.versions() if intervals else {}
        multiples = (uri for uri, own in stored.items() if any(own % n == 0 for n in intervals))
        return list(filter(self._is_whole, multiples))

    def _is_whole(self, uri: str) -> bool:
        return True

    def keep_for_serving(self, stored: StoredVersion, source: Path) -> StoredVersion:
        """A copy that training does not delete: links to the files, where that is possible."""
        kept = stored.model_copy(update={"uri": self.promoted.new_uri(stored.version)})
        target = self.draft(kept.uri)
        try:
            shutil.copytree(source, target, copy_function=link_or_copy)
            if not any(target.iterdir()):
                raise FileNotFoundError
        except (FileNotFoundError, shutil.Error) as error:
            shutil.rmtree(target, ignore_errors=True)
            message = f"the files of version {stored.version} are no longer kept"
            raise WeightsGone(message) from error
        os.utime(target)
        self.send_promoted(kept)
        return kept


@contextmanager
def _flushing(folder: Path) -> Iterator[None]:
    """A folder is flushed before a record names it, or a power cut could leave it without files."""
    try:
        yield
    except OSError as error:
        raise RollstreamError(f"cannot write to {folder}: {error}") from error


def _sizes(files: Iterable[StoredFile]) -> Sizes:
    return {each.name: each.size for each in files}


def _require_all(uri: str, shares: Sequence[Sizes], found: Sizes) -> None:
    for rank, share in enumerate(shares[1:], 1):
        if not share.items() <= found.items():
            raise RunFailed(
                f"rank 0 does not find what rank {rank} has written to {uri}: ranks on several "
                "hosts need a store.uri that all reach, or run.dir on a shared disk"
            )


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:
        require_room(Path(target), os.path.getsize(source))
        shutil.copy(source, target)


def cache_folder(recipe: Recipe) -> Path:
    return recipe.run.folder / "cache"


class StoreFiles(RunFiles):
    """A run's versions and checkpoints in a store. The run's folder holds only passing copies."""

    in_store = True

    def __init__(self, recipe: Recipe, run_id: str, timeout: float | None = None) -> None:
        self._arguments = recipe, run_id, timeout
        self._store = store = StoreClient(recipe.store, timeout)
        self._cache = VersionCache(store, cache_folder(recipe))
        self._snapshot_every = recipe.store.snapshot_every
        self._keep_every = recipe.train.keep_every
        self.shard_bytes = recipe.store.shard_gb * 1e9
        self.place = f"{store.uri}/{recipe.run.name}/{run_id}"
        self.weights = StoreFolders(f"{self.place}/weights", store)
        self.checkpoints = StoreFolders(f"{self.place}/checkpoints", store)
        self.promoted = StoreFolders(f"{self.place}/promoted", store)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank that is sent this object gets its own, with its own copies."""
        return _opened_once, self._arguments

    def prepare(self) -> None:
        self._store.write_marker()

    def fetch(self, stored: StoredVersion) -> Path:
        folder = self._cache.fetch(stored)
        self.release()
        return folder

    @contextmanager
    def fetching_share(
        self, stored: StoredVersion, choose: Choose, peers: Peers
    ) -> Iterator[tuple[Path, list[str]]]:
        before = self._cache.held
        try:
            with super().fetching_share(stored, choose, peers) as fetched:
                yield fetched
        except WeightsUnreadable:
            self._cache.held = before
            raise
        finally:
            self.release()

    def _fetch_share(
        self, stored: StoredVersion, choose: Choose, peers: Peers
    ) -> tuple[Path, list[str]]:
        if peers.size > 1 and not stored.checksum.startswith(SERIAL):
            shards = Manifest.read(self._store, self._store.locate(stored.uri)).shards
            own = choose(list(shards))
            return self._cache.fetch(stored, {name: shards[name] for name in own}), own
        if peers.rank:
            return self._cache.folder, []
        folder = self._cache.fetch(stored)
        return folder, [each.name for each in shards_in(folder)]

    def read(self, checkpoint: Checkpoint, name: str) -> bytes:
        return self._store.read(f"{self._store.locate(checkpoint.uri)}/{name}")

    @contextmanager
    def fetching_part(self, checkpoint: Checkpoint, name: str) -> Iterator[Path]:
        folder = self.draft(checkpoint.uri) / name
        try:
            with suppress(FileNotFoundError):
                self._store.get_folder(f"{self._store.locate(checkpoint.uri)}/{name}", folder)
            yield folder
        finally:
            self.release()

    def release(self) -> None:
        self._cache.keep_only(self._cache.held)

    def close(self) -> None:
        self._cache.keep_only()

    def draft(self, uri: str) -> Path:
        return self._cache.folder.joinpath(*Path(uri).parts[-2:])

    def free_cache_for(self, version: int) -> None:
        """Does nothing, since this host keeps no version before last."""

    def write_delta(
        self, folder: Path, shards: Mapping[str, Mapping[str, memoryview]]
    ) -> Delta | None:
        if (base := self._cache.held) and write_deltas(base, folder, shards):
            files = {name: StoredFile.of(delta_of(folder / name)) for name in shards}
            return Delta(base=base.name, files=files)
        return None

    def send_version(
        self, stored: StoredVersion, shares: Sequence[VersionShare], peers: Peers = ALONE
    ) -> dict[str, float]:
        """Uploads a delta, and at times a snapshot too: who keeps up needs only deltas."""
        began, folder = time.monotonic(), self.draft(stored.uri)
        manifest = on_first(peers, lambda: self._manifest(stored.version, shares))

        def to_send(share: VersionShare) -> Sizes:
            deltas = share.delta.files.values() if manifest.delta and share.delta else ()
            return _sizes([*deltas, *(share.files if manifest.snapshot else ())])

        self._send(folder, stored.uri, list(map(to_send, shares)), peers)
        on_first(peers, lambda: manifest.write(self._store, stored.uri))
        # A trainer whose commit fails ends, so no delta is ever built on an uncommitted version.
        on_each(peers, lambda: self._hold(folder, stored))
        return {
            "delta_bytes": float(manifest.delta.size if manifest.delta else 0),
            "snapshot_bytes": float(sum(file.size for file in manifest.snapshot)),
            "upload_seconds": time.monotonic() - began,
        }

    def _send(self, folder: Path, uri: str, shares: Sequence[Sizes], peers: Peers) -> None:
        def put(name: str) -> None:
            self._store.put(folder / name, f"{uri}/{name}")

        on_each(peers, lambda: in_parallel(put, shares[peers.rank]))
        if peers.size > 1:
            on_first(peers, lambda: _require_all(uri, shares, self._store.files(uri)))

    def send_promoted(self, stored: StoredVersion) -> None:
        folder = self.draft(stored.uri)
        # The manifest first: by its time, an upload that was cut short is cleared away.
        Manifest.whole(snapshot_of(folder), stored.version).write(self._store, stored.uri)
        self._store.put_folder(folder, stored.uri)
        shutil.rmtree(folder)

    def replace(
        self,
        stored: StoredVersion,
        folder: Path,
        shares: Sequence[VersionShare],
        peers: Peers = ALONE,
    ) -> None:
        """Uploads the copy as a snapshot, so that nothing before it matters any more."""
        uri = self._store.locate(stored.uri)
        self._send(folder, uri, [_sizes(each.files) for each in shares], peers)
        manifest = Manifest.whole((file for each in shares for file in each.files), stored.version)
        on_first(peers, lambda: manifest.write(self._store, uri))
        on_each(peers, lambda: self._hold(folder, stored))

    def repair(self, stored: StoredVersion, peers: Peers = ALONE) -> bool:
        folder = self._cache.folder / Path(stored.uri).name
        own = sorted(each.name for each in folder.glob("*.safetensors"))
        try:
            shares = verified_shares(folder, own, stored.checksum, peers)
        except WeightsUnreadable:
            return False
        self.replace(stored, folder, shares, peers)
        return True

    def delete_versions_below(self, version: int, spare: Collection[str] = ()) -> None:
        """Deletes older versions, but for the snapshot and the deltas that lead to this one."""
        needed = []
        for uri, own in self.weights.versions().items():
            if own == version:
                with suppress(WeightsUnreadable):
                    needed.append(Manifest.read(self._store, uri).chain_from)
        if needed:
            self.weights.delete_below(min(version, *needed), spare)

    def _is_whole(self, uri: str) -> bool:
        with suppress(WeightsUnreadable):
            return bool(Manifest.read(self._store, uri).snapshot)
        return True  # what cannot be read now is not deleted for that

    def _manifest(self, version: int, shares: Sequence[VersionShare]) -> Manifest:
        """It has a delta if each rank that has shards has one, against one stored version."""
        whole = Manifest.whole((file for each in shares for file in each.files), version)
        deltas = [each.delta for each in shares if each.delta and each.delta.files]
        files = {name: file for each in deltas for name, file in each.files.items()}
        if files.keys() != whole.shards.keys() or len({each.base for each in deltas}) != 1:
            return whole
        try:
            before = Manifest.read(self._store, f"{self.weights.root}/{deltas[0].base}")
        except WeightsUnreadable:
            return whole
        if before.shards.keys() != files.keys():
            return whole
        changes: dict[str, object] = {"delta": Delta(base=deltas[0].base, files=files)}
        is_kept = self._keep_every and version % self._keep_every == 0
        if not is_kept and version - before.chain_from < self._snapshot_every:
            changes |= {"snapshot": [], "chain_from": before.chain_from}
        return whole.model_copy(update=changes)

    def _hold(self, folder: Path, stored: StoredVersion) -> None:
        """Keeps this rank's shards of the version, for the next delta and for a repair."""
        target = self._cache.folder / Path(stored.uri).name
        folder.mkdir(parents=True, exist_ok=True)
        for shard in list(folder.glob("*.safetensors")):
            delta_of(shard).unlink(missing_ok=True)
        if folder != target:
            shutil.rmtree(target, ignore_errors=True)
        self._cache.held = folder.rename(target)


_opened: dict[tuple[str | None, str, str], StoreFiles] = {}


def _opened_once(recipe: Recipe, run_id: str, timeout: float | None) -> StoreFiles:
    if (key := (recipe.store.uri, recipe.run.name, run_id)) not in _opened:
        _opened[key] = StoreFiles(recipe, run_id, timeout)
    return _opened[key]


def close_received_files() -> None:
    """Deletes this process's copies for the files that rank 0 has sent it."""
    while _opened:
        _opened.popitem()[1].close()


def kept_versions(files: RunFiles) -> list[int]:
    """The versions that can be promoted or rolled back to."""
    stored = files.weights.versions() | files.promoted.versions()
    return sorted({0, *stored.values()})


def delete_superseded(
    files: RunFiles, before: Sequence[StoredVersion], kept: Sequence[StoredVersion]
) -> None:
    """Deletes the versions that were promoted `before` and are not `kept`, and old candidates."""
    spared = {Path(each.uri).name for each in kept}
    known = {Path(each.uri).name for each in before}
    for uri in files.promoted.versions():
        name = Path(uri).name
        if name not in spared and (name in known or files.promoted.age(uri) > _CANDIDATE_SECONDS):
            files.promoted.delete(uri)
