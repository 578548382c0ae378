"""What every role's process does around its own work: joining the run, heartbeats and stopping."""

import asyncio
import os
import pkgutil
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from rollstream.concurrency import GracefulStop, first_to_end, repeat_forever
from rollstream.config.loading import load_recipe, override_recipe
from rollstream.data import training_tasks
from rollstream.events import Notify
from rollstream.log.cluster import Cluster
from rollstream.log.control import (
    BASE_MODEL,
    begin_run,
    logged_recipe,
    portable,
    read_control,
    wait_for_stop,
)
from rollstream.log.health import HEARTBEAT_SECONDS
from rollstream.log.image_retention import delete_unused_images
from rollstream.log.repair import repair_log
from rollstream.log.run_log import LAUNCH_VARIABLE, RunLog, process_name
from rollstream.log.security import Security
from rollstream.log.stripes import write_for_stripes
from rollstream.log.topics import Topic, create_topics
from rollstream.planning.checks.lora_settings import complete_lora
from rollstream.planning.gpus import limit_memory, require_usable_gpus
from rollstream.planning.placement import place_node, role_command
from rollstream.processes.children import Children
from rollstream.processes.environment import CHECKED_VARIABLE
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.log_files import keep_warnings
from rollstream.producers import activity, fingerprints
from rollstream.roles import ROLES, SAVE_SECONDS, outlasts_failure, process_counts
from rollstream.runtime.handover import Handover
from rollstream.runtime.rendezvous import after_rendezvous, needs_rendezvous
from rollstream.runtime.resume import follow_fresh_name, with_begun_defaults
from rollstream.schemas.errors import InputError, RollstreamError, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import KEYS
from rollstream.schemas.records import Ending, Metric, Start, Stop
from rollstream.store.run_folder import RunFolder
from rollstream.text.model_files import fetch_model

# Set by whoever has begun the run and restarts its roles.
JOIN_ONLY_VARIABLE = "ROLLSTREAM_JOIN_ONLY"


def run_role(role: str, path: Path, overrides: list[str], notify: Notify) -> Stop | int:
    """Returns the run's stop, or the exit code of the trainer's ranks if it only started them."""
    handover = Handover.receive() if str(path) == "-" else None
    recipe = (
        handover.recipe.with_choices(handover.choices) if handover else _recipe(path, overrides)
    )
    extra_server = recipe.rollout.on_servers and role == recipe.rollout.engine
    if role not in process_counts(recipe) and not extra_server:
        raise InputError(f"the {role} role has no work in a recipe {ROLES[role].idle_when}")
    supervised = handover.bootstrap if handover else _broker_of_up(recipe)
    bootstrap = supervised or recipe.kafka.bootstrap
    if bootstrap is None:
        raise InputError(
            f"no run is up in {recipe.run.folder}: set kafka.bootstrap, or start `rollstream up`"
        )
    if (handover or not supervised) and "RANK" not in os.environ:  # or else `up` has seen to it
        require_usable_gpus(recipe, [role])
    limit_memory(role, recipe)
    _make_folder(RunFolder(recipe.run.folder))
    if role == "trainer" and recipe.train.ranks > 1 and "RANK" not in os.environ:
        return run_until_interrupted(_launch_ranks(recipe, [str(path), *overrides], handover))
    keep_warnings()
    if handover and handover.password:
        cluster = Cluster(bootstrap, recipe.kafka.timeout, Security.generated(handover.password))
    else:
        cluster = Cluster.of(recipe.kafka, bootstrap, recipe.run.folder)
    if supervised:
        cluster = cluster.patient()  # `up` may be restarting the broker too
    return run_until_interrupted(_until_stop(role, recipe, cluster, bool(supervised), notify))


def _make_folder(folder: RunFolder) -> None:
    try:
        folder.make()
    except InputError:
        if os.access(folder.path, os.W_OK):  # a host may lack it, or mount it to be read
            raise


def _broker_of_up(recipe: Recipe) -> str | None:
    folder = RunFolder(recipe.run.folder)
    bootstrap = asyncio.run(folder.live_bootstrap())
    if bootstrap and portable(folder.recipe()) != portable(recipe):
        raise InputError(
            f"the run that is up in {folder.path} has other settings: "
            "name that folder in place of the recipe to join it"
        )
    return bootstrap


