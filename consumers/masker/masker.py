"""The masker: drops stale groups, and marks the tokens that the newest weights disown.

It also adds the log-probs of frozen models, so that the trainer holds none of them.
It filters first so that broken groups never take a place in a batch and masks show on the log.
A sample ages while it waits, so the trainer checks both again. That is why spot checks are enough.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.admission import group_drop, misfit, untrainable, version_drop
from rollstream.algorithms.masks import reject
from rollstream.consumers.closed import ClosedGroups, Mark
from rollstream.consumers.cursor import Output
from rollstream.consumers.faust.stage import run_stage
from rollstream.consumers.masker.scoring import FrozenModels, ServedPolicy
from rollstream.consumers.masker.spot_checks import SpotChecks
from rollstream.consumers.poison_pills import PoisonPillHandler
from rollstream.engines.follower import Follower
from rollstream.engines.remote import open_servers
from rollstream.images.vision import Vision, vision_for
from rollstream.log.attempts import Attempts
from rollstream.log.parts import Entry
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.algorithm import RejectionSampling
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Group, Sample, sampled_logprobs
from rollstream.text.model_files import ModelFacts, fetch_model, read_facts

STAGE = "masker"
_ANSWER_SECONDS = 0.1


class ScoringPolicy(Protocol):
    rounding: float
    """The mean gap to the sampler's log-probs that rounding may explain."""

    async def score_group(
        self, group: Group, follower: Follower
    ) -> tuple[NDArray[np.float32], int] | None:
        """Log-probs and the one version that gave them, unless it cannot score this group."""


async def run_masker(recipe: Recipe, log: RunLog) -> None:
    paths = (recipe.model.path, *recipe.frozen_paths.values())
    own, *others = (read_facts(fetch_model(path, weights=False)) for path in paths)
    facts = replace(own, context_length=min(each.context_length for each in (own, *others)))
    policy: ScoringPolicy | None = None
    frozen, notices = None, []
    notify = partial(log.report, STAGE, "notice")
    holds_policy = recipe.masker_holds_policy
    async with AsyncExitStack() as stack:
        if holds_policy:
            # Only a masker that holds a model pays for torch.
            from rollstream.consumers.masker.local_policy import LocalPolicy

            policy = local = await asyncio.to_thread(LocalPolicy, recipe)
            notices += [local.notice] if local.notice else []
        elif recipe.masker_scores:
            engine = await stack.enter_async_context(open_servers(recipe, facts, log))
            policy = ServedPolicy(recipe, engine.router, notify, engine.images)
        if recipe.frozen_in_masker:
            frozen = await asyncio.to_thread(FrozenModels, recipe)
            notices += await frozen.check()
        for notice in dict.fromkeys(notices):
            await notify(notice)
        follower = await stack.enter_async_context(Follower.open(log, recipe, files=holds_policy))
        vision = None
        if recipe.masker_models:  # or else the trainer looks at the images
            folder = fetch_model(recipe.model.path, weights=False)
            vision = await asyncio.to_thread(vision_for, recipe, folder)
        logic = partial(
            Masker, recipe, facts, follower, policy, frozen=frozen, notify=notify, vision=vision
        )
        handler = partial(PoisonPillHandler, Attempts(recipe, log, STAGE), logic)
        await run_stage(log, STAGE, handler, slow=bool(policy or frozen))


def apply_masks(
    group: Group,
    scored: NDArray[np.float32] | None,
    version: int,
    settings: RejectionSampling | None,
) -> Sample | Drop:
    behaviour = sampled_logprobs(group.trajectories)
    lengths = [trajectory.sampled_count for trajectory in group.trajectories]
    if scored is None:
        keep = np.isfinite(behaviour)
    else:
        keep = reject(scored, behaviour, lengths, settings).keep
    keep = keep & np.repeat([not trajectory.masked for trajectory in group.trajectories], lengths)
    if not keep.any():
        return group_drop(group, STAGE, "all_masked", f"all {len(keep)} tokens were rejected")
    return Sample(
        group=group.group,
        floor=group.floor,
        trajectories=group.trajectories,
        advantages=group.advantages,
        keep=keep,
        scored_logprobs=scored,
        scored_version=None if scored is None else version,
    )


@dataclass
class Masker:
    name, tries = STAGE, 2

    recipe: Recipe
    facts: ModelFacts
    follower: Follower
    policy: ScoringPolicy | None
    closed: ClosedGroups
    frozen: FrozenModels | None = None
    notify: Callable[[str], Awaitable[None]] | None = None
    vision: Vision | None = None

    def __post_init__(self) -> None:
        self._asked = 0.0
        self._spot_checks = None
        if self.policy and self.recipe.masker.spot_check:
            rescores = self.recipe.loss.recomputes_prox
            self._spot_checks = SpotChecks(self.policy.rounding, trainer_rescores=rescores)

    async def handle(self, entry: Entry) -> list[Output]:
        group = entry.record
        if not isinstance(group, Group):
            return [(Topic.DROPS, entry.rejection(STAGE, entry.fault()))]
        if group.group in self.closed:
            return []
        verdict = await self._judge(group, entry.time)
        self.closed.raise_floor(group.floor)
        self.closed.close(group.group, Mark(offset=entry.span.last))
        return [(Topic.SAMPLES if isinstance(verdict, Sample) else Topic.DROPS, verdict)]

    def first_open_offset(self) -> None:
        """None: a group is closed by its only record."""

    def abandon(self, group: str) -> None:
        """Does nothing, since it holds nothing of a group."""

    def due(self, now: float) -> list[Output]:
        return []

    async def _judge(self, group: Group, written: float) -> Sample | Drop:
        fault = misfit(group.trajectories, self.facts.vocab_size, self.facts.context_length)
        if self.vision and not fault:
            fault = await asyncio.to_thread(self.vision.misfit, group.trajectories)
        if fault := fault or untrainable(group, self.recipe):
            return group_drop(group, STAGE, fault.reason, str(fault))
        follower = self.follower
        # Groups that were all waiting when the broker was last asked share its answer.
        is_recent = written < self._asked < time.time() < self._asked + _ANSWER_SECONDS
        if not is_recent or group.versions[-1] > follower.newest:
            self._asked = time.time()
            await follower.catch_up()
        if drop := version_drop(group, follower.newest, self.recipe.lag_limit, STAGE):
            return drop
        scored, version = await self._score(group) or (None, 0)
        verdict = apply_masks(group, scored, version, self.recipe.rejection_sampling)
        if self._spot_checks and scored is not None and isinstance(verdict, Drop):
            self._spot_checks.note_wholly_masked()
        if self.frozen and isinstance(verdict, Sample):
            return await self.frozen.add_logprobs(verdict)
        return verdict

    async def _score(self, group: Group) -> tuple[NDArray[np.float32], int] | None:
        follower, checks = self.follower, self._spot_checks
        if self.policy is None or (checks and checks.spares(group, follower.newest)):
            return None
        scored = await self.policy.score_group(group, follower)
        if scored and checks and (notice := checks.compare(group, *scored)) and self.notify:
            await self.notify(notice)
        return scored
