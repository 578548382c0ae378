"""`rollstream up`: the supervisor, which runs the broker and every role on this machine."""

import logging
import shlex
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

from rollstream.cli.before_after import show_before_and_after
from rollstream.cli.broker import Broker, embedded_broker
from rollstream.cli.interrupts import first_to_end, run_until_interrupted
from rollstream.cli.launch import place_roles
from rollstream.cli.preflight import check_reward_loads, read_inputs
from rollstream.cli.processes import Children
from rollstream.cli.progress import Progress
from rollstream.cli.run_folder import RunFolder
from rollstream.cli.terminal import say
from rollstream.log.cluster import Cluster
from rollstream.log.control import begin_run, read_control, wait_for_stop
from rollstream.log.jars import ensure_jars
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic, create_topics
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.events import Stop
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe_file import load_recipe
from rollstream.store.folders import weight_folders
from rollstream.text.model_files import fetch_model

_ROLE_STOP_SECONDS = 10


def command(path: Path, overrides: list[str]) -> None:
    recipe = load_recipe(path, overrides)
    progress = Progress(recipe)
    inputs = read_inputs(recipe)
    check_reward_loads(recipe)
    if inputs.tasks:
        progress.milestone(f"{len(inputs.tasks):,} tasks from {recipe.data.train}")
    progress.milestone(f"getting the model {recipe.model.path}")
    fetch_model(recipe.model.path)
    if recipe.kafka.bootstrap is None:
        # Here, where Ctrl-C need not wait for the download.
        ensure_jars(progress.milestone)

    folder = RunFolder(recipe.run.folder)
    with folder.claim(recipe):
        logging.basicConfig(filename=folder.logs / "up.log", level=logging.WARNING)
        try:
            run_until_interrupted(_supervise(recipe, folder, inputs.model, progress))
        except KeyboardInterrupt:
            say("stopped: the same command goes on from here")
            raise


async def _supervise(recipe: Recipe, folder: RunFolder, model: Path, progress: Progress) -> None:
    async with AsyncExitStack() as stack:
        broker, bootstrap = None, recipe.kafka.bootstrap
        if bootstrap is None:
            progress.milestone("starting Kafka")
            broker = await stack.enter_async_context(
                embedded_broker(folder.kafka, progress.milestone)
            )
            bootstrap = broker.bootstrap
        cluster = Cluster(bootstrap, recipe.kafka.timeout)
        await create_topics(cluster, recipe)
        log = await stack.enter_async_context(RunLog.open(recipe.run.name, cluster))
        progress.milestone(f"Kafka is at {bootstrap}, and the run's files are in {folder.path}")

        await _refuse_another_log(folder, log)
        if stop := await begin_run(log, recipe):
            say(f"this run is already finished: {stop.message}")
            say("raise train.steps to go on, or set another run.name to start again")
        else:
            folder.save_recipe(recipe)
            stop = await _run_roles(recipe, folder, log, broker, progress)
            if stop.outcome == "failed":
                raise RollstreamError(stop.message)
            progress.milestone(stop.message)
        await show_before_and_after(log, model)
        if (await log.ends(Topic.WEIGHTS))[0]:
            say(f"save the model with: rollstream export {shlex.quote(str(folder.path))} FOLDER")


async def _refuse_another_log(folder: RunFolder, log: RunLog) -> None:
    """A new log would reuse the numbers of the folder's versions, and then delete them."""
    if weight_folders(folder.path).root.exists() and (await read_control(log))[0] is None:
        raise InputError(
            f"{folder.path} holds weights that this broker knows nothing of: keep "
            "kafka.bootstrap as it was, or set another run.name or run.dir"
        )


async def _run_roles(
    recipe: Recipe, folder: RunFolder, log: RunLog, broker: Broker | None, progress: Progress
) -> Stop:
    pids: dict[str, list[int]] = defaultdict(list, {"broker": [broker.pid]} if broker else {})
    folder.publish(log.name, log.cluster.bootstrap, pids)
    async with progress.watching(log) as watch, Children.open(_ROLE_STOP_SECONDS) as roles:
        for each in place_roles(recipe):
            output = folder.logs / f"{each.role}-{each.index}.log"
            child = roles.start(each.role, each.command(str(folder.path)), log=output, env=each.env)
            pids[each.role].append(child.process.pid)
        folder.publish(log.name, log.cluster.bootstrap, pids)
        progress.milestone(f"starting {', '.join(role for role in pids if role != 'broker')}")
        endings = [wait_for_stop(log), _stop_behind_exit(log, roles), watch.follow()]
        stop = await first_to_end(*endings, *([broker.fail_on_exit()] if broker else []))
        await watch.drain()
        return stop


async def _stop_behind_exit(log: RunLog, roles: Children) -> Stop:
    """A role exits either because the run has stopped, or because it has failed."""
    ended = await roles.first_exit()
    if (stop := (await read_control(log))[1]) is None:
        raise ended.failure()
    return stop
