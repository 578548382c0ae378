"""`rollstream try`: a few rollouts with no broker, and the reward here, so breakpoints work."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollstream.algorithms.roles import in_words
from rollstream.config.loading import load_recipe
from rollstream.data.messages import as_line, text_and_calls
from rollstream.planning.trial import TrialRollout, run_trial, trial_tasks
from rollstream.terminal import note, say


def command(path: Path, overrides: list[str], groups: int) -> None:
    recipe = load_recipe(path, overrides)
    tasks = trial_tasks(recipe, groups, note)
    trial = asyncio.run(run_trial(recipe, tasks, say, show_group, debugging=True))
    mean, with_signal = f"{trial.mean_reward:.2f}", trial.groups_with_signal
    if trial.role_rewards:
        mean += f" ({in_words(trial.role_rewards, '.2f')})"
    share = with_signal / groups
    say(f"mean reward {mean}; {with_signal} of {groups} groups have signal ({share:.0%})")
    if trial.problem:
        say(trial.problem)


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
