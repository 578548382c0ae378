"""Keeping versions for serving, after training has deleted them from `weights/`."""

import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from rollstream.schemas.errors import WeightsGone
from rollstream.schemas.events import StoredVersion
from rollstream.store.disk import flush, require_room
from rollstream.store.folders import promoted_folders, weight_folders

KEPT_PROMOTIONS = 4
# A younger folder may be a candidate that is still being evaluated.
_CANDIDATE_SECONDS = 86_400


def kept_versions(run_folder: Path) -> list[int]:
    """Those that can be promoted or rolled back to."""
    stored = weight_folders(run_folder).versions() | promoted_folders(run_folder).versions()
    return sorted({0, *stored.values()})


def keep_for_serving(run_folder: Path, stored: StoredVersion) -> Path:
    """Links the version's files into a new folder, or copies them where it cannot."""
    folders = promoted_folders(run_folder)
    source = Path(folders.locate(weight_folders(run_folder).locate(stored.uri)))
    target = folders.new(stored.version)
    try:
        shutil.copytree(source, target, copy_function=_link_or_copy)
        if not any(target.iterdir()):
            raise FileNotFoundError
    except (FileNotFoundError, shutil.Error) as error:
        shutil.rmtree(target, ignore_errors=True)
        raise WeightsGone(f"the files of version {stored.version} are no longer kept") from error
    os.utime(target)
    # Unlike the newest version, it cannot be made again from the log.
    flush(*target.iterdir(), target, target.parent)
    return target


def delete_superseded(
    run_folder: Path, before: Sequence[StoredVersion], kept: Sequence[StoredVersion]
) -> None:
    """Of the versions that were promoted `before`, spares those that are `kept`."""
    spared = {Path(each.uri).name for each in kept}
    known = {Path(each.uri).name for each in before}
    for folder in promoted_folders(run_folder).versions():
        orphaned = time.time() - folder.stat().st_mtime > _CANDIDATE_SECONDS
        if folder.name not in spared and (folder.name in known or orphaned):
            shutil.rmtree(folder, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:
        require_room(Path(target), os.path.getsize(source))
        shutil.copy(source, target)
