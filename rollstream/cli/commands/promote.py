"""`rollstream promote` and `rollback`: choosing by hand which version is served."""

import logging
from contextlib import suppress

from rollstream.log.control import ControlState
from rollstream.log.history import History
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import AttachedRun, attach
from rollstream.schemas.errors import InputError, WeightsGone
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Promotion, Rollback, StoredVersion
from rollstream.store.run_files import RunFiles, kept_versions
from rollstream.terminal import say
from rollstream.text.model_files import fetch_model


def command(run: str, bootstrap: str | None, version: int | None, back: bool) -> None:
    async def order() -> None:
        async with attach(run, bootstrap) as attached, ControlState.open(attached.log) as orders:
            history = await History.for_command(attached.log, attached.recipe)
            if history.last is None:
                raise InputError(f"the run {attached.log.name!r} has not trained a version yet")
            await (_roll_back if back else _promote)(attached, orders, history, version)

    logging.disable()
    run_until_interrupted(order())


async def _promote(
    run: AttachedRun, orders: ControlState, history: History, version: int | None
) -> None:
    if not _serves_promoted(run.recipe):
        raise InputError(
            "this run serves its newest version: promotion needs gateway.serve=promoted"
        )
    version = max(history.events) if version is None else version
    uri, checksum = _keep(run.recipe, orders, history, version)
    await orders.give(Promotion(version=version, uri=uri, checksum=checksum), history.files)
    say(f"promoted version {version}")


async def _roll_back(
    run: AttachedRun, orders: ControlState, history: History, version: int | None
) -> None:
    if version is None:
        newest = history.events[max(history.events)]
        version = (newest.version if newest.restores is None else newest.restores) - 1
        if _serves_promoted(run.recipe):
            if not (orders.served and orders.served.version):
                raise InputError("version 0 is served: to take training back too, name a version")
            earlier = (
                each.version for each in orders.promoted if each.version < orders.served.version
            )
            version = max(earlier, default=0)
        if version < 0:
            raise InputError("the newest version has the weights of version 0 already")
    uri, checksum = _keep(run.recipe, orders, history, version)
    await orders.give(Rollback(version=version, uri=uri, checksum=checksum), history.files)
    served = "is served again, and " if _serves_promoted(run.recipe) else ""
    say(f"version {version} {served}is where the trainer goes on from, under a new number")


def _serves_promoted(recipe: Recipe) -> bool:
    return recipe.gateway is not None and recipe.gateway.serve == "promoted"


def _keep(recipe: Recipe, orders: ControlState, history: History, version: int) -> tuple[str, str]:
    """The URI and checksum of a copy that training does not delete."""
    files = history.files
    if version == 0:
        return _write_base_model(recipe, files)
    if version > (newest := max(history.events)):
        raise InputError(f"there is no version {version}: the newest is {newest}")
    sources: list[StoredVersion] = [*orders.promoted, *orders.bests[-1:], *history.events.values()]
    for stored in (each for each in sources if each.version == version):
        with suppress(WeightsGone):
            return files.keep_for_serving(stored, files.fetch(stored)).uri, stored.checksum
    kept = ", ".join(map(str, kept_versions(files)))
    raise InputError(f"version {version} is no longer kept; these are: {kept}")


def _write_base_model(recipe: Recipe, files: RunFiles) -> tuple[str, str]:
    import torch

    from rollstream.model.adapters import load_policy, write_version

    model = load_policy(recipe, fetch_model(recipe.model.path), torch.device("cpu"), torch.float32)
    uri = files.promoted.new_uri(0)
    checksum = write_version(model, files.draft(uri), files.shard_bytes)
    files.send_promoted(Promotion(version=0, uri=uri, checksum=checksum))
    return uri, checksum
