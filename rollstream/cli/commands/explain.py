"""`rollstream explain`: a group's life, or what went into a version."""

import logging
import re
from collections.abc import Iterator

from rollstream.algorithms.advantages import turn_scores
from rollstream.algorithms.roles import baseline_of, has_roles, role_groups
from rollstream.config.loading import flatten
from rollstream.log.control import read_control
from rollstream.log.history import History
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import AttachedRun, attach
from rollstream.runs.render import text_renderer
from rollstream.schemas.base import below_floor, ticket_number
from rollstream.schemas.conversations import Milestone, Turn
from rollstream.schemas.errors import InputError, StoreUnreachable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline, Drop, RetentionState, Weights
from rollstream.schemas.rollouts import Group, Sample
from rollstream.terminal import say

_STEP_SETTINGS = ("train.lr", "train.max_grad_norm", "loss.", "rejection_sampling")
_WAITING_FOR = {
    Topic.SAMPLES: "the trainer",
    Topic.GROUPS: "the masker",
    Topic.TRAJECTORIES: "the grouper, or for its other rollouts and rewards",
    Topic.TASKS: "a rollout worker",
}
_TRIMMED = "forget, gateway.max_age or kafka.keep_gb has deleted the oldest records"


def command(run: str, bootstrap: str | None, subject: str, group: bool) -> None:
    async def explain() -> None:
        async with attach(run, bootstrap) as attached:
            if not group and (number := re.fullmatch(r"v?([0-9]{1,18})", subject)):
                await _explain_version(attached, int(number[1]))
            else:
                await _explain_group(attached, subject)

    logging.disable()
    run_until_interrupted(explain())


async def _explain_group(run: AttachedRun, group: str) -> None:
    log = run.log
    life = {topic: await _records_of(log, topic, group) for topic in (*_WAITING_FOR, Topic.DROPS)}
    life[Topic.WEIGHTS] = [
        entry
        async for entry in log.scan(Topic.WEIGHTS)
        if isinstance(entry.record, Weights) and group in entry.record.groups
    ]
    if not any(life.values()):
        if lines := await _conversation_lines(log, group):
            for line in lines:
                say(line)
            return
        trimmed = f": {_TRIMMED}" if any((await log.starts(Topic.TRAJECTORIES)).values()) else ""
        unlike_a_ticket = run.recipe.data.has_tasks and ticket_number(group) is None
        hint = ": a ticket's group is named like ticket-6" if unlike_a_ticket else ""
        raise InputError(f"the log of {log.name!r} has no group {group!r:.300}{trimmed or hint}")

    floor = (await log.newest(Topic.CONTROL, RetentionState) or RetentionState()).deleted.floor
    say(f"{group} {_fate(life, has_ended=below_floor(group, floor))}")
    render = text_renderer(run.recipe.model.path)
    # The text is shown once, at the last stage that the group reached.
    fullest = next((life[topic] for topic in _WAITING_FOR if life[topic]), [])
    for entry in sorted((e for entries in life.values() for e in entries), key=lambda e: e.time):
        print(render(entry) if any(entry is each for each in fullest) else render.headline(entry))


async def _conversation_lines(log: RunLog, name: str) -> list[str]:
    """For the caller's own id, or a conversation that has not become a group yet."""
    lines = {}
    async for entry in log.scan(Topic.TURNS):
        record = entry.record
        if isinstance(record, Turn | Milestone) and name in (record.conversation, record.name):
            own = record.conversation
            if isinstance(record, Turn):
                lines[own, ""] = (
                    f"{own} has turns that were not sent to training: it needs a rating"
                )
            elif record.group:
                lines.pop((own, ""), None)
                lines[own, record.group] = (
                    f"{own} was sent as the group {record.group}: explain that"
                )
    return list(lines.values())


async def _records_of(log: RunLog, topic: Topic, group: str) -> list[Entry]:
    starts = await log.starts(topic)
    if topic != Topic.TASKS:
        home = log.partition_of(topic, group)
        starts = {home: starts[home]}
    # Outside producers may leave the key out.
    keyed = topic != Topic.TRAJECTORIES or ticket_number(group) is not None
    entries = log.scan(topic, starts, key=group if keyed else None)
    return [entry async for entry in entries if getattr(entry.record, "group", entry.key) == group]


