"""One reader's own copies of what a store holds, as whole and verified folders."""

import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.records import StoredVersion
from rollstream.store.client import StoreClient
from rollstream.store.deltas import apply_delta
from rollstream.store.disk import require_room
from rollstream.store.layout import content_checksum
from rollstream.store.locks import ScratchFolder
from rollstream.store.manifest import Delta, Manifest, StoredFile


class _Route(NamedTuple):
    start: str
    snapshot: list[StoredFile]
    """Empty if it starts from the copy that is held."""
    deltas: list[tuple[str, Delta]]

    @property
    def size(self) -> int:
        return sum(each.size for each in [*self.snapshot, *(d.file for _, d in self.deltas)])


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

    def fetch(self, stored: StoredVersion) -> Path:
        """Downloads a version by the route with the fewest bytes that gives its checksum."""
        target = self.folder / Path(stored.uri).name
        if target == self.held:
            return target
        faults: list[WeightsUnreadable] = []
        for route in self._routes(self._store.locate(stored.uri), faults):
            draft = self.folder / "draft"
            try:
                self._follow(route, draft, stored)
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

    def _follow(self, route: _Route, draft: Path, stored: StoredVersion) -> None:
        weights = f"the weights at {stored.uri}"
        for file in route.snapshot:
            file.download(self._store, route.start, draft)
        try:
            if not route.snapshot:
                assert self.held is not None
                require_room(draft, sum(file.stat().st_size for file in self.held.iterdir()))
                shutil.copytree(self.held, draft)
            for uri, delta in route.deltas:
                apply_delta(path := delta.file.download(self._store, uri, draft), draft)
                path.unlink()
            intact = content_checksum(draft) == stored.checksum
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise WeightsUnreadable(f"{weights} are unreadable: {error}") from error
        if not intact:
            raise WeightsUnreadable(f"{weights} do not match their published checksum")
