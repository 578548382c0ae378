"""Runs a recipe that writes tasks and dialogues, in its own folder and on its own log."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollstream.concurrency import first_to_end
from rollstream.events import Notify
from rollstream.log.broker import writable_log
from rollstream.log.control import begin_run, logged_recipe, read_control
from rollstream.log.jars import ensure_jars
from rollstream.log.topics import Topic
from rollstream.planning.summary import describe_synthesis
from rollstream.producers.synth.pipeline import PassRate
from rollstream.producers.synth.rounds import RL_FILE, SFT_FILE, run_synth
from rollstream.runs.attach import attach
from rollstream.runs.finished_rollouts import finished_rollouts
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Ticket
from rollstream.store.run_folder import RunFolder
from rollstream.text.model_files import fetch_model, read_facts


@dataclass(frozen=True)
class SynthFiles:
    """What all rounds so far have kept."""

    tasks: int
    tasks_file: Path
    """Rows for RL."""
    dialogues: int
    dialogues_file: Path
    """Rows for SFT."""


@contextmanager
def synthesis_folder(recipe: Recipe, notify: Notify) -> Iterator[RunFolder]:
    """Gets the broker's files, and holds the run's folder."""
    if recipe.kafka.bootstrap is None:
        ensure_jars(notify)
    folder = RunFolder(recipe.run.folder)
    with folder.hold():
        if folder.exists and folder.recipe().synth is None:
            raise InputError(f"{folder.path} holds a training run: set another run.name")
        folder.claim(recipe)
        folder.save_recipe(recipe)
        yield folder


async def synthesise(recipe: Recipe, folder: RunFolder, notify: Notify) -> SynthFiles:
    assert recipe.synth is not None
    steer = recipe.synth.steer

    async def rates() -> list[PassRate]:
        return await pass_rates(steer, notify) if steer else []

    async with writable_log(recipe, folder.kafka, notify) as (log, broker):
        if (start := (await read_control(log))[0]) and logged_recipe(start).synth is None:
            raise InputError(f"{log.name} is a training run: set another run.name")
        await begin_run(log, recipe)
        folder.publish(log.name, log.cluster.bootstrap, {"broker": [broker.pid]} if broker else {})
        notify(describe_synthesis(recipe, recipe.synth)["models"])
        notify(f"follow it with: rollstream tail {folder.path} synth")
        work = run_synth(recipe, log, rates, notify)
        tasks, dialogues = await first_to_end(work, *([broker.fail_on_exit()] if broker else []))
    return SynthFiles(tasks, folder.path / RL_FILE, dialogues, folder.path / SFT_FILE)


async def pass_rates(run: str, notify: Notify) -> list[PassRate]:
    """Each task's rate over all finished rollouts, since training drops the solved and hopeless."""
    async with attach(run, None, notify) as attached:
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
    notify(f"steering by the pass rates of {len(tried):,} tasks in {run}")
    return [PassRate(rows[key], passed[key], count) for key, count in tried.items()]
