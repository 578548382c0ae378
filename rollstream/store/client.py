"""The place that `store.uri` names, through fsspec. It tells a missing file from an outage."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from rollstream.schemas.base import FORMAT
from rollstream.schemas.errors import (
    DeleteRefused,
    InputError,
    RollstreamError,
    StoreUnreachable,
    to_install,
)
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.services import StoreSettings
from rollstream.store.disk import flush, make_private, require_room

T = TypeVar("T")

# A store that has lost its disk, or a folder that is not mounted, calls every file missing.
_MARKER = "rollstream-store.json"
# A socket that is being written to never times out, so each request has a limit as a whole.
_REQUEST_SECONDS, _SLOWEST_BYTES_A_SECOND = 60, 2**20
_LONGEST_PAUSE_SECONDS = 4


def require_usable(recipe: Recipe) -> None:
    """Refuses a store that this host cannot read and write right now."""
    if recipe.store.uri is not None:
        try:
            StoreClient(recipe.store, timeout=0).write_marker()
        except StoreUnreachable as error:
            raise InputError(str(error)) from error


class StoreClient:
    """Blocking calls, retried in an outage. Only a sound store calls a file missing."""

    def __init__(self, settings: StoreSettings, timeout: float | None = None) -> None:
        assert settings.uri is not None
        self.uri = settings.uri
        self._is_s3 = self.uri.startswith(("s3://", "s3a://"))
        self._endpoint = settings.endpoint
        self._timeout = settings.timeout if timeout is None else timeout
        self._has_answered = False

    def write_marker(self) -> None:
        def write() -> None:
            try:
                self._read_marker()
            except FileNotFoundError as error:
                # Some servers would make the bucket at the first write, and so hide a typo.
                if "NoSuchBucket" in str(error.__cause__):
                    raise InputError(f"store.uri: the bucket of {self.uri} is missing") from error
                if not self._fs.async_impl and not self._fs.isdir(self.uri):
                    raise InputError(f"store.uri: the folder {self.uri} is missing") from error
            content = json.dumps({"format": FORMAT}).encode()
            self._fs.pipe_file(f"{self.uri}/{_MARKER}", content, **self._limit())

        self._retry("write to", self.uri, write)

    def locate(self, uri: str) -> str:
        """Where a logged version or checkpoint is, also if the store has moved since."""
        return "/".join([self.uri, *uri.split("/")[-4:]])  # RUN/ID/KIND/NAME

    def read(self, uri: str) -> bytes:
        return self._retry("read", uri, lambda: bytes(self._fs.cat_file(uri, **self._limit())))

    def write(self, uri: str, content: bytes) -> None:
        self._store(uri, lambda: self._fs.pipe_file(uri, content, **self._limit()))

    def get(self, uri: str, file: Path, size: int) -> None:
        require_room(file, size)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._retry("read", uri, lambda: self._fs.get_file(uri, str(file), **self._limit(size)))

    def put(self, file: Path, uri: str) -> None:
        size = file.stat().st_size
        self._store(uri, lambda: self._fs.put_file(str(file), uri, **self._limit(size)))

    def files(self, uri: str) -> dict[str, int]:
        """Each file's size, by its path below the folder. Empty folders do not count."""

        def below(path: str) -> dict[str, int]:
            if self._is_s3:
                found = self._fs.find(path, detail=True, **self._limit()).values()
            else:  # fsspec's own walk passes over folders that it cannot list
                found = self._fs.ls(path, detail=True, **self._limit())
            sizes = {each["name"]: each["size"] for each in found if each["type"] == "file"}
            for each in found:
                if each["type"] == "directory" and each["name"].rstrip("/") != path:
                    with suppress(FileNotFoundError):
                        sizes |= below(each["name"].rstrip("/"))
            return sizes

        top = self._fs._strip_protocol(uri)
        try:
            sizes = self._retry("list", uri, lambda: below(top))
        except FileNotFoundError:
            return {}
        return {str(PurePosixPath(path).relative_to(top)): size for path, size in sizes.items()}

    def get_folder(self, uri: str, folder: Path) -> None:
        for name, size in self.files(uri).items():
            self.get(f"{uri}/{name}", folder / name, size)

    def put_folder(self, folder: Path, uri: str) -> None:
        for file in filter(Path.is_file, sorted(folder.rglob("*"))):
            self.put(file, f"{uri}/{file.relative_to(folder)}")

    def modified(self, uri: str) -> float:
        return float(self._retry("read", uri, lambda: self._fs.modified(uri)).timestamp())

    def delete(self, uri: str) -> None:
        """A file or a folder. Raises DeleteRefused if any of it stays."""

        def remove() -> None:
            self._fs.rm(uri, recursive=True, **self._limit())
            # S3 lists what it refuses inside a 200, which s3fs drops. Asked for one file, it says.
            for left in self._fs.find(uri, **self._limit()):
                self._fs.rm_file(left, **self._limit())

        self._remove(uri, remove)

    def erase(self, uri: str) -> None:
        """Deletes a file with the older versions that an S3 bucket may keep of it."""

        def remove() -> None:
            bucket, key, _ = self._fs.split_path(uri)
            call = partial(self._fs.call_s3, Bucket=bucket, **self._limit())
            if not call("delete_object", Key=key).get("DeleteMarker"):
                return
            while True:
                listed = call("list_object_versions", Prefix=key)
                found = [*listed.get("Versions", ()), *listed.get("DeleteMarkers", ())]
                versions = [each["VersionId"] for each in found if each["Key"] == key]
                for version in versions:
                    call("delete_object", Key=key, VersionId=version)
                if not (versions and listed.get("IsTruncated")):
                    return

        if self._is_s3:
            self._remove(uri, remove)
            return
        self.delete(uri)
        if "file" in self._fs.protocol:  # or a power cut could bring it back
            with suppress(FileNotFoundError):
                flush(Path(self._fs._strip_protocol(uri)).parent)

    def _remove(self, uri: str, remove: Callable[[], None]) -> None:
        def unless_refused() -> None:
            try:
                remove()
            except PermissionError as error:
                raise DeleteRefused(f"store.uri refuses to delete {uri}: {error}") from error

        with suppress(FileNotFoundError):
            self._retry("delete", uri, unless_refused)

    @cached_property
    def _fs(self) -> Any:
        import fsspec

        options: dict[str, object] = {}
        if self._is_s3:
            # boto's retries, inside those of s3fs, would take minutes to report a wrong address.
            options = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
            options |= {"endpoint_url": self._endpoint} if self._endpoint else {}
        try:
            fs, _ = fsspec.url_to_fs(
                self.uri, use_listings_cache=False, skip_instance_cache=True, **options
            )
        except (ImportError, ValueError) as error:
            cause = f"it needs the s3 extra: {to_install('s3')}" if self._is_s3 else error
            raise InputError(f"store.uri: cannot open {self.uri}: {cause}") from error
        if self._is_s3:
            fs.retries, fs.max_concurrency = 2, 4
        return fs

    def _limit(self, size: int = 0) -> dict[str, float]:
        seconds = _REQUEST_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        return {"timeout": seconds} if self._fs.async_impl else {}

    def _read_marker(self) -> None:
        self._fs.cat_file(f"{self.uri}/{_MARKER}", **self._limit())

    def _store(self, uri: str, write: Callable[[], object]) -> None:
        is_local = "file" in self._fs.protocol
        file, top = (Path(self._fs._strip_protocol(each)) for each in (uri, self.uri))

        def in_its_folder() -> None:
            if not self._fs.async_impl:  # the others are object stores, which have no folders
                self._read_marker()
                # The store, and a run's name in it, may be other users' too.
                if is_local and len(parts := file.relative_to(top).parts) > 2:
                    make_private(top.joinpath(*parts[:2]))
                self._fs.makedirs(uri.rpartition("/")[0], exist_ok=True)
            write()
            if is_local:
                flush(file, *(each for each in file.parents if each.is_relative_to(top)))

        self._retry("write", uri, in_its_folder)

    def _retry(self, verb: str, uri: str, request: Callable[[], T]) -> T:
        # URIs come from the log, and must not lead our credentials anywhere else.
        if not f"{uri}/".startswith(f"{self.uri}/") or ".." in uri[len(self.uri) :].split("/"):
            raise FileNotFoundError(f"{uri} is outside store.uri")
        failing_since, pause = None, 0.25
        while True:
            try:
                try:
                    result = request()
                except FileNotFoundError:
                    self._read_marker()
                    break
                self._has_answered = True
                return result
            except RollstreamError:
                raise
            except Exception as error:  # each of fsspec's backends has types of its own
                fault = f"store.uri: cannot {verb} {uri}: {_cause(error)}"
                if failing_since is None:
                    failing_since = time.monotonic()
                    if self._timeout:
                        logging.getLogger("store").warning("%s", fault)
                never_let_in = _is_refusal(error) and not self._has_answered
                if never_let_in or time.monotonic() - failing_since >= self._timeout:
                    raise StoreUnreachable(fault) from error
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise FileNotFoundError(uri)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credential" in type(error).__name__


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return f"the store lacks its {_MARKER}, so it is not mounted or has been emptied"
    text = str(error).partition("\n")[0] or "no answer"
    if _is_refusal(error):
        return f"access is refused ({text}): check the credentials in the environment"
    return text
