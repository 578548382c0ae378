"""`rollstream check` and `try`: whether a recipe works, without starting its run."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollstream.algorithms.roles import in_words
from rollstream.config.loading import load_recipe
from rollstream.data.messages import as_line, text_and_calls
from rollstream.planning.trial import TrialRollout, run_trial, trial_tasks
from rollstream.runtime.prepare import check_recipe
from rollstream.terminal import note, say


def check(path: Path, overrides: list[str]) -> None:
    for label, text in check_recipe(load_recipe(path, overrides), note):
        say(f"{label:<10} {text}")
    say("the recipe is valid")


def trial(path: Path, overrides: list[str], groups: int) -> None:
    """Runs the reward in this process, so that breakpoints work."""
    recipe = load_recipe(path, overrides)
    tasks = trial_tasks(recipe, groups, note)
    result = asyncio.run(run_trial(recipe, tasks, say, show_group, debugging=True))
    mean, with_signal = f"{result.mean_reward:.2f}", result.groups_with_signal
    if result.role_rewards:
        mean += f" ({in_words(result.role_rewards, '.2f')})"
    share = with_signal / groups
    say(f"mean reward {mean}; {with_signal} of {groups} groups have signal ({share:.0%})")
    if result.problem:
        say(result.problem)


def show_group(rollouts: list[TrialRollout]) -> None:
    first = rollouts[0]
    say(first.source)
    for message in first.transcript:
        if message is not first.transcript[-1] or message["role"] != "assistant":
            say(f"  {as_line(message)}")
    for rollout in rollouts:
        last = rollout.transcript[-1:]
        reply = "".join(text_and_calls(each) for each in last if each["role"] == "assistant")
        if rollout.reward is None:
            say(f"  {'failed':>6}  {reply}")
            return
        parts = [f"{name} {value:g}" for name, value in rollout.reward_parts.items()]
        notes = ", ".join(parts + rollout.notes)
        say(f"  {rollout.reward:6.2f}  {reply}" + (f"  [{notes}]" if notes else ""))
        for line in _describe_turns(rollout.turns):
            say(f"{'':10}{line}")
    say()


def _describe_turns(fates: Sequence[str | None]) -> Iterator[str]:
    numbers: dict[str | None, list[int]] = defaultdict(list)
    for number, fate in enumerate(fates, 1):
        numbers[fate].append(number)
    for fate, own in numbers.items():
        which = f"turn{'s' * (len(own) > 1)} {', '.join(map(str, own))}"
        if len(own) == len(fates) > 2:
            which = f"all {len(own)} turns"
        yield f"{which} would not be trained: {fate}" if fate else f"{which} would be trained"
