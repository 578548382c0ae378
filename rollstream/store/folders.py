"""Where a run's versions and checkpoints lie, and which of them are kept."""

import re
import shutil
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

_NAME = re.compile(r"v(\d+)-[0-9a-f]{8}")


@dataclass(frozen=True)
class VersionFolders:
    root: Path

    def new(self, version: int) -> Path:
        """A name of this attempt's own, so that a fenced trainer overwrites nothing."""
        return self.root / f"v{version:06d}-{uuid.uuid4().hex[:8]}"

    def locate(self, uri: str) -> str:
        """Prefers this run folder's copy, so that a moved or copied run still opens."""
        here = self.root / Path(uri).name
        return str(here) if here.exists() else uri

    def versions(self) -> dict[Path, int]:
        """Every folder here, committed or not."""
        matches = ((folder, _NAME.fullmatch(folder.name)) for folder in self.root.glob("v*"))
        return {folder: int(match[1]) for folder, match in matches if match}

    def delete_below(self, version: int, spare: Collection[str] = ()) -> None:
        """`spare` holds URIs."""
        spared = {Path(uri).name for uri in spare}
        for folder, own in self.versions().items():
            if own < version and folder.name not in spared:
                shutil.rmtree(folder, ignore_errors=True)


def weight_folders(run_folder: Path) -> VersionFolders:
    return VersionFolders(run_folder / "weights")


def promoted_folders(run_folder: Path) -> VersionFolders:
    """Versions that are served or may be rolled back to, however far training has gone on."""
    return VersionFolders(run_folder / "promoted")


def checkpoint_folders(run_folder: Path) -> VersionFolders:
    return VersionFolders(run_folder / "checkpoints")
