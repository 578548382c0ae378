"""What became of a group, and what went into a version."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import numpy as np

from rollstream.algorithms.advantages import turn_scores
from rollstream.algorithms.roles import Role, baseline_of, has_roles, role_groups
from rollstream.config.loading import flatten
from rollstream.log.control import read_control
from rollstream.log.history import History
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog, only
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.runs.drop_reasons import meaning_of
from rollstream.schemas.base import below_floor, ticket_number
from rollstream.schemas.conversations import Milestone, Turn
from rollstream.schemas.errors import InputError, StoreUnreachable
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline, Drop, RetentionState, Weights
from rollstream.schemas.rollouts import Group, Sample

_STEP_SETTINGS = ("train.lr", "train.max_grad_norm", "loss.", "rejection_sampling")
_WAITING_FOR = {
    Topic.SAMPLES: "the trainer",
    Topic.GROUPS: "the masker",
    Topic.TRAJECTORIES: "the grouper, or for its other rollouts and rewards",
    Topic.TASKS: "a rollout worker",
}
TRIMMED = "forget, gateway.max_age or kafka.keep_gb has deleted the oldest records"


@dataclass(frozen=True)
class GroupLife:
    summary: list[str]
    """What became of the group, and what a drop's reason means. A conversation may have a
    sentence for each of its groups."""
    entries: list[Entry]
    """Its records on every topic, by time."""
    last_stage: list[Entry]
    """Those of them from the last stage that it reached."""


class MaskedGroup(Sample):
    """A record of `groups` of which the masker kept no token, so that it wrote no sample."""

    type: Literal["group"] = "group"  # type: ignore[assignment]


def with_mask(group: Group | Sample, outcome: str | None) -> Group | Sample:
    """The group with the mask that its outcome implies."""
    if outcome != "all_masked" or isinstance(group, Sample):
        return group
    keep = np.zeros(sum(each.sampled_count for each in group.trajectories), np.bool_)
    return MaskedGroup(**dict(group), keep=keep)


async def explain_group(run: AttachedRun, group: str) -> GroupLife:
    log = run.log
    life = {topic: await _records_of(log, topic, group) for topic in (*_WAITING_FOR, Topic.DROPS)}
    life[Topic.WEIGHTS] = [
        entry
        async for entry in log.scan(Topic.WEIGHTS)
        if isinstance(entry.record, Weights) and group in entry.record.groups
    ]
    if not any(life.values()):
        if lines := await _conversation_lines(log, group):
            return GroupLife(lines, [], [])
        trimmed = f": {TRIMMED}" if any((await log.starts(Topic.TRAJECTORIES)).values()) else ""
        unlike_a_ticket = run.recipe.data.has_tasks and ticket_number(group) is None
        hint = ": a ticket's group is named like ticket-6" if unlike_a_ticket else ""
        raise InputError(f"the log of {log.name!r} has no group {group!r:.300}{trimmed or hint}")

    floor = (await log.newest(Topic.CONTROL, RetentionState) or RetentionState()).deleted.floor
    summary = [f"{group} {_outcome(life, has_ended=below_floor(group, floor))}"]
    if drop := _ending_drop(life):
        summary.append(meaning_of(drop.reason))
        for place, entry in enumerate(groups := life[Topic.GROUPS]):
            if isinstance(entry.record, Group):
                groups[place] = replace(entry, record=with_mask(entry.record, drop.reason))
    return GroupLife(
        summary,
        sorted(chain(*life.values()), key=lambda entry: entry.time),
        next((life[topic] for topic in _WAITING_FOR if life[topic]), []),
    )


async def _conversation_lines(log: RunLog, name: str) -> list[str]:
    """What became of a conversation, which may be named by the caller's own id."""
    fates = {}
    async for entry in log.scan(Topic.TURNS):
        record = entry.record
        if isinstance(record, Turn | Milestone) and name in (record.conversation, record.name):
            own = record.conversation
            if isinstance(record, Turn):
                fates[own, ""] = "has turns that were not sent to training: it needs a rating"
            elif record.group:
                fates.pop((own, ""), None)
                fates[own, record.group] = f"was sent as the group {record.group}: explain that"
    return [f"{own} {fate}" for (own, _), fate in fates.items()]


async def _records_of(log: RunLog, topic: Topic, group: str) -> list[Entry]:
    starts = await log.starts(topic)
    if topic != Topic.TASKS:
        home = log.partition_of(topic, group)
        starts = {home: starts[home]}
    # Outside producers may leave the key out.
    keyed = topic != Topic.TRAJECTORIES or ticket_number(group) is not None
    entries = log.scan(topic, starts, key=group if keyed else None)
    return [entry async for entry in entries if getattr(entry.record, "group", entry.key) == group]


