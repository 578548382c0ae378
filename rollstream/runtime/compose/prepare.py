"""All that must happen once, before any role starts. Only this reopens a run that has failed."""

from pathlib import Path

from rollstream.config.loading import flatten, load_recipe
from rollstream.log.control import read_control
from rollstream.log.health import read_processes
from rollstream.log.run_log import RunLog
from rollstream.log.topics import create_topics
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.planning.checks.preflight import RunInputs, read_inputs
from rollstream.planning.checks.user_code import check_user_code
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.library_logs import keep_warnings
from rollstream.producers.gateway.keys import store_admin_key
from rollstream.roles import ROLES
from rollstream.runs import fingerprints
from rollstream.runtime.compose.current import cluster_of, current_folder, make_current, open_log
from rollstream.runtime.compose.gpus import fitted_to_containers
from rollstream.runtime.compose.sglang import describe_server
from rollstream.runtime.resume import begin_or_resume, with_begun_defaults
from rollstream.schemas.errors import CannotResume
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder
from rollstream.terminal import note, say
from rollstream.text.model_files import fetch_model


def command(path: Path, overrides: list[str]) -> None:
    recipe = with_begun_defaults(load_recipe(path, overrides))
    inputs = read_inputs(recipe, note)
    check_user_code(recipe)
    recipe = fitted_to_containers(complete_lora(recipe, inputs.tasks), inputs)
    say(f"getting the model {recipe.model.path}")
    for model in recipe.model_paths:
        fetch_model(model)
    recipe = complete_lora(recipe, inputs.tasks)  # the weights show which tokens are untrained
    keep_warnings()
    try:
        run_until_interrupted(_prepare(recipe, inputs))
    except CannotResume as error:
        # A flag that stayed in ARGS would start over at every `up`, so there is none.
        raise CannotResume(error.cause, "set another run.name") from None


async def _prepare(recipe: Recipe, inputs: RunInputs) -> None:
    folder = RunFolder(recipe.run.folder)
    await create_topics(cluster_of(recipe), recipe)
    async with open_log(recipe) as log:
        if await _goes_on_unchanged(log, recipe, folder):  # as at `up --scale`
            say(f"the run {log.name} goes on")
        else:
            await _begin_or_resume(log, recipe, folder, inputs)
    if recipe.gateway:
        store_admin_key(recipe)
    if recipe.rollout.engine == "sglang":
        describe_server(recipe, inputs.model)
    make_current(folder)


async def _begin_or_resume(
    log: RunLog, recipe: Recipe, folder: RunFolder, inputs: RunInputs
) -> None:
    found = fingerprints.of_run(recipe, inputs.model, inputs.tasks)
    with folder.hold():
        folder.claim(recipe)
        if stop := await begin_or_resume(log, recipe, folder, found, say):
            say(f"this run is already finished: {stop.message}")
            say(f"raise {recipe.train.length_key} to go on, or set another run.name to start over")
        else:
            folder.save_recipe(recipe)
            say(f"the run {log.name} can start, with its files in {folder.path}")


async def _goes_on_unchanged(log: RunLog, recipe: Recipe, folder: RunFolder) -> bool:
    if not folder.exists or current_folder().path != folder.path.resolve():
        return False
    if flatten(folder.recipe()) != flatten(recipe) or (await read_control(log))[1]:
        return False
    processes = await read_processes(log)
    sole = (name for name, role in ROLES.items() if role.sole)
    return any(each.alive for role in sole for each in processes.get(role, []))
