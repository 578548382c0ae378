"""A run's images, each stored once under its SHA-256, exactly as it came."""

import re
import time
import uuid
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rollstream.images.files import digest_of
from rollstream.schemas.errors import DeleteRefused, InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.store.client import StoreClient
from rollstream.store.disk import flush, flush_parents, make_private, require_room

STORED = "sha256:"
"""Before a digest in a ticket's row."""
_GRACE_SECONDS = 600
_DIGEST = re.compile("[0-9a-f]{64}")
_LAYOUT = "images/1"
"""The number is the format's."""


class ImageStore:
    """A run's images, in its folder or its store. The methods block."""

    def __init__(self, recipe: Recipe) -> None:
        self._run_folder = recipe.run.folder
        self._folder = recipe.run.folder / _LAYOUT
        max_age = recipe.gateway.max_age if recipe.gateway else None
        self.grace = min(_GRACE_SECONDS, max_age or _GRACE_SECONDS)
        """Seconds for which an image is kept although no record names it yet."""
        self._client = StoreClient(recipe.store) if recipe.store.uri else None
        self._uri = f"{recipe.store.uri}/{recipe.run.name}/{_LAYOUT}"
        self._recent = lru_cache(maxsize=32)(self._read)
        self._held: dict[str, bytes] = {}

    def get(self, digest: str) -> bytes:
        return self._held.get(digest) or self._recent(digest)

    def hold(self, data: bytes) -> None:
        """Keeps an image that no record will name, such as a held-out row's, in memory."""
        self._held[digest_of(data)] = data

    def put(self, data: bytes) -> str:
        """Stores an image so that it outlasts a crash, and returns its digest."""
        digest = digest_of(data)
        with suppress(InputError, OSError):
            # An older one is stored again, or retention might take it before its record is there.
            if time.time() - (self.stored_at(digest) or 0) < self.grace / 2:
                self._read(digest)
                return digest
        if self._client:
            self._client.write(f"{self._uri}/{digest}", data)
            return digest
        require_room(self._folder, len(data))
        try:
            make_private(self._run_folder)
            self._folder.mkdir(parents=True, exist_ok=True)
            (draft := self._folder / f".{uuid.uuid4().hex}").write_bytes(data)
            flush(draft)
            draft.replace(self._folder / digest)
            flush_parents(self._folder / digest)
        except OSError as error:
            raise RollstreamError(f"cannot store an image in {self._folder}: {error}") from error
        return digest

    def digests(self) -> set[str]:
        stored = self._client.files(self._uri) if self._client else self._folder.glob("*")
        return set(filter(_DIGEST.fullmatch, (Path(file).name for file in stored)))

    def stored_at(self, digest: str) -> float | None:
        """When it was last stored, or None if it is not there."""
        with suppress(FileNotFoundError):
            if self._client:
                return self._client.modified(f"{self._uri}/{digest}")
            return (self._folder / digest).stat().st_mtime
        return None

    def namesakes_last_write(self, place: str) -> float:
        """When a run of this name last wrote to the store, other than the one at `place`."""
        assert self._client is not None
        top, times = place.rpartition("/")[0], [0.0]
        for uri in (f"{top}/{name}" for name in self._client.files(top)):
            if not uri.startswith((f"{place}/", f"{self._uri}/")):
                with suppress(FileNotFoundError):
                    times.append(self._client.modified(uri))
        return max(times)

    def copy_to(self, other: "ImageStore") -> None:
        for digest in self.digests():
            with suppress(InputError):  # a step that needs a damaged one says so
                other.put(self._read(digest))

    def require_in_reach(self) -> None:
        """Raises unless this host has the images: the log does not say where a run's folder is."""
        if not (self._client or self._folder.is_dir()):
            raise InputError(
                f"the run's images are not in {self._folder}: name the run by its folder, on the "
                "host that has it"
            )

    def delete(self, digest: str) -> None:
        """Deletes an image for good. Raises DeleteRefused if it stays."""
        if self._client:
            self._client.erase(f"{self._uri}/{digest}")
            return
        try:
            with suppress(FileNotFoundError):
                (self._folder / digest).unlink()
                flush(self._folder)  # or a power cut could bring it back
        except OSError as error:
            raise DeleteRefused(f"cannot delete {error.filename}: {error.strerror}") from error

    def _read(self, digest: str) -> bytes:
        client, place = self._client, self._uri if self._client else self._folder
        with suppress(FileNotFoundError):
            uri = f"{place}/{digest}"
            data = client.read(uri) if client else (self._folder / digest).read_bytes()
            if digest_of(data) == digest:
                return data
        raise InputError(f"the image {digest} is missing from {place}, or damaged")
