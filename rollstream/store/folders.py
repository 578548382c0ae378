"""Where a run's versions and checkpoints lie, and which of them are kept."""

import re
import shutil
import uuid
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

    def delete_below(self, version: int) -> None:
        for folder in self.root.glob("v*"):
            if (match := _NAME.fullmatch(folder.name)) and int(match[1]) < version:
                shutil.rmtree(folder, ignore_errors=True)


def weight_folders(run_folder: Path) -> VersionFolders:
    return VersionFolders(run_folder / "weights")


def checkpoint_folders(run_folder: Path) -> VersionFolders:
    return VersionFolders(run_folder / "checkpoints")
