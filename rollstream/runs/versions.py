"""Finding a version of a run, and fetching its weights."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rollstream.engines.interface import Engine
from rollstream.log.control import BASE_MODEL, ControlState, logged_inputs
from rollstream.log.history import COMMAND_STORE_SECONDS, run_files
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.producers import fingerprints
from rollstream.producers.evaluation.harness import Harness
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.schemas.errors import InputError, WeightsGone
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Evaluation, StoredVersion, Weights
from rollstream.store.run_files import RunFiles
from rollstream.text.model_files import fetch_model

_NAME_ITS_PLACE = (
    "`rollstream up` with a recipe that names its new place tells the run where it is, and trains "
    "no further if the run is finished"
)


@dataclass(frozen=True)
class FoundVersion:
    recipe: Recipe
    files: RunFiles
    stored: StoredVersion | None
    """None is version 0, of which a run keeps no files."""
    evaluations: list[Evaluation]
    newest_of: RunRef | None
    """Set if the newest version was asked for, so that a newer one would do as well."""

    @property
    def version(self) -> int:
        return self.stored.version if self.stored else 0

    async def load_into(self, model: Engine | Harness, *, is_new: bool = False) -> int:
        """Loads the weights, and returns their version. A model that `is_new` has version 0's."""
        found, stored = self, self.stored
        # A live run may have moved on, and deleted them, while the model was being built.
        if self.newest_of and stored and not self.files.weights.holding([stored.uri]):
            async with self.newest_of.attach() as run:
                found = replace(self, stored=await _committed(run.log, None))
        if not (stored or is_new) and (load_base := getattr(model, "load_base", None)):
            await load_base()  # a server reads model.path itself
        elif stored or not is_new:
            with found.fetched() as weights:
                await model.load(weights)
        return found.version

    @contextmanager
    def fetched(self) -> Iterator[StoredVersion]:
        """The version, with a folder on this host for its `uri`."""
        if self.stored:
            yield self._fetch(self.stored)
            return
        with TemporaryDirectory() as scratch:
            checksum = write_base_model(self.recipe, folder := Path(scratch, "v0"))
            yield StoredVersion(type="base", version=0, uri=str(folder), checksum=checksum)

    def _fetch(self, stored: StoredVersion) -> StoredVersion:
        files = self.files
        try:
            if not (folder := files.fetch(stored)).exists():
                raise WeightsGone(f"the weights at {folder} are missing")
        except WeightsGone as error:
            if files.in_store and files.weights.holding([stored.uri]):
                raise  # it is kept, but lacks a file
            raise InputError(
                f"version {stored.version} is no longer in {files.place}: train.keep_versions "
                f"keeps the newest {self.recipe.train.keep_versions}, and train.keep_every every "
                "Nth. `rollstream replay --into` can train an older one again"
            ) from error
        return stored.model_copy(update={"uri": str(folder)})


def write_base_model(recipe: Recipe, folder: Path, shard_bytes: float = math.inf) -> str:
    """Writes version 0 in the form of any other version, and returns its checksum."""
    import torch

    from rollstream.model.adapters import load_policy, write_version

    model = load_policy(recipe, fetch_model(recipe.model.path), torch.device("cpu"), torch.float32)
    return write_version(model, folder, shard_bytes)


async def find_version(
    ref: RunRef, wanted: int | str | None, *, with_base: bool = True
) -> FoundVersion:
    """Finds a version by its number, or `best`, or for None the newest."""
    async with ref.attach() as run, ControlState.open(run.log) as control:
        log, recipe = run.log, run.recipe
        stored: StoredVersion | None = None
        if isinstance(wanted, str):
            stored = _best(control, run)
        elif control.bests and control.bests[-1].version == wanted:
            stored = control.bests[-1]
        elif wanted != 0:
            stored = await _committed(log, wanted)
        await _require_same_model(log, recipe, not stored or (with_base and bool(recipe.lora)))
        files = await run_files(log, recipe, COMMAND_STORE_SECONDS)
        newest_of = ref if wanted is None else None
        return FoundVersion(recipe, files, stored, list(control.evaluations), newest_of)


async def _require_same_model(log: RunLog, recipe: Recipe, needs_base: bool) -> None:
    """A version is nothing without the run's tokenizer, and an adapter without its base."""
    path = recipe.model.path
    if os.path.isabs(path) and not os.path.exists(path):
        raise InputError(f"the run's model is no longer in {path}: {_NAME_ITS_PLACE}")
    now = fingerprints.of_model(fetch_model(path, weights=needs_base))
    changed = fingerprints.changed(await logged_inputs(log), now)
    for name in ("tokenizer", *[BASE_MODEL] * needs_base):
        if name in changed:
            raise InputError(
                f"the {name} in {path} is not the one that the run was trained with: put that one "
                f"back, or {_NAME_ITS_PLACE}"
            )


def _best(control: ControlState, run: AttachedRun) -> StoredVersion | None:
    recipe, measured = run.recipe, control.measured
    if recipe.promotes:
        if control.served and control.served.version:
            return control.served
        run.notify("warning: the best is version 0, the untrained model, since it is served")
        return None
    if measured.kept is None:
        cause = "no trained version has been evaluated yet"
        cause = cause if recipe.data.has_eval else "it has no data.eval"
        raise InputError(f"the run {recipe.run.name!r} has no best version: {cause}")
    if measured.best_version:
        return control.bests[-1]
    cause = measured.verdict() or "no trained version has beaten it"
    run.notify(f"warning: the best is version 0, the untrained model, since {cause}")
    return None


async def _committed(log: RunLog, version: int | None) -> Weights:
    entries = await log.scan_back(
        Topic.WEIGHTS,
        0,
        (await log.ends(Topic.WEIGHTS))[0],
        lambda found: any(not version or e.version <= version for e in only(Weights, found)),
    )
    events = {event.version: event for event in only(Weights, entries)}
    if not events:
        raise InputError(f"the run {log.name!r} has not trained a version yet")
    if version is not None and version not in events:
        raise InputError(f"there is no version {version}: the newest is {max(events)}")
    return events[version or max(events)]
