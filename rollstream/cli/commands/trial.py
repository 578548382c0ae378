"""`rollstream try`: a few rollouts with no broker, and the reward here, so breakpoints work."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from rollstream.algorithms.advantages import with_lowest_rewards
from rollstream.algorithms.roles import in_words, role_means, some_role_has_signal
from rollstream.config.loading import load_recipe
from rollstream.data.messages import as_line, text_and_calls
from rollstream.planning.checks.drivers import require_usable_gpus
from rollstream.planning.checks.preflight import read_inputs
from rollstream.producers.jobs import Job
from rollstream.producers.policy.loading import open_policy
from rollstream.producers.rollout.in_process import local_rollouts
from rollstream.producers.rollout.single_turn import FinishedRollout
from rollstream.schemas.base import ticket_group
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Failure, Trajectory
from rollstream.terminal import note, say


def command(path: Path, overrides: list[str], groups: int) -> None:
    recipe = load_recipe(path, overrides)
    if recipe.offline:
        raise InputError(f"{recipe.algorithm} samples nothing: `rollstream check` shows a row")
    tasks = read_inputs(recipe, note, trains=False).tasks
    if not tasks:
        raise InputError("there is nothing to try: the recipe has no data.train")
    if recipe.agent and recipe.agent.remote:
        raise InputError("a remote agent comes to a run that is up: `try` has none to start")
    require_usable_gpus(recipe, ["evaluator"])  # which samples as this does
    if recipe.rollout.engine == "sglang":
        note("`try` starts no server, so it samples with the local engine")
    # The tasks of the run's own first tickets.
    chosen = [tasks.for_ticket(recipe.run.seed, n) for n in range(groups)]
    _summarise(asyncio.run(_roll_out(recipe, chosen)), recipe)


async def _roll_out(recipe: Recipe, tasks: list[Task]) -> list[list[Trajectory]]:
    size = recipe.rollout.group_size
    groups = []
    async with (
        open_policy(recipe) as policy,
        local_rollouts(recipe, policy, debugging=True, say=say) as run,
    ):
        if policy.notice:
            say(policy.notice)
        for number, task in enumerate(tasks):
            jobs = [Job(task, ticket_group(number), size, slot) for slot in range(size)]
            groups.append(_show(task, await asyncio.gather(*map(run, jobs)), recipe))
    return groups


def _show(task: Task, rollouts: list[FinishedRollout], recipe: Recipe) -> list[Trajectory]:
    """Stops at the first rollout that failed, below the reply that caused it."""
    say(task.source)
    for message in rollouts[0].transcript:
        if message is not rollouts[0].transcript[-1] or message["role"] != "assistant":
            say(f"  {as_line(message)}")
    finished = [each.record for each in rollouts if isinstance(each.record, Trajectory)]
    trajectories = with_lowest_rewards(finished, recipe)
    for index, rollout in enumerate(rollouts):
        record, last = rollout.record, rollout.transcript[-1:]
        reply = "".join(text_and_calls(each) for each in last if each["role"] == "assistant")
        if isinstance(record, Failure):
            say(f"  {'failed':>6}  {reply}")
            raise InputError(record.detail)
        record = trajectories[index]
        named = role_means([record]) | record.reward_parts
        notes = [f"{name} {value:g}" for name, value in named.items()]
        notes += ["cut at the length limit"] if record.finish == "length" else []
        notes += (
            ["reached agent.max_calls or the end of the context, with no reward"]
            if record.unscored
            else []
        )
        say(f"  {record.reward:6.2f}  {reply}" + (f"  [{', '.join(notes)}]" if notes else ""))
        for line in _describe_turns(rollout.turns):
            say(f"{'':10}{line}")
    say()
    return trajectories


def _describe_turns(fates: Sequence[str | None]) -> Iterator[str]:
    numbers: dict[str | None, list[int]] = defaultdict(list)
    for number, fate in enumerate(fates, 1):
        numbers[fate].append(number)
    for fate, own in numbers.items():
        which = f"turn{'s' * (len(own) > 1)} {', '.join(map(str, own))}"
        if len(own) == len(fates) > 2:
            which = f"all {len(own)} turns"
        yield f"{which} would not be trained: {fate}" if fate else f"{which} would be trained"


def _summarise(groups: list[list[Trajectory]], recipe: Recipe) -> None:
    rollouts = [each for group in groups for each in group]
    trained = [[each for each in group if each.sampled_count] for group in groups]
    with_signal = sum(map(some_role_has_signal, filter(None, trained)))
    share = with_signal / len(groups)
    mean = f"{fmean(each.reward or 0 for each in rollouts):.2f}"
    if means := role_means(rollouts):
        mean += f" ({in_words(means, '.2f')})"
    say(f"mean reward {mean}; {with_signal} of {len(groups)} groups have signal ({share:.0%})")
    if not any(trained):
        say("no rollout has a turn that would be trained, so a run would make no step")
    elif not with_signal and recipe.advantage.drop_no_signal:
        say("a group teaches only if its rewards differ, so none of these would be trained on")
    elif not with_signal and recipe.advantage.group_relative:
        say("a group teaches only if its rewards differ, so these would give no gradient")
