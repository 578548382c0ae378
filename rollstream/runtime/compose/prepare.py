"""The container that runs once, before any role. Only this reopens a run that has failed."""

from pathlib import Path

from rollstream.config.loading import flatten, load_recipe
from rollstream.events import Notify
from rollstream.log.control import read_control
from rollstream.log.health import read_processes
from rollstream.log.run_log import RunLog
from rollstream.log.topics import create_topics
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.log_files import keep_warnings
from rollstream.producers.gateway.keys import store_admin_key
from rollstream.roles import ROLES
from rollstream.runtime.compose.current import cluster_of, current_folder, make_current, open_log
from rollstream.runtime.compose.gpus import assigned_gpus, fitted_to_containers
from rollstream.runtime.compose.servers import describe_servers
from rollstream.runtime.prepare import Prepared, begin, prepare
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder


def prepare_current(path: Path, overrides: list[str], notify: Notify) -> None:
    recipe = load_recipe(path, overrides)
    if recipe.rollout.engine == "vllm" and "vllm" not in assigned_gpus():
        raise InputError("vLLM's services need -f compose/gpu.yaml -f compose/vllm.yaml")
    run = prepare(recipe, notify, fit=fitted_to_containers)
    keep_warnings()
    run_until_interrupted(_begin(run, notify))
    if run.recipe.gateway:
        store_admin_key(run.recipe)
    if run.recipe.rollout.on_servers:
        describe_servers(run.recipe, run.inputs.model)
    make_current(RunFolder(run.recipe.run.folder))


async def _begin(run: Prepared, notify: Notify) -> None:
    recipe, folder = run.recipe, RunFolder(run.recipe.run.folder)
    await create_topics(cluster_of(recipe), recipe)
    async with open_log(recipe) as log:
        if await _goes_on_unchanged(log, recipe, folder):  # as at `up --scale`
            notify(f"the run {log.name} goes on")
            return
        with folder.hold():
            folder.claim(recipe)
            # A flag that stayed in ARGS would start over at every `up`, so there is none.
            if await begin(log, run, notify, fresh_hint="set another run.name"):
                notify(f"the run {log.name} can start, with its files in {folder.path}")


async def _goes_on_unchanged(log: RunLog, recipe: Recipe, folder: RunFolder) -> bool:
    if not folder.exists or current_folder().path != folder.path.resolve():
        return False
    if flatten(folder.recipe()) != flatten(recipe) or (await read_control(log))[1]:
        return False
    processes = await read_processes(log)
    sole = (name for name, role in ROLES.items() if role.sole)
    return any(each.alive for role in sole for each in processes.get(role, []))
