"""`rollstream eval`: measures a recipe's model, or a run's version, on the held-out data."""

import logging
from pathlib import Path

from rollstream.config.loading import load_recipe, override_recipe
from rollstream.log.control import other_weights
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.producers.environments.tau2.benchmark import caveat
from rollstream.producers.evaluation.evaluator import open_harness
from rollstream.runs.versions import find_version, still_kept
from rollstream.runtime.resume import OTHER_HOLDOUT, holds_out_other_rows
from rollstream.schemas import wire
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Evaluation
from rollstream.terminal import note, say


def command(
    path: Path,
    overrides: list[str],
    bootstrap: str | None,
    version: int | str | None,
    as_json: bool,
) -> None:
    logging.disable()
    of_a_recipe = bootstrap is None and (path.is_file() or path.suffix in (".yaml", ".yml"))
    if of_a_recipe and version is not None:
        raise InputError("--version is for a run: name its folder in place of the recipe")

    async def evaluate() -> Evaluation:
        found = None if of_a_recipe else await find_version(str(path), bootstrap, version)
        recipe = override_recipe(found.recipe, overrides) if found else load_recipe(path, overrides)
        if found and recipe.model.path != found.recipe.model.path:
            raise InputError("a run's versions belong to its model.path: evaluate a recipe instead")
        if found and (change := other_weights(found.recipe, recipe)):
            raise InputError(f"the run's versions do not fit another {change}")
        if not recipe.data.has_eval:
            raise InputError("there is nothing to evaluate on: add data.eval=FILE")
        if found and holds_out_other_rows(found.recipe, recipe):
            note(f"warning: {OTHER_HOLDOUT}")
        async with open_harness(recipe) as judge:
            if found:
                found = await still_kept(found, str(path), bootstrap, version)
                await judge.load(found.fetch())
            metrics, rows, left_out = await judge.measure()
        number = found.stored.version if found else 0
        return Evaluation(
            version=number, metrics=metrics, rows=rows, left_out=left_out, caveat=caveat(recipe)
        )

    result = run_until_interrupted(evaluate())
    if as_json:
        print(wire.to_json(result))
        return
    say(f"{result.headline()}, with 95% intervals")
    for name, estimate in result.metrics.items():
        say(f"  {name:<16}{estimate}")
