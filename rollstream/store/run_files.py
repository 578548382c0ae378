"""A run's versions and checkpoints in its own folder, where each is used as it lies."""

import math
import os
import shutil
from pathlib import Path

from rollstream.schemas.errors import RollstreamError, WeightsGone
from rollstream.schemas.records import Checkpoint, StoredVersion
from rollstream.store.disk import flush_tree, require_room
from rollstream.store.folders import Folders, checkpoint_folders, promoted_folders, weight_folders
from rollstream.store.private import make_private


class RunFiles:
    """Its methods block. `StoreFiles` does the same with a store."""

    in_store = False
    shard_bytes = math.inf

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self.place = str(run_folder)
        self.weights: Folders = weight_folders(run_folder)
        self.checkpoints: Folders = checkpoint_folders(run_folder)
        self.promoted: Folders = promoted_folders(run_folder)

    def prepare(self) -> None:
        """Before a run's first version."""
        make_private(self._folder)

    def fetch(self, stored: StoredVersion) -> Path:
        """A folder on this host with the whole version, until the next fetch or send."""
        in_weights = weight_folders(self._folder).locate(stored.uri)
        return Path(promoted_folders(self._folder).locate(in_weights))

    def fetch_checkpoint(self, checkpoint: Checkpoint) -> Path:
        """Until `release`. The folder may be incomplete, which reading it shows."""
        return Path(checkpoint_folders(self._folder).locate(checkpoint.uri))

    def release(self) -> None:
        """Deletes this host's copies, but for the version that the next delta builds on."""

    def close(self) -> None:
        """Deletes this host's copies."""

    def draft(self, uri: str) -> Path:
        """Where to write what is then sent to a new URI."""
        return Path(uri)

    def send_version(self, stored: StoredVersion) -> dict[str, float]:
        """Returns metrics."""
        _flush(Path(stored.uri), "weights")
        return {}

    def send_checkpoint(self, checkpoint: Checkpoint) -> None:
        _flush(Path(checkpoint.uri), "a checkpoint")

    def send_promoted(self, stored: StoredVersion) -> None:
        _flush(Path(stored.uri), "weights")

    def replace(self, stored: StoredVersion, folder: Path) -> None:
        """Puts a sound copy in the place of a committed version's files."""
        target = weight_folders(self._folder).root / Path(stored.uri).name
        shutil.rmtree(target, ignore_errors=True)
        _flush(folder.rename(target), "weights")

    def mend(self, stored: StoredVersion) -> bool:
        """The same, from this host's own copy. False if there is none."""
        return False

    def delete_versions_below(self, version: int) -> None:
        self.weights.delete_below(version)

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


def _flush(folder: Path, what: str) -> None:
    """Before the record that names it, which a power cut would otherwise leave without files."""
    try:
        flush_tree(folder)
    except OSError as error:
        raise RollstreamError(f"cannot write {what} to {folder}: {error}") from error


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:
        require_room(Path(target), os.path.getsize(source))
        shutil.copy(source, target)
