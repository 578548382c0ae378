"""`rollstream up`: runs the broker and every role on this machine."""

import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from rollstream.config.loading import load_recipe
from rollstream.dashboard.server import serve
from rollstream.log.broker import writable_log
from rollstream.log.cluster import Cluster
from rollstream.log.jars import ensure_jars
from rollstream.log.ledger import read_ledger
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.planning.checks.drivers import require_usable_gpus
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.planning.checks.preflight import RunInputs, read_inputs, with_gateway_port
from rollstream.planning.checks.user_code import check_user_code
from rollstream.planning.memory.fitting import fitted
from rollstream.processes.exposure import close_output
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.library_logs import keep_warnings
from rollstream.producers.gateway.keys import store_admin_key
from rollstream.roles import local_roles
from rollstream.runs import fingerprints
from rollstream.runs.attach import AttachedRun
from rollstream.runs.before_after import before_and_after
from rollstream.runs.progress import Reporter
from rollstream.runtime.launcher import Launcher
from rollstream.runtime.resume import (
    begin_or_resume,
    follow_fresh_name,
    with_begun_defaults,
    with_unused_name,
)
from rollstream.runtime.session import run_roles
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder
from rollstream.terminal import note, say, show_event
from rollstream.text.model_files import fetch_model
from rollstream.text.model_folder import what_is_missing


def command(path: Path, overrides: list[str], fresh: bool) -> None:
    close_output()  # it gets the dashboard's token, and some of the model's replies
    recipe = load_recipe(path, overrides)
    recipe = recipe if fresh else with_begun_defaults(recipe)
    progress = Reporter(recipe, show_event)
    inputs = read_inputs(recipe, note)
    recipe = complete_lora(recipe, inputs.tasks, fresh=fresh)
    had_weights = not what_is_missing(inputs.model, weights=True)
    check_user_code(recipe)
    require_usable_gpus(recipe, local_roles(recipe))
    Launcher(recipe)  # only to refuse early: the run's name and port are not settled yet
    if inputs.tasks:
        progress.notice(f"{len(inputs.tasks):,} tasks from {recipe.data.name}")
    recipe = fitted(recipe, inputs, progress.notice)
    for model in recipe.model_paths:
        progress.notice(f"getting the model {model}")
        fetch_model(model)
    if not had_weights:  # they show which tokens are untrained
        recipe = complete_lora(recipe, inputs.tasks, fresh=fresh)
    if recipe.kafka.bootstrap is None:
        # Here, where Ctrl-C need not wait for the download.
        ensure_jars(progress.notice)

    folder = RunFolder(recipe.run.folder)
    with folder.hold():
        recipe = _start_over(recipe, folder, progress) if fresh else follow_fresh_name(recipe)
        progress.recipe = recipe = with_gateway_port(recipe)
        folder.claim(recipe)
        if recipe.gateway:
            store_admin_key(recipe)
        keep_warnings(folder.logs / "up.log")
        launcher = Launcher(recipe)
        try:
            with launcher.warming_up():
                run_until_interrupted(_run(recipe, folder, inputs, progress, launcher))
        except KeyboardInterrupt:
            again = "the same command without --fresh" if fresh else "the same command"
            say(f"stopped: {again} goes on from here")
            raise


def _start_over(recipe: Recipe, folder: RunFolder, progress: Reporter) -> Recipe:
    if recipe.kafka.bootstrap is not None:
        cluster = Cluster.of(recipe.kafka, recipe.kafka.bootstrap)
        recipe = run_until_interrupted(with_unused_name(recipe, cluster))
    if earlier := folder.set_aside():
        progress.notice(f"starting over as {recipe.run.name}: the old run is now in {earlier}")
    return recipe


async def _run(
    recipe: Recipe, folder: RunFolder, inputs: RunInputs, progress: Reporter, launcher: Launcher
) -> None:
    found = fingerprints.of_run(recipe, inputs.model, inputs.tasks)
    if recipe.kafka.bootstrap is None:
        progress.notice("starting Kafka")
    async with writable_log(recipe, folder.kafka, progress.notice) as (log, broker):
        bootstrap = log.cluster.bootstrap
        progress.notice(f"Kafka is at {bootstrap}, and the run's files are in {folder.path}")

        if stop := await begin_or_resume(log, recipe, folder, found, progress.notice):
            say(f"this run is already finished: {stop.message}")
            say(f"raise {recipe.train.length_key} to go on, or add --fresh to start over")
        else:
            folder.save_recipe(recipe)
            folder.publish(log.name, bootstrap, {"broker": [broker.pid]} if broker else {})
            async with _dashboard(AttachedRun(log, recipe, is_up=lambda: True), progress):
                stop = await run_roles(recipe, folder, log, broker, progress, launcher)
            if stop.outcome == "failed":
                raise RollstreamError(stop.message)
            progress.notice(stop.message)
        if recipe.offline:
            await _show_row_counts(log)
        else:
            for line in await before_and_after(log, inputs.model):
                say(line)
        if (await log.ends(Topic.WEIGHTS))[0]:
            best = " --version best" if recipe.data.has_eval and not recipe.promotes else ""
            run = shlex.quote(str(folder.path))
            say(f"see its curves and rollouts with: rollstream dashboard {run}")
            say(f"save the model with: rollstream export {run} FOLDER{best}")


@asynccontextmanager
async def _dashboard(run: AttachedRun, progress: Reporter) -> AsyncIterator[None]:
    """A run goes on without it."""
    async with AsyncExitStack() as stack:
        if settings := run.recipe.dashboard:
            try:
                url = await stack.enter_async_context(serve([run], settings.host, settings.port))
                progress.notice(f"the dashboard is at {url}")
            except InputError as error:
                progress.notice(f"warning: {error}")
        yield


async def _show_row_counts(log: RunLog) -> None:
    ledger = await read_ledger(log)
    passed_over = ", ".join(f"{count:,} {reason}" for reason, count in ledger.dropped.items())
    say(f"trained on {ledger.trained:,} rows; passed over: {passed_over or 'none'}")
