"""What happens once before any role starts, alike for `up`, Compose and Python."""

from collections.abc import Callable
from dataclasses import dataclass

from rollstream.events import Notify
from rollstream.log.run_log import RunLog
from rollstream.planning.checks.drivers import require_usable_gpus
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.planning.checks.preflight import RunInputs, read_inputs
from rollstream.planning.checks.user_code import check_user_code
from rollstream.planning.memory.fitting import fitted
from rollstream.roles import local_roles
from rollstream.runs import fingerprints
from rollstream.runtime.launcher import Launcher
from rollstream.runtime.resume import begin_or_resume, with_begun_defaults
from rollstream.schemas.errors import CannotResume
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder
from rollstream.text.model_files import fetch_model
from rollstream.text.model_folder import what_is_missing


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe
    """With all that was left to the data, the model and the hardware filled in."""
    inputs: RunInputs


def fit_to_this_machine(recipe: Recipe, inputs: RunInputs, notify: Notify) -> Recipe:
    require_usable_gpus(recipe, local_roles(recipe))
    Launcher(recipe)  # only to refuse early: the run's name and port are not settled yet
    return fitted(recipe, inputs, notify)


def prepare(
    recipe: Recipe,
    notify: Notify,
    *,
    fresh: bool = False,
    fit: Callable[[Recipe, RunInputs, Notify], Recipe] = fit_to_this_machine,
) -> Prepared:
    """Checks the data and the user's code, plans the memory, and only then downloads the models."""
    recipe = recipe if fresh else with_begun_defaults(recipe)
    inputs = read_inputs(recipe, notify)
    recipe = complete_lora(recipe, inputs.tasks, fresh=fresh)
    had_weights = not what_is_missing(inputs.model, weights=True)
    check_user_code(recipe)
    if inputs.tasks:
        notify(f"{len(inputs.tasks):,} tasks from {recipe.data.name}")
    recipe = fit(recipe, inputs, notify)
    for model in recipe.model_paths:
        notify(f"getting the model {model}")
        fetch_model(model)
    if not had_weights:  # they show which tokens are untrained
        recipe = complete_lora(recipe, inputs.tasks, fresh=fresh)
    return Prepared(recipe, inputs)


async def begin(log: RunLog, run: Prepared, notify: Notify, fresh_hint: str) -> bool:
    """Begins or resumes the run, whose folder the caller holds. False if it is already finished.

    `fresh_hint` says how this caller's user starts over, as in "add --fresh".
    """
    recipe, folder = run.recipe, RunFolder(run.recipe.run.folder)
    found = fingerprints.of_run(recipe, run.inputs.model, run.inputs.tasks)
    try:
        stop = await begin_or_resume(log, recipe, folder, found, notify)
    except CannotResume as error:
        raise CannotResume(error.cause, fresh_hint) from None
    if stop:
        notify(f"this run is already finished: {stop.message}")
        notify(f"raise {recipe.train.length_key} to go on, or {fresh_hint} to start over")
    else:
        folder.save_recipe(recipe)
    return stop is None
