"""One group as the page shows it: its task, its rollouts token by token, and its drops."""

import asyncio
import math
from collections import defaultdict
from sqlite3 import Connection
from typing import Any

from numpy.typing import NDArray

from rollstream.algorithms.roles import has_roles
from rollstream.log.control import logged_recipes
from rollstream.log.run_log import RunLog
from rollstream.runs.drop_reasons import meaning_of
from rollstream.runs.explain import scored_roles
from rollstream.runs.group_reading import Order, ReadGroup, read_group, read_judged, read_step
from rollstream.runs.group_search import drops_of
from rollstream.runs.index import GroupIndex
from rollstream.runs.index_writer import text_of
from rollstream.runs.task_queries import row_of
from rollstream.runs.task_text import storable, task_text
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Failure, Group, Sample, Trajectory
from rollstream.text.decoding import Decoder

Advantages = dict[str, dict[str, float]]
"""By rollout, and then by role, which is empty if there is none."""


async def group_view(index: GroupIndex, log: RunLog, name: str, order: Order) -> dict[str, Any]:
    group = await read_group(index, log, name, order)
    row = group.row

    def look_up(db: Connection) -> dict[str, Any]:
        text = task_text(row_of(db, row["task"])) if row["source"] is not None else None
        return {"task_text": text, "drops": drops_of(db, name)}

    view = row | await index.ask(look_up) | {"left_out": group.left_out, "missing": group.missing}
    judged = await read_judged(log, row) if group.rollouts else None
    advantages = await _advantages(judged, row, log, index.recipe) if judged else {}
    sample = judged if isinstance(judged, Sample) else None
    if sample:
        view["mask"] = {"tokens": len(sample.keep), "masked": int((~sample.keep).sum())}
        view["scored_version"] = sample.scored_version
    decoder = await index.decoder()
    return view | {"cards": await asyncio.to_thread(_cards, group, sample, advantages, decoder)}


async def _advantages(
    group: Group | Sample, row: dict[str, Any], log: RunLog, recipe: Recipe
) -> Advantages:
    """As `explain` has them. That of a lone rollout is known only once a step has trained it."""
    step = None
    if len(group.trajectories) == 1 or has_roles(group.trajectories):
        step = await read_step(log, row)
    if step:
        recipe = (await logged_recipes(log)).get(step.recipe_offset, recipe)
    roles = await asyncio.to_thread(scored_roles, group, recipe, step.baseline if step else None)
    found: Advantages = defaultdict(dict)
    for role, own in roles.items():
        if step or len(own.trajectories) > 1:
            for trajectory, advantage in zip(own.trajectories, own.advantages, strict=True):
                found[trajectory.rollout][role or ""] = advantage
    return found


def _cards(
    group: ReadGroup, sample: Sample | None, advantages: Advantages, decoder: Decoder | None
) -> list[dict[str, Any]]:
    starts, start = {}, 0
    for each in sample.trajectories if sample else ():
        starts[each.rollout], start = start, start + each.sampled_count
    cards = []
    for rollout, record in group.rollouts:
        card: dict[str, Any] = {"rollout": record.rollout}
        if isinstance(record, Failure):
            card |= {"reason": record.reason, "meaning": meaning_of(record.reason)}
            card["detail"] = storable(record.detail)
        else:
            card |= record.model_dump(include={"reward", "reward_parts", "finish", "unscored"})
            card |= {"tokens": record.sampled_count, "role_rewards": rollout.role_rewards()}
            card["advantages"] = advantages.get(record.rollout, {})
            own = sample if record.rollout in starts else None
            card["segments"] = _segments(record, own, starts.get(record.rollout, 0), decoder)
        cards.append(card)
    return cards


def _segments(
    trajectory: Trajectory, sample: Sample | None, start: int, decoder: Decoder | None
) -> list[dict[str, Any]]:
    """`start` is where the rollout's tokens begin in the sample's arrays."""
    segments = []
    for segment, parent in zip(trajectory.segments, trajectory.parents(), strict=True):
        ids = segment.tokens.tolist()
        own: dict[str, Any] = {"parent": parent, "images": len(segment.images or ())}
        own |= {"forced": bool(segment.forced), "role": segment.role}
        if segment.sampled and segment.logprobs is not None:
            place, start = slice(start, start + len(ids)), start + len(ids)
            own["pieces"] = decoder.pieces(ids) if decoder else [f"{each} " for each in ids]
            own |= {"version": segment.version, "logprobs": _numbers(segment.logprobs)}
            if sample:
                own["keep"] = sample.keep[place].tolist()
            if sample and sample.scored_logprobs is not None:
                own["ratios"] = _numbers(sample.scored_logprobs[place] - segment.logprobs)
        else:
            own["text"] = text_of(ids, decoder)
        segments.append(own)
    return segments


def _numbers(values: NDArray[Any]) -> list[float | None]:
    return [round(each, 4) if math.isfinite(each) else None for each in values.tolist()]