def _recipe(path: Path, overrides: list[str]) -> Recipe:
    if not path.exists() and RunFolder("runs" / path).exists:
        path = "runs" / path
    if not path.is_dir():
        loaded = with_begun_defaults(load_recipe(path, overrides))
        return _with_choices_of_up(complete_lora(follow_fresh_name(loaded)))
    for name in (each.partition("=")[0].strip() for each in overrides):
        if not (name in KEYS and KEYS[name].per_host):
            raise InputError(
                f"{name!r:.100} cannot be set here: a run's folder has its settings already, and "
                "takes only keys that may differ by host, such as gateway.port"
            )
    recipe = RunFolder(path).recipe()
    return override_recipe(recipe, overrides) if overrides else recipe


def _with_choices_of_up(recipe: Recipe) -> Recipe:
    """Adds the memory plan's choices, as if the role had joined by the run's folder."""
    folder = RunFolder(recipe.run.folder)
    if not (folder.exists and folder.is_up()):
        return recipe
    choices = folder.recipe().choices
    return recipe.with_choices({key: choices[key] for key in choices if recipe.is_silent_on(key)})


async def _until_stop(
    role: str, recipe: Recipe, cluster: Cluster, supervised: bool, notify: Notify
) -> Stop:
    if not (checked := os.environ.pop(CHECKED_VARIABLE, None)):
        await create_topics(cluster, recipe)
    async with RunLog.open(recipe.run.name, cluster) as log:
        # Before the slow import, so that a role of this start never reopens a run that has failed.
        recipe, finished = await _join(role, recipe, log, supervised, notify)
        serves_on = outlasts_failure(role, recipe)
        if finished and not (serves_on and finished.outcome == "failed"):
            return finished
        write_for_stripes(recipe, log)
        claim = os.fspath(recipe.run.folder) if ROLES[role].sole and not supervised else ""
        await log.report(role, "heartbeat", claim)
        notify(f"this {role} process ({os.getpid()}) is joining {log.name} on {cluster.bootstrap}")
        if not (checked or (supervised and role == "dispatcher")):  # `up` has read the data
            await _report_changes(log, role, recipe)
        entry, graceful = pkgutil.resolve_name(ROLES[role].entry), GracefulStop()
        if ROLES[role].saves:
            entry = partial(entry, stop=graceful)
        work = _work(role, recipe, log, entry)
        try:
            if ROLES[role].saves:
                return await _save_at_the_stop(work, graceful, log, _beat(log, role, claim))
            if serves_on:
                beat = repeat_forever(partial(_beat, log, role, claim))
                beside_up = supervised and LAUNCH_VARIABLE not in os.environ
                borrowed = [_until_up_ends(recipe, cluster)] if beside_up else []
                return await first_to_end(work, _wait_for_the_end(log), beat, *borrowed)
            # A gateway does this itself, if there is one.
            sweeps = role == "dispatcher" and recipe.model.images and not recipe.gateway
            sweep = partial(delete_unused_images, recipe, log, role)
            beside = [repeat_forever(sweep)] if sweeps else []
            if role in ("rollout", "gateway") and recipe.follows_waits:
                beside.append(_report_activity(log, role))
            return await first_to_end(work, wait_for_stop(log), _beat(log, role, claim), *beside)
        except RollstreamError:
            # A rank that is waiting for rank 0 loses it when the run ends.
            if role == "trainer" and (stop := (await read_control(log))[1]):
                return stop
            raise


async def _save_at_the_stop(
    work: Coroutine[Any, Any, Stop],
    graceful: GracefulStop,
    log: RunLog,
    beat: Coroutine[Any, Any, NoReturn],
) -> Stop:
    """Gives the work time to save at a signal or the run's stop, but not after an error."""
    working = asyncio.create_task(first_to_end(work, beat))

    async def outcome() -> Stop:
        return await asyncio.shield(working)

    try:
        stop = await first_to_end(outcome(), wait_for_stop(log))
        await graceful.request(SAVE_SECONDS)
        return stop
    except asyncio.CancelledError:  # a supervisor's signal also follows the run's stop
        await graceful.request(SAVE_SECONDS)
        raise
    finally:
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)


