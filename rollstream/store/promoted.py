"""Which versions are kept for serving, after training has deleted them from `weights/`."""

from collections.abc import Sequence
from pathlib import Path

from rollstream.schemas.records import StoredVersion
from rollstream.store.run_files import RunFiles

KEPT_PROMOTIONS = 4
# A younger folder may be a candidate that is still being evaluated.
_CANDIDATE_SECONDS = 86_400


def kept_versions(files: RunFiles) -> list[int]:
    """Those that can be promoted or rolled back to."""
    stored = files.weights.versions() | files.promoted.versions()
    return sorted({0, *stored.values()})


def delete_superseded(
    files: RunFiles, before: Sequence[StoredVersion], kept: Sequence[StoredVersion]
) -> None:
    """Of the versions that were promoted `before`, spares those that are `kept`."""
    spared = {Path(each.uri).name for each in kept}
    known = {Path(each.uri).name for each in before}
    for uri in files.promoted.versions():
        name = Path(uri).name
        if name not in spared and (name in known or files.promoted.age(uri) > _CANDIDATE_SECONDS):
            files.promoted.delete(uri)
