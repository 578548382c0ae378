"""What `up` settles before any role starts: which run this is, and whether it may go on."""

import asyncio
import itertools
import os
import re
import socket
import time
from collections.abc import Callable

from rollstream.config.loading import flatten
from rollstream.log.cluster import Cluster
from rollstream.log.control import BASE_MODEL, begin_run, logged_recipe, read_control
from rollstream.log.health import HEARTBEAT_SECONDS, SILENT_SECONDS
from rollstream.log.repair import repair_log
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.fingerprints import OTHER_HOLDOUT, changes, holds_out_other_rows, log_changes
from rollstream.runtime.seen_ends import save_ends, seen_ends, with_sinks_places
from rollstream.runtime.store_claim import claim_store, require_moved_store
from rollstream.schemas.errors import CannotResume, InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import KEYS
from rollstream.schemas.recipe.moves import moved_like
from rollstream.schemas.records import Metric, Stop
from rollstream.store.folders import weight_folders
from rollstream.store.run_folder import RunFolder


def renamed(recipe: Recipe, name: str) -> Recipe:
    """In the same folder."""
    run = recipe.run.model_copy(update={"name": name, "dir": recipe.run.folder})
    return recipe.model_copy(update={"run": run})


def with_begun_defaults(recipe: Recipe) -> Recipe:
    """The recipe as it continues the run in its folder, if there is one."""
    folder = RunFolder(recipe.run.folder)
    return recipe.continuing(folder.recipe()) if recipe.gateway and folder.exists else recipe


def follow_fresh_name(recipe: Recipe) -> Recipe:
    """After `--fresh` on a cluster, the same recipe means the run that its folder now holds."""
    folder = RunFolder(recipe.run.folder)
    name = folder.recipe().run.name if folder.exists else ""
    return renamed(recipe, name) if re.fullmatch(rf"{_stem(recipe)}\d+", name) else recipe


async def with_unused_name(recipe: Recipe, cluster: Cluster) -> Recipe:
    """Topics cannot be renamed, so on a cluster it is the fresh run that takes another name."""
    async with cluster.admin() as admin, cluster.bounded("list the topics"):
        taken = {topic.rpartition(".")[0] for topic in await admin.list_topics()}
    names = (f"{_stem(recipe)}{n}" if n else recipe.run.name for n in itertools.count())
    return renamed(recipe, next(name for name in names if name not in taken))


async def begin_or_resume(
    log: RunLog,
    recipe: Recipe,
    folder: RunFolder,
    fingerprints: dict[str, str],
    say: Callable[[str], None],
) -> Stop | None:
    """Returns the stop of a run that is already finished."""
    await _refuse_if_up_elsewhere(log, folder)
    if begun := (await read_control(log))[0]:
        await require_moved_store(log, logged_recipe(begun), recipe)
        if logged_recipe(begun).store.uri:
            await claim_store(log, recipe, folder)
    await repair(log, recipe, folder, say)
    start, _, _ = await read_control(log)
    if start is None and weight_folders(folder.path).root.exists():
        # A new log would reuse the numbers of the folder's versions, and then delete them.
        raise CannotResume(
            f"{folder.path} holds weights that this broker knows nothing of: keep "
            "kafka.bootstrap as it was, or"
        )
    changed = await changes(log, fingerprints)
    if finished := await begin_run(log, recipe, fingerprints.get(BASE_MODEL)):
        if folder.exists and (moved := moved_like(folder.recipe(), recipe)) != folder.recipe():
            folder.save_recipe(moved)  # for export and the other commands
        for name in changed:
            say(f"the {name} has changed since")
        return finished
    if start is None:
        await claim_store(log, recipe, folder)
    else:
        was, now = flatten(logged_recipe(start)), flatten(recipe.as_stated)
        for key in now:
            if was.get(key) != now[key] and not KEYS[key].per_host:
                say(f"{key} has changed from {was.get(key)} to {now[key]}")
        edited = recipe.data.holdout and "data" in changed
        if edited or holds_out_other_rows(moved_like(logged_recipe(start), recipe), recipe):
            say(f"warning: {OTHER_HOLDOUT}")
    for sentence in await log_changes(log, fingerprints):
        say(sentence)
    return None


async def repair(
    log: RunLog, recipe: Recipe, folder: RunFolder, say: Callable[[str], None]
) -> None:
    """Makes a log that has lost its tail consistent again, while none of the roles is up."""
    began_with = moved_like(folder.recipe(), recipe) if folder.exists else recipe
    seen = with_sinks_places(folder, seen_ends(folder, recipe))
    # An empty log, or another broker's, is not this folder's: a repair would delete its versions.
    if not any((await log.all_ends()).values()):
        if weight_folders(folder.path).root.exists():
            return
    elif began_with.kafka.bootstrap == recipe.kafka.bootstrap:
        for sentence in await repair_log(log, began_with, seen, leads=True):
            say(f"warning: {sentence}")
    if seen:
        await save_ends(folder, recipe, await log.all_ends())


def _stem(recipe: Recipe) -> str:
    return f"{recipe.run.name[:88]}-fresh"


async def _refuse_if_up_elsewhere(log: RunLog, folder: RunFolder) -> None:
    """The folder's lock sees neither an `up` in another folder nor roles started by hand."""

    async def heartbeats(starts: dict[int, int]) -> list[Metric]:
        records = [entry.record async for entry in log.scan(Topic.METRICS, starts)]
        return [each for each in records if isinstance(each, Metric) and each.name == "heartbeat"]

    def elsewhere(beats: list[Metric]) -> list[Metric]:
        here = ("up", socket.gethostname(), os.fspath(folder.path))
        claims = [beat for beat in beats if beat.message]
        return [b for b in claims if (b.role, b.process.rpartition(":")[0], b.message) != here]

    recent = await heartbeats(await log.offsets_at(Topic.METRICS, time.time() - SILENT_SECONDS))
    if elsewhere(recent):
        ends = await log.ends(Topic.METRICS)
        await asyncio.sleep(2 * HEARTBEAT_SECONDS)
        for beat in elsewhere(await heartbeats(ends)):
            raise InputError(
                f"the run {log.name!r} is already up in {beat.message} (process {beat.process}): "
                "stop it, or set another run.name"
            )
