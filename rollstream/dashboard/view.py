"""All that the page can ask about one run. Nothing is read until it first does."""

import asyncio
import math
import time
from contextlib import AsyncExitStack, suppress
from itertools import islice
from typing import Any

from numpy.typing import NDArray

from rollstream.algorithms.roles import has_roles, role_means
from rollstream.dashboard.follower import LogFollower
from rollstream.dashboard.index import PAGE, Filter, Index
from rollstream.dashboard.warnings import warnings_for
from rollstream.data.messages import as_line
from rollstream.images.markers import MARKER
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway.keys import ADMIN
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.producers.gateway.turn_log import KafkaTurnLog, TurnLog
from rollstream.roles import ROLES
from rollstream.runs.attach import AttachedRun
from rollstream.runs.status import diagnose, health_of, summary
from rollstream.schemas.errors import InputError, RecordsGone
from rollstream.schemas.records import Span
from rollstream.schemas.rollouts import Sample, Trajectory
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model

_CONVERSATIONS, _LAST_MESSAGES, _MESSAGE_CHARS = 20, 6, 4000
_WINDOW_SECONDS = 60
MAX_ROLLOUTS, MAX_TOKENS = 64, 200_000
"""More would stall a browser."""


class RunView:
    def __init__(self, run: AttachedRun) -> None:
        self.run = run
        self._stack = AsyncExitStack()
        self._reading: tuple[LogFollower, asyncio.Task[Any]] | None = None
        self._turn_log: TurnLog | None = None
        self._decoder: Decoder | None = None
        self._opening = asyncio.Lock()

    async def close(self) -> None:
        if self._reading:
            follower, task = self._reading
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            follower.index.close()
        await self._stack.aclose()

    def overview(self) -> dict[str, Any]:
        follower, recipe = self._follower(), self.run.recipe
        curves, index = follower.curves, follower.index
        return {
            "name": recipe.run.name,
            "model": recipe.model.path,
            "algorithm": recipe.algorithm,
            "online": recipe.online,
            "caught_up": follower.caught_up,
            "rollouts": index.rollouts,
            "outcomes": sorted(index.outcomes),
            "curves": curves.points(),
            "warnings": warnings_for(recipe, curves, index) if follower.caught_up else {},
        }

    def groups(self, wanted: Filter) -> dict[str, Any]:
        found = self._follower().index.find(wanted)
        return {"groups": found[:PAGE], "next": wanted.skip + PAGE if found[PAGE:] else None}

    def place(self, name: str) -> Any:
        """The group's row in the index, which tells the page cheaply whether it has changed."""
        index = self._follower().index
        return [index.group(name), index.rollouts_of(name)[:MAX_ROLLOUTS]]

    async def group(self, name: str) -> Any:
        if self._decoder is None:
            with suppress(InputError):  # the page then shows token ids
                path = self.run.recipe.model.path
                self._decoder = await asyncio.to_thread(
                    lambda: Decoder(fetch_model(path, weights=False))
                )
        return await _group_view(self.run.log, self._follower().index, name, self._decoder)

    async def conversations(self) -> list[dict[str, Any]]:
        """The latest conversations whose last turn can still be rated."""
        latest = reversed((await self._open_turn_log()).store.by_activity)
        rateable = (each for each in latest if each.nodes and each.is_open(each.nodes[-1].turn.id))
        return [
            {
                "id": each.id,
                "turn": (turn := each.nodes[-1].turn.id),
                "reward": (rated := each.ratings.get(turn)) and rated.of(each.nodes[-1].turn.role),
                "messages": [
                    MARKER.sub("[image]", as_line(message))[:_MESSAGE_CHARS]
                    for message in each.nodes[-1].messages()[-_LAST_MESSAGES:]
                ],
            }
            for each in islice(rateable, _CONVERSATIONS)
        ]

    async def rate(self, body: RatingBody) -> dict[str, str]:
        return await rate(await self._open_turn_log(), ADMIN, body)

    def _follower(self) -> LogFollower:
        """Starts reading at the first call. After a failure it raises once, and starts anew."""
        if self._reading and (task := self._reading[1]).done():
            self._reading[0].index.close()
            self._reading = None
            task.result()
        if self._reading is None:
            follower = LogFollower(self.run.log)
            self._reading = follower, asyncio.create_task(follower.run())
        return self._reading[0]

    async def _open_turn_log(self) -> TurnLog:
        if not (self.run.recipe.online and (settings := self.run.recipe.gateway)):
            raise InputError("only an online run has conversations to rate")
        async with self._opening:
            if self._turn_log is None:
                opened = KafkaTurnLog.open(self.run.log, settings)
                self._turn_log = await self._stack.enter_async_context(opened)
        await self._turn_log.sync()
        return self._turn_log


async def flow_of(run: AttachedRun) -> dict[str, Any]:
    """Each stage's state, backlog and rate. A run that is over shows its last minute's rates."""
    health = await health_of(run)
    status, steps = summary(health, run.recipe), health.steps
    is_over = health.stop or not any(health.processes.values())
    until = steps[-1].time if is_over and steps else time.time()
    first = steps[0] if steps and steps[0].version == 1 else None
    age = until - first.time + first.metrics.get("seconds", 0) if first else _WINDOW_SECONDS
    window = min(max(age, 1), _WINDOW_SECONDS)
    for role, stage in status["roles"].items():
        stage["backlog_unit"] = ROLES[role].backlog
        if writes := ROLES[role].writes:
            topic, stage["rate_unit"] = Topic(writes[0]), writes[1]
            firsts = await run.log.offsets_at(topic, until - window)
            ends = await run.log.offsets_at(topic, until)
            stage["rate"] = sum(ends[p] - firsts[p] for p in ends) * 60 / window
        elif role == "trainer" and (seconds := sum(e.metrics.get("seconds", 0) for e in steps)):
            stage |= {"rate": 60 * len(steps) / seconds, "rate_unit": "steps"}
    return status | {"slowest": diagnose(health, run.recipe).role}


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
