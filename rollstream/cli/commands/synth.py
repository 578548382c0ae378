"""`rollstream synth`: writes tasks and dialogues for an environment, round by round."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from rollstream.concurrency import first_to_end
from rollstream.config.loading import load_recipe
from rollstream.log.broker import writable_log
from rollstream.log.control import begin_run, logged_recipe, read_control
from rollstream.log.jars import ensure_jars
from rollstream.log.topics import Topic
from rollstream.planning.checks.preflight import check_synthesis
from rollstream.planning.summary import describe_synthesis
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.library_logs import keep_warnings
from rollstream.producers.synth.rounds import RL_FILE, SFT_FILE, run_synth
from rollstream.producers.synth.steering import PassRate
from rollstream.runs.attach import attach
from rollstream.runs.finished_rollouts import finished_rollouts
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Ticket
from rollstream.store.run_folder import RunFolder
from rollstream.terminal import note, say
from rollstream.text.model_files import fetch_model, read_facts

_AGAIN = "the same command goes on from here"


def command(path: Path, overrides: list[str]) -> None:
    recipe = load_recipe(path, overrides)
    check_synthesis(recipe, note)
    if recipe.kafka.bootstrap is None:
        ensure_jars(say)
    folder = RunFolder(recipe.run.folder)
    with folder.hold():
        if folder.exists and folder.recipe().synth is None:
            raise InputError(f"{folder.path} holds a training run: set another run.name")
        folder.claim(recipe)
        folder.save_recipe(recipe)
        keep_warnings(folder.logs / "synth.log")
        try:
            tasks, dialogues = run_until_interrupted(_run(recipe, folder))
        except KeyboardInterrupt:
            say(f"stopped: {_AGAIN}")
            raise
        except InputError:
            raise
        except RollstreamError as error:
            raise RollstreamError(f"{error}: {_AGAIN}") from None
    say(f"{tasks:,} tasks for RL are in {folder.path / RL_FILE}")
    say(f"{dialogues:,} dialogues for SFT are in {folder.path / SFT_FILE}")
    if not tasks:
        say(f"nothing passed the checks: `rollstream tail {folder.path} synth` shows why")


async def _run(recipe: Recipe, folder: RunFolder) -> tuple[int, int]:
    assert recipe.synth is not None
    steer = recipe.synth.steer

    async def rates() -> list[PassRate]:
        return await pass_rates(steer) if steer else []

    async with writable_log(recipe, folder.kafka, say) as (log, broker):
        if (start := (await read_control(log))[0]) and logged_recipe(start).synth is None:
            raise InputError(f"{log.name} is a training run: set another run.name")
        await begin_run(log, recipe)
        folder.publish(log.name, log.cluster.bootstrap, {"broker": [broker.pid]} if broker else {})
        say(describe_synthesis(recipe, recipe.synth)["models"])
        say(f"follow it with: rollstream tail {folder.path} synth")
        work = run_synth(recipe, log, rates, say)
        return await first_to_end(work, *([broker.fail_on_exit()] if broker else []))


async def pass_rates(run: str) -> list[PassRate]:
    """Over all finished rollouts, since training drops just the solved and the hopeless."""
    async with attach(run, None) as attached:
        log, recipe = attached.log, attached.recipe
        rows: dict[str, dict[str, Any]] = {}
        task_of: dict[str, str] = {}
        async for entry in log.scan(Topic.TASKS):
            if isinstance(ticket := entry.record, Ticket):
                task_of[ticket.group] = key = json.dumps(ticket.task.row, sort_keys=True)
                rows[key] = ticket.task.row
        tried, passed = Counter[str](), Counter[str]()
        facts = read_facts(fetch_model(recipe.model.path, weights=False))
        async for rollout in finished_rollouts(log, facts):
            if rollout.group in task_of:
                tried[task_of[rollout.group]] += 1
                passed[task_of[rollout.group]] += (rollout.reward or 0) >= recipe.reward.solved_at
    if not tried:
        raise InputError(f"synth.steer: the run {run} has no finished rollouts of any task")
    say(f"steering by the pass rates of {len(tried):,} tasks in {run}")
    return [PassRate(rows[key], passed[key], count) for key, count in tried.items()]
