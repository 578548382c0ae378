"""`rollstream try`: a few rollouts with no broker, and the reward here, so breakpoints work."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from rollstream.algorithms.advantages import has_signal
from rollstream.cli.preflight import read_inputs
from rollstream.cli.terminal import note, say
from rollstream.data import task_index
from rollstream.producers.agents.workflow import AgentWorkflow
from rollstream.producers.gateway.keys import new_key
from rollstream.producers.rewards.inline import InlineReward
from rollstream.producers.workflow import Job, Rollout
from rollstream.schemas.base import ticket_group
from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Metric, Task
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe_file import load_recipe
from rollstream.schemas.rollouts import Failure, Trajectory

Run = Callable[[Job], Awaitable[Rollout]]


def command(path: Path, overrides: list[str], groups: int) -> None:
    recipe = load_recipe(path, overrides)
    tasks = read_inputs(recipe, trains=False).tasks
    if not tasks:
        raise InputError("there is nothing to try: the recipe has no data.train")
    if recipe.agent and recipe.agent.remote:
        raise InputError("a remote agent comes to a run that is up: `try` has none to start")
    if recipe.rollout.engine == "sglang":
        note("`try` starts no server, so it samples with the local engine")
    # The tasks of the run's own first tickets.
    chosen = [tasks[task_index(recipe.run.seed, n, len(tasks))] for n in range(groups)]
    _summarise(asyncio.run(_roll_out(recipe, chosen)), recipe)


async def _roll_out(recipe: Recipe, tasks: list[Task]) -> list[list[Trajectory]]:
    size = recipe.rollout.group_size
    groups = []
    async with (_with_agent if recipe.agent else _built_in)(recipe) as run:
        for number, task in enumerate(tasks):
            jobs = [Job(task, ticket_group(number), size, slot) for slot in range(size)]
            groups.append(_show(task, await asyncio.gather(*map(run, jobs))))
    return groups


@asynccontextmanager
async def _built_in(recipe: Recipe) -> AsyncIterator[Run]:
    from rollstream.producers.setup import open_workflow

    async with open_workflow(recipe, InlineReward(recipe.reward)) as (workflow, notice):
        if notice:
            say(notice)
        yield partial(workflow.run, deadline=None)


@asynccontextmanager
async def _with_agent(recipe: Recipe) -> AsyncIterator[Run]:
    from rollstream.producers.gateway.role import trial_gateway
    from rollstream.producers.setup import open_policy

    admin, reward = new_key(), InlineReward(recipe.reward) if recipe.reward.function else None
    async with (
        open_policy(recipe) as policy,
        trial_gateway(recipe, policy.chat, policy.context_length, policy.engine, admin) as (
            journal,
            url,
        ),
        AgentWorkflow.open(recipe, url, admin, reward) as agent,
    ):

        async def run(job: Job) -> Rollout:
            transcript = await agent.run(job)
            ends = (each for _, each in journal.written if isinstance(each, Trajectory | Failure))
            own = (each for each in ends if (each.group, each.slot) == (job.group, job.slot))
            if (record := next(own, None)) is None:
                raise InputError("the agent ended its session itself, and set no reward")
            return Rollout(record, transcript)

        yield run
        for _, record in journal.written:
            if isinstance(record, Metric) and record.name == "notice":
                say(f"gateway: {record.message}")


def _show(task: Task, rollouts: list[Rollout]) -> list[Trajectory]:
    """Stops at the first rollout that failed, below the reply that caused it."""
    say(task.source)
    for message in rollouts[0].transcript:
        if message is not rollouts[0].transcript[-1] or message["role"] != "assistant":
            say(f"  {message['role']}: {message['content']}")
    trajectories = []
    for rollout in rollouts:
        record, last = rollout.record, rollout.transcript[-1:]
        reply = "".join(each["content"] for each in last if each["role"] == "assistant")
        if isinstance(record, Failure):
            say(f"  {'failed':>6}  {reply}")
            raise InputError(record.detail)
        notes = [f"{part} {value:g}" for part, value in record.reward_parts.items()]
        notes += ["cut at the length limit"] if record.finish == "length" else []
        say(f"  {record.reward:6.2f}  {reply}" + (f"  [{', '.join(notes)}]" if notes else ""))
        trajectories.append(record)
    say()
    return trajectories


def _summarise(groups: list[list[Trajectory]], recipe: Recipe) -> None:
    rewards = [np.array([each.reward for each in group]) for group in groups]
    with_signal = sum(map(has_signal, rewards))
    share = with_signal / len(groups)
    mean = fmean(np.concatenate(rewards))
    say(f"mean reward {mean:.2f}; {with_signal} of {len(groups)} groups have signal ({share:.0%})")
    if not with_signal and recipe.advantage.drop_no_signal:
        say("a group teaches only if its rewards differ, so none of these would be trained on")
    elif not with_signal and recipe.advantage.group_relative:
        say("a group teaches only if its rewards differ, so these would give no gradient")
