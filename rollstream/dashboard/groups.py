"""Finding groups, and showing one with its rollouts."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from aiohttp import web
from numpy.typing import NDArray

from rollstream.algorithms.roles import has_roles, role_means
from rollstream.dashboard.area import Area, json_response, query_of
from rollstream.dashboard.following import Follower, Following
from rollstream.dashboard.index import PAGE, Filter, Index
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import InputError, RecordsGone
from rollstream.schemas.records import Span
from rollstream.schemas.rollouts import Sample, Trajectory
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model

MAX_ROLLOUTS, MAX_TOKENS = 64, 200_000
"""More would stall a browser."""


class IndexFollower(Follower):
    topics = (Topic.WEIGHTS, Topic.DROPS, Topic.TASKS, Topic.TRAJECTORIES, Topic.SAMPLES)

    def __init__(self, log: RunLog) -> None:
        super().__init__(log)
        self.index = Index()

    def add(self, topic: Topic, entry: Entry) -> None:
        if topic == Topic.SAMPLES:
            self.index.add_sample(entry.key, entry.span)
        else:
            self.index.add(entry.record, entry.span)

    def close(self) -> None:
        self.index.close()


class Groups(Area):
    def __init__(self, runs: Sequence[AttachedRun], stack: AsyncExitStack) -> None:
        super().__init__(runs, stack)
        self._following = Following(lambda: IndexFollower(self.run.log), stack)
        self._decoder: Decoder | None = None

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/groups", self.groups),
            web.get("/api/place", self.place),
            web.get("/api/group", self.group),
        ]

    async def groups(self, request: web.Request) -> web.Response:
        wanted, follower = query_of(request, Filter), self._following.current()
        found = follower.index.find(wanted)
        return json_response(
            {
                "groups": found[:PAGE],
                "next": wanted.skip + PAGE if found[PAGE:] else None,
                "caught_up": follower.caught_up,
                "rollouts": follower.index.rollouts,
                "outcomes": sorted(follower.index.outcomes),
            }
        )

    async def place(self, request: web.Request) -> web.Response:
        """The group's row in the index, which tells the page cheaply whether it has changed."""
        name, index = request.query.get("name", ""), self._following.current().index
        return json_response([index.group(name), index.rollouts_of(name)[:MAX_ROLLOUTS]])

    async def group(self, request: web.Request) -> web.Response:
        if self._decoder is None:
            with suppress(InputError):  # the page then shows token ids
                path = self.run.recipe.model.path
                self._decoder = await asyncio.to_thread(
                    lambda: Decoder(fetch_model(path, weights=False))
                )
        name, index = request.query.get("name", ""), self._following.current().index
        return json_response(await _group_view(self.run.log, index, name, self._decoder))


async def _group_view(log: RunLog, index: Index, name: str, decoder: Decoder | None) -> Any:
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
