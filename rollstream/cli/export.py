"""`rollstream export`: a version as a folder that `from_pretrained` loads."""

import logging
import shutil
import tempfile
from pathlib import Path

from rollstream.cli.attach import attach
from rollstream.cli.interrupts import run_until_interrupted
from rollstream.cli.terminal import say
from rollstream.log.history import COMMAND_PATIENCE, run_files
from rollstream.log.run_log import only
from rollstream.log.topics import Topic
from rollstream.schemas.errors import InputError, WeightsGone
from rollstream.schemas.events import Weights
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_files import RunFiles
from rollstream.text.model_files import fetch_model


def command(run: str, bootstrap: str | None, target: Path, version: int | None) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already: name a new or empty folder")
    logging.disable()
    # Imported first: on a run that is up, an old version is deleted within a few steps.
    import torch
    from transformers import AutoTokenizer

    from rollstream.model.loading import assign_weights, load_model
    from rollstream.store.tensors import inherit_permissions, read_tensors

    recipe, files, event = run_until_interrupted(_find(run, bootstrap, version))
    try:
        tensors = read_tensors(str(files.fetch(event)), event.checksum)
    except WeightsGone as error:
        kept = recipe.train.keep_versions
        if files.in_store and files.weights.holding([event.uri]):
            raise  # it is kept, but lacks a file
        raise InputError(
            f"version {event.version} is no longer in {files.place}: train.keep_versions "
            f"keeps the newest {kept}. `rollstream replay --into` can train an older one again"
        ) from error

    base = fetch_model(recipe.model.path)
    # In the published type: the base model's narrower one would round the training away.
    model = load_model(base, torch.device("cpu"), next(iter(tensors.values())).dtype)
    assign_weights(model, tensors)
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.absolute().parent) as draft:
        model.save_pretrained(draft)
        AutoTokenizer.from_pretrained(base).save_pretrained(draft)
        target.mkdir(exist_ok=True)
        for file in Path(draft).iterdir():
            inherit_permissions(Path(shutil.move(file, target)))
    say(f"wrote version {event.version} to {target}")


async def _find(
    run: str, bootstrap: str | None, version: int | None
) -> tuple[Recipe, RunFiles, Weights]:
    async with attach(run, bootstrap) as attached:
        entries = await attached.log.scan_back(
            Topic.WEIGHTS,
            0,
            (await attached.log.ends(Topic.WEIGHTS))[0],
            lambda found: any(not version or e.version <= version for e in only(Weights, found)),
        )
        files = await run_files(attached.log, attached.recipe, COMMAND_PATIENCE)
    events = {event.version: event for event in only(Weights, entries)}
    if not events:
        raise InputError(f"the run {attached.recipe.run.name!r} has not trained a version yet")
    if version is not None and version not in events:
        raise InputError(f"there is no version {version}: the newest is {max(events)}")
    return attached.recipe, files, events[version or max(events)]
