"""A run's images, each stored once under its SHA-256, exactly as it came."""

import uuid
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rollstream.images.files import digest_of
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.store.bucket import Bucket
from rollstream.store.disk import flush, require_room

_LAYOUT = "images/1"
"""The number is the format's."""


class Shelf:
    """Its methods block."""

    def __init__(self, recipe: Recipe) -> None:
        self._folder = recipe.run.folder / _LAYOUT
        self._bucket = Bucket(recipe.store) if recipe.store.uri else None
        self._uri = f"{recipe.store.uri}/{recipe.run.name}/{_LAYOUT}"
        self.get = lru_cache(maxsize=32)(self._read)

    def put(self, data: bytes) -> str:
        """Returns once it would outlast a crash, as a record that names it will."""
        digest = digest_of(data)
        with suppress(InputError, OSError):
            self._read(digest)
            return digest
        if self._bucket:
            self._bucket.write(f"{self._uri}/{digest}", data)
            return digest
        require_room(self._folder, len(data))
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (draft := self._folder / f".{uuid.uuid4().hex}").write_bytes(data)
            flush(draft)
            draft.replace(self._folder / digest)
            flush(self._folder)
        except OSError as error:
            raise RollstreamError(f"cannot store an image in {self._folder}: {error}") from error
        return digest

    def copy_to(self, other: "Shelf") -> None:
        stored = self._bucket.files(self._uri) if self._bucket else self._folder.glob("[!.]*")
        for file in stored:
            with suppress(InputError):  # a step that needs a damaged one says so
                other.put(self._read(Path(file).name))

    def require_in_reach(self) -> None:
        """The log does not say where a run's folder is."""
        if not (self._bucket or self._folder.is_dir()):
            raise InputError(
                f"the run's images are not in {self._folder}: name the run by its folder, on the "
                "host that has it"
            )

    def delete(self, digest: str) -> None:
        if self._bucket:
            self._bucket.delete(f"{self._uri}/{digest}")
        else:
            (self._folder / digest).unlink(missing_ok=True)

    def _read(self, digest: str) -> bytes:
        bucket, place = self._bucket, self._uri if self._bucket else self._folder
        with suppress(FileNotFoundError):
            uri = f"{place}/{digest}"
            data = bucket.read(uri) if bucket else (self._folder / digest).read_bytes()
            if digest_of(data) == digest:
                return data
        raise InputError(f"the image {digest} is missing from {place}, or damaged")
