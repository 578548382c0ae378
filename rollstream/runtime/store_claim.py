"""Whether a run's part of the store is there, and is not in use by a copy of the run's folder."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from rollstream.log.broker import stored_cluster_id
from rollstream.log.history import run_files
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.base import Part
from rollstream.schemas.errors import CannotResume
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Weights
from rollstream.store.client import StoreClient
from rollstream.store.run_folder import RunFolder


class _Owner(Part):
    format: Literal[1] = 1
    folder: Path


async def require_moved_store(log: RunLog, was: Recipe, now: Recipe) -> None:
    """Refuses another `store.uri`, unless the run's newest version has moved there."""
    if None in (was.store.uri, now.store.uri) or was.store.uri == now.store.uri:
        return
    if event := await log.newest(Topic.WEIGHTS, Weights):
        files = await run_files(log, now)
        if not await asyncio.to_thread(files.weights.holding, [event.uri]):
            raise CannotResume(
                f"store.uri was {was.store.uri}, and {now.store.uri} lacks the run's version "
                f"{event.version}: move the store's files there, or"
            )


async def claim_store(log: RunLog, recipe: Recipe, folder: RunFolder) -> None:
    """Refuses a copy of a run's folder. Each has its own log, and deletes the other's files."""
    if recipe.store.uri is None or recipe.kafka.bootstrap is not None:
        return
    bucket, uri = StoreClient(recipe.store), f"{(await run_files(log, recipe)).place}/owner.json"
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValidationError):
        owner = _Owner.model_validate_json(await asyncio.to_thread(bucket.read, uri))
        other = RunFolder(owner.folder)
        if other.path.samefile(folder.path):
            return
        is_copy = stored_cluster_id(other.kafka) == stored_cluster_id(folder.kafka)
        if is_copy and other.recipe().store.uri == recipe.store.uri:
            raise CannotResume(
                f"{folder.path} is a copy of {other.path}, and the two would delete each other's "
                f"versions in {recipe.store.uri}: resume that one, or delete or rename it, or"
            )
    owner = _Owner(folder=folder.path.resolve())
    await asyncio.to_thread(bucket.write, uri, owner.model_dump_json().encode())
