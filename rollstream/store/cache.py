"""One reader's own copies of what a store holds, as whole and verified folders."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.records import StoredVersion
from rollstream.store.checksums import (
    SERIAL,
    Digests,
    combined,
    content_checksum,
    note_verified,
    shard_digests,
)
from rollstream.store.client import StoreClient
from rollstream.store.deltas import apply_delta
from rollstream.store.disk import require_room
from rollstream.store.layout import INDEX, shards_in
from rollstream.store.locks import ScratchFolder
from rollstream.store.manifest import Delta, Manifest, StoredFile
from rollstream.store.threads import in_parallel


class _Route(NamedTuple):
    start: str
    snapshot: list[StoredFile]
    """Empty if it starts from the copy that is held."""
    deltas: list[tuple[str, Delta]]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.snapshot) + sum(each.size for _, each in self.deltas)


class VersionCache:
    """A reader's private copies, so that no reader deletes what another is loading."""

    def __init__(self, store: StoreClient, root: Path) -> None:
        self._store = store
        self._root = root
        self.held: Path | None = None
        """The version that the next deltas apply to, under the name that it has in the store."""

    @cached_property
    def _scratch(self) -> ScratchFolder:
        return ScratchFolder(self._root)

    @property
    def folder(self) -> Path:
        return self._scratch.path

    def fetch(self, stored: StoredVersion, only: Mapping[str, str] | None = None) -> Path:
        """Downloads a version by the route with the fewest bytes that gives its checksum.

        With `only`, which has checksums by shard, the folder gets those shards and no others.
        """
        target = self.folder / Path(stored.uri).name
        if target == self.held and _has_all(target, only):
            return target
        faults: list[WeightsUnreadable] = []
        for route in self._routes(self._store.locate(stored.uri), faults):
            draft = self.folder / "draft"
            try:
                self._follow(route, draft, stored, only)
                shutil.rmtree(target, ignore_errors=True)
                self.held = draft.rename(target)
                return target
            except WeightsUnreadable as error:
                faults.append(error)
                if route.snapshot and str(error) in map(str, faults[:-1]):
                    break  # a delta that every longer way needs too
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        raise faults[0]

    def keep_only(self, *folders: Path | None) -> None:
        if "_scratch" in vars(self):
            for each in set(self.folder.glob("*/")) - set(folders):
                shutil.rmtree(each, ignore_errors=True)
        if self.held not in folders:
            self.held = None

    def _routes(self, uri: str, faults: list[WeightsUnreadable]) -> Iterator[_Route]:
        """The ways to build a version, cheapest first. It walks back along the deltas lazily."""
        found: list[_Route] = []
        deltas: list[tuple[str, Delta]] = []
        broken = WeightsUnreadable(f"the deltas at {uri} lead to no snapshot")
        while uri not in dict(deltas):
            from_here = _Route(uri, [], deltas)
            if self.held and self.held.name == Path(uri).name:
                found.append(from_here)
            found.sort(key=lambda route: route.size)
            while found and found[0].size <= from_here.size:
                yield found.pop(0)
            try:
                manifest = Manifest.read(self._store, uri)
            except WeightsUnreadable as error:
                broken = error
                break
            if manifest.snapshot:
                found.append(_Route(uri, manifest.snapshot, deltas))
            if manifest.delta is None:
                break
            deltas = [(uri, manifest.delta), *deltas]
            uri = f"{uri.rpartition('/')[0]}/{manifest.delta.base}"
        yield from sorted(found, key=lambda route: route.size)
        faults.append(broken)

    def _follow(
        self, route: _Route, draft: Path, stored: StoredVersion, only: Mapping[str, str] | None
    ) -> None:
        weights = f"the weights at {stored.uri}"
        try:
            known = self._start(route, draft, only)
            shards = shards_in(draft) if only is None else [draft / name for name in only]
            for uri, delta in route.deltas:
                known = {}
                if delta.file:
                    self._patch(uri, draft, (delta.file, shards))
                else:
                    patches = [(delta.files[shard.name], [shard]) for shard in shards]
                    in_parallel(partial(self._patch, uri, draft), patches)
            if stored.checksum.startswith(SERIAL):
                intact = content_checksum(draft, stored.checksum) == stored.checksum
            else:
                found = in_parallel(
                    lambda each: known.get(each.name) or shard_digests(each), shards
                )
                if only is None:
                    intact = combined(*found) == stored.checksum
                else:
                    intact = list(map(combined, found)) == list(only.values())
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise WeightsUnreadable(f"{weights} are unreadable: {error}") from error
        if not intact:
            raise WeightsUnreadable(f"{weights} do not match their published checksum")
        if only is None:
            note_verified(shards, stored.checksum)

    def _start(
        self, route: _Route, draft: Path, only: Mapping[str, str] | None
    ) -> dict[str, Digests | None]:
        """Fills the draft with what the deltas apply to. Returns any digests that this took."""

        def is_wanted(name: str) -> bool:
            return only is None or name in only or name == INDEX

        draft.mkdir()
        if route.snapshot:
            files = {each.name: each for each in route.snapshot if is_wanted(each.name)}
            require_room(draft, sum(each.size for each in files.values()))
            found = in_parallel(
                lambda f: f.download(self._store, route.start, draft), files.values()
            )
            return dict(zip(files, found, strict=True))
        assert self.held is not None
        held = [each for each in self.held.iterdir() if is_wanted(each.name)]
        require_room(draft, sum(each.stat().st_size for each in held))
        in_parallel(partial(shutil.copy, dst=draft), held)
        return {}

    def _patch(self, uri: str, draft: Path, patch: tuple[StoredFile, list[Path]]) -> None:
        file, shards = patch
        file.download(self._store, uri, draft)
        apply_delta(draft / file.name, shards)
        (draft / file.name).unlink()


def _has_all(folder: Path, only: Mapping[str, str] | None) -> bool:
    with suppress(OSError, ValueError, LookupError):
        shards = shards_in(folder) if only is None else [folder / name for name in only]
        return all(map(Path.exists, shards))
    return False
