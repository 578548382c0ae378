"""Measuring a recipe's model, or a run's version, on the held-out data."""

from collections.abc import Callable
from typing import Any

from rollstream.config.loading import Overrides, override_recipe
from rollstream.events import Notify
from rollstream.log.control import other_weights
from rollstream.producers.environments.tau2.benchmark import caveat
from rollstream.producers.evaluation.evaluator import open_harness
from rollstream.producers.fingerprints import OTHER_HOLDOUT, holds_out_other_rows
from rollstream.runs.attach import RunRef
from rollstream.runs.held_out import worst_first
from rollstream.runs.versions import FoundVersion, find_version
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Evaluation

OnRow = Callable[[dict[str, Any]], object]


async def evaluate_version(
    ref: RunRef, version: int | str | None, overrides: Overrides, on_row: OnRow | None = None
) -> Evaluation:
    found = await find_version(ref, version)
    recipe = override_recipe(found.recipe, overrides)
    if recipe.model.path != found.recipe.model.path:
        raise InputError("a run's versions belong to its model.path: evaluate a recipe instead")
    if change := other_weights(found.recipe, recipe):
        raise InputError(f"the run's versions do not fit another {change}")
    if holds_out_other_rows(found.recipe, recipe):
        ref.notify(f"warning: {OTHER_HOLDOUT}")
    return await evaluate_model(recipe, ref.notify, found, on_row)


async def evaluate_model(
    recipe: Recipe, notify: Notify, found: FoundVersion | None = None, on_row: OnRow | None = None
) -> Evaluation:
    """Measures that version, or else the recipe's own model. `on_row` gets the worst row first."""
    if not recipe.data.has_eval:
        raise InputError("there is nothing to evaluate on: add data.eval=FILE")
    async with open_harness(recipe, notify=notify) as harness:
        version = await found.load_into(harness, is_new=True) if found else 0
        measures = await harness.measure()
    if on_row:
        for number in worst_first(measures.scores(version, {}), range(len(measures.rows))):
            on_row(measures.rows[number].as_dict() | {"version": version})
    return measures.evaluation(version, caveat=caveat(recipe))