def _fate(life: dict[Topic, list[Entry]], has_ended: bool) -> str:
    for event in only(Weights, life[Topic.WEIGHTS]):
        samples = [entry for entry in life[Topic.SAMPLES] if entry.span in event.spans]
        lags = [f", at a lag of {_lag(each, event)}" for each in only(Sample, samples)]
        return f"was trained into version {event.version}{''.join(lags)}"
    for drop in only(Drop, life[Topic.DROPS]):
        if drop.scope == "group":
            return f"was dropped by the {drop.stage} ({drop.reason}): {drop.detail}"
    if has_ended:
        return f"has ended, but the log no longer says how: {_TRIMMED}"
    waits = (who for topic, who in _WAITING_FOR.items() if life[topic])
    return f"is open, and waits for {next(waits, 'its rollouts')}"


async def _explain_version(run: AttachedRun, version: int) -> None:
    history = await History.for_command(run.log, run.recipe)
    start = (await read_control(run.log))[0]
    if start and start.origin and version <= start.origin.version and version:
        say(f"version {version} is that of {start.origin.run}, from which this run was forked")
    elif version == 0:
        say(f"version 0 is the recipe's own model, {run.recipe.model.path}")
    elif (event := history.events.get(version)) and event.restores is not None:
        say(f"version {version} is a rollback, with the weights of version {event.restores}")
    elif event and event.follows_loss:
        say(f"version {version} is no step: the run went on from it after the log lost its tail")
    elif any(version in lost for each in history.after(version) for lost in each.lost or ()):
        say(f"version {version} was lost with the tail of the log, and its number is not used")
    elif event:
        for line in _step_lines(history, event):
            say(line)
        await _show_groups(run.log, event, history.recipes[event.recipe_offset])
    else:
        newest = history.last.version if history.last else 0
        cause = f"the newest is {newest}" if version > newest else _TRIMMED
        raise InputError(f"the log of {run.log.name!r} has no version {version}: {cause}")


def _step_lines(history: History, event: Weights) -> Iterator[str]:
    settings = flatten(history.recipes[event.recipe_offset])
    used = [
        f"{k}={v}" for k, v in settings.items() if k.startswith(_STEP_SETTINGS) and v is not None
    ]
    try:
        kept = "" if history.has_files(event) else " (deleted)"
    except StoreUnreachable as error:
        kept = f" ({error})"
    yield f"version {event.version} is version {event.version - 1} after one step"
    yield f"  checksum  {event.checksum}"
    yield f"  files     {event.uri}{kept}"
    yield f"  settings  {' '.join(used)}"
    baselines = {"": event.baseline, **(event.baseline.roles or {})} if event.baseline else {}
    for role, own in baselines.items():
        if own.weight:
            whose = f" of the role {role}" if role else ""
            yield f"  baseline  {own.mean:.3g} ± {own.variance**0.5:.3g}, for groups of one{whose}"
    yield f"  metrics   {' '.join(f'{name}={value:.4g}' for name, value in event.metrics.items())}"


async def _show_groups(log: RunLog, event: Weights, recipe: Recipe) -> None:
    starts = await log.starts(Topic.SAMPLES)
    kept = [span for span in event.spans if span.first >= starts[span.partition]]
    samples = {sample.group: sample for sample in await log.fetch(Topic.SAMPLES, Sample, kept)}
    for group in event.groups:
        if (sample := samples.get(group)) is None:
            say(f"  {group}  ({_TRIMMED})")
            continue
        versions = ", ".join(map(str, sample.versions))
        unscored = ", which did not score them" if sample.scored_logprobs is None else ""
        say(
            f"  {group}  sampled by version {versions}  lag {_lag(sample, event)}  "
            f"{int((~sample.keep).sum())} of {len(sample.keep)} tokens masked by the masker"
            f"{unscored}"
        )
        if not has_roles(sample.trajectories):
            _show_scores(sample, recipe, event.baseline)
            continue
        for role, own in role_groups(sample.trajectories, recipe).items():
            say(f"    as {role}" if role else "    with no role")
            _show_scores(own, recipe, baseline_of(event.baseline, role))


def _show_scores(group: Group | Sample, recipe: Recipe, baseline: Baseline | None) -> None:
    say(f"    rewards     {' '.join(f'{reward:6.3g}' for reward in group.rewards)}")
    scores = group.advantages
    if len(scores) == 1 and baseline:
        value, rater = [group.trajectories[0].mean_return], [group.trajectories[0].rater]
        scores = turn_scores(value, [1], [1], [1], recipe.advantage, baseline, rater).tolist()
    say(f"    advantages  {' '.join(f'{each:+6.2f}' for each in scores)}")


def _lag(sample: Sample, event: Weights) -> int:
    return max(0, event.version - 1 - sample.versions[0])
