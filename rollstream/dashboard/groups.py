"""One group's rollouts, read from the log and cut into tokens for the page."""

import asyncio
import math
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from rollstream.algorithms.roles import has_roles, role_means
from rollstream.dashboard.index import Index
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.errors import RecordsGone
from rollstream.schemas.records import Span
from rollstream.schemas.rollouts import Sample, Trajectory
from rollstream.text.decoding import Decoder

MAX_ROLLOUTS, MAX_TOKENS = 64, 200_000
"""More would stall a browser."""


async def group_view(log: RunLog, index: Index, name: str, decoder: Decoder | None) -> Any:
    """The group with its rollouts. Raises RecordsGone if the log has none of them."""
    group, rows = index.group(name), index.rollouts_of(name)
    if group is None or not rows:
        raise RecordsGone(f"no rollout of {name!r:.300} has been read from the log")
    sample = None
    if group["first"] is not None:
        with suppress(RecordsGone):
            (sample,) = await log.fetch(Topic.SAMPLES, Sample, [_span(group)])
    if sample:
        trajectories, total = sample.trajectories, len(sample.trajectories)
    else:
        spans, total = list(map(_span, rows[:MAX_ROLLOUTS])), len(rows)
        found = await log.fetch(Topic.TRAJECTORIES, Trajectory, spans)
        rewarded = zip(found, rows, strict=False)
        trajectories = [each.model_copy(update={"reward": row["reward"]}) for each, row in rewarded]
    shown = await asyncio.to_thread(_rollouts, trajectories, sample, decoder)
    scored = {"scored_version": sample.scored_version if sample else None}
    return group | scored | {"rollouts": shown, "left_out": total - len(shown)}


def _rollouts(
    trajectories: list[Trajectory], sample: Sample | None, decoder: Decoder | None
) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    tokens = start = 0
    scored = all(each.group_size > 1 for each in trajectories) and not has_roles(trajectories)
    for number, trajectory in enumerate(trajectories[:MAX_ROLLOUTS]):
        if (tokens := tokens + trajectory.token_count) > MAX_TOKENS:
            break
        segments = []
        for segment, parent in zip(trajectory.segments, trajectory.parents(), strict=True):
            ids = segment.tokens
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
                own["text"] = decoder.decode(ids) if decoder else " ".join(map(str, ids))
            segments.append(own)
        about = trajectory.model_dump(include={"rollout", "reward", "reward_parts", "finish"})
        about["reward_parts"] |= role_means([trajectory])
        advantage = sample.advantages[number] if sample and scored else None
        shown.append(about | {"advantage": advantage, "segments": segments})
    return shown


def _numbers(values: NDArray[Any]) -> list[float | None]:
    return [round(each, 4) if math.isfinite(each) else None for each in values.tolist()]


def _span(row: dict[str, Any]) -> Span:
    return Span(partition=row["partition"], first=row["first"], last=row["last"])
