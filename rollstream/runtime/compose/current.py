"""The link by which every container finds the run that `prepare` has begun."""

import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog
from rollstream.runs.status import CURRENT_RUN_VARIABLE
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder


def link() -> Path:
    return Path(os.environ.get(CURRENT_RUN_VARIABLE, "runs/current"))


def make_current(folder: RunFolder) -> None:
    draft = link().with_suffix(".draft")
    draft.unlink(missing_ok=True)
    draft.symlink_to(folder.path.absolute())
    draft.replace(link())


def current_folder() -> RunFolder:
    return RunFolder(link().resolve())


def prepared_at() -> int:
    """When the link was made, which is at every `docker compose up`."""
    return link().lstat().st_mtime_ns


def cluster_of(recipe: Recipe) -> Cluster:
    if recipe.kafka.bootstrap is None:
        raise InputError("containers need kafka.bootstrap")
    return Cluster.of(recipe.kafka, recipe.kafka.bootstrap)


def open_log(recipe: Recipe) -> AbstractAsyncContextManager[RunLog]:
    return RunLog.open(recipe.run.name, cluster_of(recipe))