def _ending_drop(life: dict[Topic, list[Entry]]) -> Drop | None:
    drops = (each for each in only(Drop, life[Topic.DROPS]) if each.scope == "group")
    return None if life[Topic.WEIGHTS] else next(drops, None)


def _outcome(life: dict[Topic, list[Entry]], has_ended: bool) -> str:
    for event in only(Weights, life[Topic.WEIGHTS]):
        samples = [entry for entry in life[Topic.SAMPLES] if entry.span in event.spans]
        lags = [f", at a lag of {_lag(each, event)}" for each in only(Sample, samples)]
        return f"was trained into version {event.version}{''.join(lags)}"
    if drop := _ending_drop(life):
        return f"was dropped by the {drop.stage} ({drop.reason}): {drop.detail}"
    if has_ended:
        return f"has ended, but the log no longer says how: {TRIMMED}"
    waits = (who for topic, who in _WAITING_FOR.items() if life[topic])
    return f"is open, and waits for {next(waits, 'its rollouts')}"


async def explain_version(run: AttachedRun, version: int) -> dict[str, Any]:
    """A `summary` of where the version came from, and if that was a step, what went into it."""
    history = await History.for_command(run.log, run.recipe)
    start, event = (await read_control(run.log))[0], history.events.get(version)
    step = {}
    if start and start.origin and 0 < version <= start.origin.version:
        origin = f"is that of {start.origin.run}, from which this run was forked"
    elif version == 0:
        origin = f"is the recipe's own model, {run.recipe.model.path}"
    elif event and event.restores is not None:
        origin = f"is a rollback, with the weights of version {event.restores}"
    elif event and event.follows_loss:
        origin = "is no step: the run went on from it after the log lost its tail"
    elif any(version in lost for each in history.after(version) for lost in each.lost or ()):
        origin = "was lost with the tail of the log, and its number is not used"
    elif event:
        origin, step = f"is version {version - 1} after one step", await _step(history, event)
    else:
        newest = history.last.version if history.last else 0
        cause = f"the newest is {newest}" if version > newest else TRIMMED
        raise InputError(f"the log of {run.log.name!r} has no version {version}: {cause}")
    return {"summary": f"version {version} {origin}"} | step


async def _step(history: History, event: Weights) -> dict[str, Any]:
    log, recipe = history.log, history.recipes[event.recipe_offset]
    try:
        missing = None if history.has_files(event) else "deleted"
    except StoreUnreachable as error:
        missing = str(error)
    baselines = {"": event.baseline, **(event.baseline.roles or {})} if event.baseline else {}
    starts = await log.starts(Topic.SAMPLES)
    kept = [span for span in event.spans if span.first >= starts[span.partition]]
    samples = {sample.group: sample for sample in await log.fetch(Topic.SAMPLES, Sample, kept)}
    return {
        "checksum": event.checksum,
        "files": event.uri,
        "files_missing": missing,
        "settings": {
            key: value
            for key, value in flatten(recipe).items()
            if key.startswith(_STEP_SETTINGS) and value is not None
        },
        "baselines": {
            role: {"mean": own.mean, "std": own.variance**0.5}
            for role, own in baselines.items()
            if own.weight
        },
        "metrics": event.metrics,
        "groups": [_trained(name, samples.get(name), event, recipe) for name in event.groups],
    }


def _trained(name: str, sample: Sample | None, event: Weights, recipe: Recipe) -> dict[str, Any]:
    if sample is None:
        return {"group": name, "missing": TRIMMED}
    group = {
        "group": name,
        "versions": sample.versions,
        "lag": _lag(sample, event),
        "tokens": len(sample.keep),
        "masked_tokens": int((~sample.keep).sum()),
        "scored": sample.scored_logprobs is not None,
    }
    roles = {
        role: {"rewards": list(own.rewards), "advantages": list(own.advantages)}
        for role, own in scored_roles(sample, recipe, event.baseline).items()
    }
    return group | ({"roles": roles} if has_roles(sample.trajectories) else roles[None])


def scored_roles(
    group: Group | Sample, recipe: Recipe, baseline: Baseline | None
) -> dict[Role, Group | Sample]:
    """Each role's rollouts, with the advantages that a step with this baseline gives them."""
    roles: dict[Role, Group | Sample] = {None: group}
    if has_roles(group.trajectories):
        roles = {**role_groups(group.trajectories, recipe)}
    for role, own in roles.items():
        if len(own.trajectories) == 1 and (running := baseline_of(baseline, role)):
            value, rater = [own.trajectories[0].mean_return], [own.trajectories[0].rater]
            scores = turn_scores(value, [1], [1], [1], recipe.advantage, running, rater)
            roles[role] = own.model_copy(update={"advantages": scores.tolist()})
    return roles


def _lag(sample: Sample, event: Weights) -> int:
    return max(0, event.version - 1 - sample.versions[0])
