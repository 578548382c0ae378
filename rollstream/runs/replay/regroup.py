"""A run's logged rollouts, put through a fork's reward, grouper and masks in their old order."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple, Self

from rollstream.algorithms.admission import explain_streak, group_drop, misfit
from rollstream.consumers.grouper.group import STAGE, OpenGroup, close_group
from rollstream.consumers.masker.masker import apply_masks
from rollstream.consumers.masker.scoring import FrozenModels
from rollstream.data import prompt_messages
from rollstream.images.vision import vision_for
from rollstream.log.history import History
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.rewards.interface import RewardFailed
from rollstream.producers.rewards.runners import RecipeReward, open_reward
from rollstream.schemas.base import MAX_DETAIL_CHARS, GroupRecord
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop, Span, Ticket
from rollstream.schemas.rollouts import Failure, Group, Reward, Sample, Trajectory
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer.queue import Queued


class _Logged(NamedTuple):
    name: str
    ticket: Ticket | None
    trajectories: list[Trajectory]
    sample: Sample | None
    """Unset for a group that the parent dropped."""


class Regrouper:
    """Does the work of the grouper and the masker for a fork, on its parent's rollouts."""

    def __init__(self, history: History, recipe: Recipe, reward: RecipeReward | None) -> None:
        self._history = history
        self._recipe = recipe
        self._reward = reward
        model = fetch_model(recipe.model.path, weights=False)
        self._facts = read_facts(model)
        self._chat = Chat(model, recipe.model) if reward else None
        self._vision = vision_for(recipe, model)
        self._frozen = FrozenModels(recipe)
        self._last_drops: deque[Drop] = deque(maxlen=recipe.run.patience)
        self._dropped = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, history: History, recipe: Recipe, rescore: bool) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            reward = await stack.enter_async_context(open_reward(recipe)) if rescore else None
            yield cls(history, recipe, reward)

    async def batches(self, log: RunLog, after: int, parent: Recipe) -> AsyncIterator[list[Queued]]:
        """Yields batches, of which the last may be short. Each group's records go to `log`."""
        batch: list[Queued] = []
        async for logged in self._read(await self._order(after, parent)):
            batch += await self._pass_through(log, logged)
            if len(batch) == self._recipe.train.groups_per_step:
                yield batch
                batch = []
        if batch:
            yield batch

    def why_nothing(self) -> str:
        return f"the fork trained nothing: {explain_streak(self._last_drops, self._dropped)}"

    async def _order(self, after: int, parent: Recipe) -> dict[str, Span | None]:
        """The trained groups with their samples, and among them those worth a second look."""
        events = self._history.after(after)
        timed = [(e.time, *each) for e in events for each in zip(e.groups, e.spans, strict=True)]
        trained = {group for event in self._history.events.values() for group in event.groups}
        reasons = {"no_signal"}
        if parent.rejection_sampling != self._recipe.rejection_sampling:
            reasons.add("all_masked")
        since = self._history.events[after].time if after else 0
        dropped = [
            (drop.time, drop.group, None)
            for drop in await self._history.log.records(Topic.DROPS, Drop)
            if drop.scope == "group"
            and drop.reason in reasons
            and since < drop.time < events[-1].time
            and drop.group not in trained
        ]
        return {group: span for _, group, span in sorted([*timed, *dropped], key=lambda x: x[0])}

    async def _read(self, order: dict[str, Span | None]) -> AsyncIterator[_Logged]:
        """Reads the groups in this order. It holds the records of only one batch at a time."""
        log = self._history.log
        tickets = await _places(log, Topic.TASKS, set(order))
        rollouts = await _places(log, Topic.TRAJECTORIES, {g for g in order if not order[g]})
        names, size = list(order), self._recipe.train.groups_per_step
        for first in range(0, len(names), size):
            chunk = names[first : first + size]
            issued = await log.fetch(Topic.TASKS, Ticket, [s for g in chunk for s in tickets[g]])
            samples = await log.fetch(Topic.SAMPLES, Sample, [s for g in chunk if (s := order[g])])
            loose = await log.fetch(
                Topic.TRAJECTORIES, GroupRecord, [s for g in chunk for s in rollouts[g]]
            )
            for name in chunk:
                ticket = next((each for each in issued if each.group == name), None)
                sample = next((each for each in samples if each.group == name), None)
                own = [record for record in loose if record.group == name]
                if trajectories := sample.trajectories if sample else self._join(own):
                    yield _Logged(name, ticket, trajectories, sample)

    def _join(self, records: list[GroupRecord]) -> list[Trajectory]:
        """Joins rollouts and their rewards, as the parent's grouper did."""
        group = OpenGroup(0, 0)
        facts = self._facts
        for record in records:
            if group.complete or not isinstance(record, Trajectory | Reward | Failure):
                continue
            own = [record] if isinstance(record, Trajectory) else []
            with suppress(BadRecord):
                if not misfit(own, facts.vocab_size, facts.context_length):
                    group.add(record)
        filled = group.slots.values() if group.complete else ()
        return [each for each in filled if isinstance(each, Trajectory) and each.sampled_count]

    async def _pass_through(self, log: RunLog, logged: _Logged) -> list[Queued]:
        if logged.ticket:
            await log.write(Topic.TASKS, logged.ticket)
        group = OpenGroup(0, 0)
        scoring = [self._score(logged, trajectory) for trajectory in logged.trajectories]
        for record in await asyncio.gather(*scoring):
            group.add(record)
            span = await log.write(Topic.TRAJECTORIES, record)
            group.spans[record.rollout] = span
            if isinstance(record, Failure):
                cause = record.model_dump(include={"group", "reason", "detail"})
                await log.write(Topic.DROPS, Drop(scope="rollout", stage=STAGE, span=span, **cause))

        outputs = close_group(logged.name, group, self._recipe)
        verdict = outputs[0][1]
        if isinstance(verdict, Group):
            fault = self._vision and self._vision.misfit(verdict.trajectories)
            if fault:
                verdict = group_drop(verdict, STAGE, fault.reason, str(fault))
            else:
                verdict = self._mask(verdict, logged.sample)
            if isinstance(verdict, Sample):
                verdict = await self._frozen.add_logprobs(verdict)
                if logged.sample:  # lone rollouts move the baseline in the order of their times
                    verdict = verdict.model_copy(update={"time": logged.sample.time})
            outputs.append((Topic.SAMPLES if isinstance(verdict, Sample) else Topic.DROPS, verdict))
        spans = [await log.write(topic, record) for topic, record in outputs]
        if isinstance(verdict, Sample):
            return [Queued(verdict, spans[-1])]
        assert isinstance(verdict, Drop)
        self._last_drops.append(verdict)
        self._dropped += 1
        return []

    async def _score(self, logged: _Logged, trajectory: Trajectory) -> Trajectory | Failure:
        """Scores a rollout anew. One from outside has no task, and so keeps its reward."""
        place = {"group_size": len(logged.trajectories), "slot": None, "floor": 0}
        trajectory = trajectory.model_copy(update=place)
        if not (self._reward and self._chat and logged.ticket):
            return trajectory
        task = logged.ticket.task
        tokens = [token for segment in trajectory.segments[1:] for token in segment.tokens.tolist()]
        prompt = self._chat.decode(trajectory.segments[0].tokens.tolist())
        reply = {"role": "assistant", "content": self._chat.whole_reply(prompt, tokens)}
        try:
            messages = [*prompt_messages(task, self._recipe.data), reply]
            score = await self._reward.score(task, messages)
        except RewardFailed as error:
            identity = trajectory.model_dump(include={"group", "group_size", "rollout"})
            return Failure(**identity, reason=error.reason, detail=str(error)[:MAX_DETAIL_CHARS])
        return trajectory.model_copy(update={"reward": score.total, "reward_parts": score.parts})

    def _mask(self, group: Group, logged: Sample | None) -> Sample | Drop:
        """Masks by the parent's scores, where they fit. The trainer adds its own in any case."""
        fits = logged and len(logged.trajectories) == len(group.trajectories)
        if logged is None or not fits or not self._recipe.masker.score:
            return apply_masks(group, None, 0, self._recipe.rejection_sampling)
        scores, version = logged.scored_logprobs, logged.scored_version or 0
        return apply_masks(group, scores, version, self._recipe.rejection_sampling)


async def _places(log: RunLog, topic: Topic, groups: set[str]) -> dict[str, list[Span]]:
    places: dict[str, list[Span]] = defaultdict(list)
    async for entry in log.scan(topic) if groups else log.scan(topic, {}):
        record = entry.record
        if isinstance(record, GroupRecord) and record.group in groups:
            # A rollout on another partition has a forwarded copy.
            home = log.partition_of(topic, record.group)
            if topic == Topic.TASKS or entry.span.partition == home:
                places[record.group].append(entry.span)
    return places
