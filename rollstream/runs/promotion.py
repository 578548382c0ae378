"""Choosing by hand which version is served, and which one training goes on from."""

from contextlib import suppress

from rollstream.log.control import ControlState
from rollstream.log.history import History
from rollstream.runs.attach import AttachedRun
from rollstream.runs.versions import write_base_model
from rollstream.schemas.errors import InputError, WeightsGone
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Promotion, Rollback, StoredVersion
from rollstream.store.run_files import RunFiles, kept_versions


async def promote(run: AttachedRun, version: int | None) -> int:
    """Serves a version, by default the newest. Returns its number."""
    async with ControlState.open(run.log) as control:
        history = await _history(run)
        if not serves_promoted(run.recipe):
            raise InputError(
                "this run serves its newest version: promotion needs gateway.serve=promoted"
            )
        version = max(history.events) if version is None else version
        uri, checksum = _keep(run.recipe, control, history, version)
        await control.decide(Promotion(version=version, uri=uri, checksum=checksum), history.files)
    return version


async def roll_back(run: AttachedRun, version: int | None) -> int:
    """Serves and trains from an earlier version, by default the one before. Returns its number."""
    async with ControlState.open(run.log) as control:
        history = await _history(run)
        version = _one_before(run.recipe, control, history) if version is None else version
        uri, checksum = _keep(run.recipe, control, history, version)
        await control.decide(Rollback(version=version, uri=uri, checksum=checksum), history.files)
    return version


def serves_promoted(recipe: Recipe) -> bool:
    return recipe.gateway is not None and recipe.gateway.serve == "promoted"


async def _history(run: AttachedRun) -> History:
    history = await History.for_command(run.log, run.recipe)
    if history.last is None:
        raise InputError(f"the run {run.log.name!r} has not trained a version yet")
    return history


def _one_before(recipe: Recipe, control: ControlState, history: History) -> int:
    if serves_promoted(recipe):
        if not (served := control.served and control.served.version):
            raise InputError("version 0 is served: to take training back too, name a version")
        return max((each.version for each in control.promoted if each.version < served), default=0)
    newest = history.events[max(history.events)]
    if not (current := newest.version if newest.restores is None else newest.restores):
        raise InputError("the newest version has the weights of version 0 already")
    return current - 1


def _keep(recipe: Recipe, control: ControlState, history: History, version: int) -> tuple[str, str]:
    """The URI and checksum of a copy that training does not delete."""
    files = history.files
    if version == 0:
        return _write_base_model(recipe, files)
    if version > (newest := max(history.events)):
        raise InputError(f"there is no version {version}: the newest is {newest}")
    sources: list[StoredVersion] = [
        *control.promoted,
        *control.bests[-1:],
        *history.events.values(),
    ]
    for stored in (each for each in sources if each.version == version):
        with suppress(WeightsGone):
            return files.keep_for_serving(stored, files.fetch(stored)).uri, stored.checksum
    kept = ", ".join(map(str, kept_versions(files)))
    raise InputError(f"version {version} is no longer kept; these are: {kept}")


def _write_base_model(recipe: Recipe, files: RunFiles) -> tuple[str, str]:
    uri = files.promoted.new_uri(0)
    checksum = write_base_model(recipe, files.draft(uri), files.shard_bytes)
    files.send_promoted(Promotion(version=0, uri=uri, checksum=checksum))
    return uri, checksum