async def _join(
    role: str, recipe: Recipe, log: RunLog, supervised: bool, notify: Notify
) -> tuple[Recipe, Stop | None]:
    """Begins the run unless a supervisor has. Returns the recipe in force, and any stop."""
    joins = supervised or JOIN_ONLY_VARIABLE in os.environ
    leads = role == "trainer" and os.environ.get("RANK", "0") == "0"
    losses = [] if supervised else await repair_log(log, recipe, {}, leads=leads)
    for sentence in losses:
        notify(f"warning: {sentence}")
    start, stop, _ = await read_control(log)
    if start and not joins:  # this host may lack the run's folder
        recipe = recipe.continuing(logged_recipe(start))
    weights = _moved_weights(start, recipe)
    return recipe, stop if joins and not losses else await begin_run(log, recipe, weights)


async def _work(
    role: str, recipe: Recipe, log: RunLog, entry: Callable[..., Coroutine[Any, Any, Stop]]
) -> Stop:
    """Runs the role's own code, and logs its stop. The evaluator, if there is one, stops last."""
    own = partial(entry, recipe, log)
    running = after_rendezvous(log, own) if role == "trainer" and needs_rendezvous() else own()
    try:
        stop = await first_to_end(running)  # which unwraps a task group's error
    except RunFailed as error:
        stop = Stop(outcome="failed", message=f"{role}: {error}")
    evaluates = recipe.data.has_eval and not recipe.promotes
    if evaluates and role != "evaluator" and stop.outcome != "failed":
        await log.write(Topic.CONTROL, Ending(stop=stop))
        return await wait_for_stop(log)
    await log.write(Topic.CONTROL, stop)
    return stop


def _moved_weights(start: Start | None, recipe: Recipe) -> str | None:
    """The weights' fingerprint, if the recipe names another folder than the run's last did."""
    path = recipe.model.path
    if start is None or path == logged_recipe(start).model.path or not os.path.isdir(path):
        return None
    return fingerprints.of_model(fetch_model(path, weights=False)).get(BASE_MODEL)


async def _wait_for_the_end(log: RunLog) -> Stop:
    """Waits for a stop that is no failure, through any outage: people's agents depend on this."""
    while True:
        with suppress(RollstreamError):
            return await wait_for_stop(log, unless_failed=True)
        await asyncio.sleep(HEARTBEAT_SECONDS)


async def _until_up_ends(recipe: Recipe, cluster: Cluster) -> NoReturn:
    """Raises once this `up` has ended: the next has its embedded broker on another port."""
    folder = RunFolder(recipe.run.folder)
    while recipe.kafka.bootstrap or await folder.live_bootstrap() == cluster.bootstrap:
        await asyncio.sleep(HEARTBEAT_SECONDS)
    raise RollstreamError(f"the `up` in {folder.path} has ended, and its broker with it")


async def _report_changes(log: RunLog, role: str, recipe: Recipe) -> None:
    """Reports which of the files that this role reads have changed since its last start."""
    if role == "dispatcher":
        found = fingerprints.of_tasks(training_tasks(recipe))
    else:
        model = fetch_model(recipe.model.path, weights=False)
        found = fingerprints.of_model(model, recipe.model.chat_template)
    if role == "rollout":
        found |= fingerprints.of_rewards(recipe)
    for sentence in await fingerprints.log_changes(log, found):
        await log.report(role, "notice", sentence)


async def _beat(log: RunLog, role: str, claim: str) -> NoReturn:
    """Writes heartbeats, which also ends an idle role when the broker stays away."""
    while True:
        await log.report(role, "heartbeat", claim)
        await asyncio.sleep(HEARTBEAT_SECONDS)


async def _report_activity(log: RunLog, role: str) -> NoReturn:
    process = process_name(os.getpid())
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        values = activity.activity()
        await log.write(
            Topic.METRICS, Metric(role=role, name=activity.METRIC, values=values, process=process)
        )


async def _launch_ranks(recipe: Recipe, arguments: list[str], handover: Handover | None) -> int:
    """Runs this host's ranks until one exits. If it was not killed, it has said why."""
    async with Children.open(grace=SAVE_SECONDS + 10) as ranks:
        for rank in place_node(recipe):
            feed = handover.line() if handover else None
            ranks.start("trainer", role_command("trainer", *arguments), env=rank.env, feed=feed)
        ended = await ranks.first_exit()
        if ended.process.returncode:
            ranks.kill(ranks.running)  # they cannot save without it
    if (code := ended.process.returncode or 0) < 0:
        raise ended.failure()
    return code
