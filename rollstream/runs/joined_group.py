"""Which of a group's records count, and with what reward, from a few numbers for each.

The rules are the grouper's, and a property test holds the two together.
"""

import json
from collections.abc import Container, Iterable
from typing import NamedTuple

from rollstream.algorithms.advantages import length_penalty
from rollstream.algorithms.roles import has_roles, role_means
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Span
from rollstream.schemas.rollouts import MAX_REWARD, Expiry, Failure, Reward, Trajectory


class Noted(NamedTuple):
    """What is kept of one record of `trajectories`."""

    first: int
    last: int
    time: float
    type: str
    rollout: str = ""
    slot: int | None = None
    size: int | None = None
    reward: float | None = None
    version: int | None = None
    last_version: int | None = None
    sampled: int = 0
    tokens: int = 0
    cut: bool = False
    unscored: bool = False
    least: float | None = None
    """The lowest reward that it states for a turn or a role."""
    penalty: float = 0.0
    roles: str | None = None
    """As JSON, each role's reward if the rollout's is 0, and if it is 1."""


class JoinedRollout(NamedTuple):
    attempt: Noted
    """Its trajectory or its failure."""
    score: Noted | None
    """The record that has its reward."""
    reward: float | None

    @property
    def failed(self) -> bool:
        return self.attempt.type == "failure"

    def role_rewards(self) -> dict[str, float]:
        if self.reward is None or self.attempt.roles is None:
            return {}
        ends = json.loads(self.attempt.roles).items()
        return {role: low + (high - low) * self.reward for role, (low, high) in ends}


class JoinedGroup(NamedTuple):
    rollouts: list[JoinedRollout]
    """Those that fill a slot, and those that still wait for a reward."""
    size: int | None
    closed: bool


def note(record: Trajectory | Reward | Failure | Expiry, span: Span, recipe: Recipe) -> Noted:
    place = span.first, span.last, record.time, record.type
    if isinstance(record, Expiry):
        return Noted(*place)
    if isinstance(record, Reward):
        return Noted(*place, record.rollout, reward=record.reward)
    if isinstance(record, Failure):
        return Noted(*place, record.rollout, record.slot, record.group_size)
    versions, sampled = record.versions, record.sampled_count
    stated = [s.turn_return for s in record.segments if s.sampled and s.turn_return is not None]
    return Noted(
        *place,
        record.rollout,
        record.slot,
        record.group_size,
        record.reward,
        version=min(versions, default=None),
        last_version=max(versions, default=None),
        sampled=sampled,
        tokens=record.token_count,
        cut=record.finish == "length",
        unscored=bool(record.unscored),
        least=min([*stated, *(record.role_rewards or {}).values()], default=None),
        penalty=length_penalty(sampled, recipe),
        roles=_roles(record) if record.role_rewards or has_roles([record]) else None,
    )


def _roles(trajectory: Trajectory) -> str:
    def means_at(reward: float) -> dict[str, float]:
        own: dict[str, object] = {"reward": reward}
        if trajectory.unscored:
            own["role_rewards"] = dict.fromkeys(trajectory.role_rewards or (), reward)
        return role_means([trajectory.model_copy(update=own)])

    # The reward may come later, and a role's is linear in it.
    low, high = means_at(0.0), means_at(1.0)
    return json.dumps({role: (low[role], high[role]) for role in low})


def join(records: Iterable[Noted], rejected: Container[int]) -> JoinedGroup:
    """Goes through the records in the log's order, less those at the `rejected` offsets."""
    attempts: dict[str, Noted] = {}
    scores: dict[str, Noted] = {}
    slots: dict[int | str, Noted] = {}
    size, closed = None, False
    for record in records:
        if record.first in rejected:
            continue
        if closed := record.type == "expiry":
            break
        if record.type != "reward":
            if record.rollout in attempts or record.slot in slots:
                continue
            attempts[record.rollout], size = record, size or record.size
        if record.reward is not None:
            scores.setdefault(record.rollout, record)
        attempt = attempts.get(record.rollout)
        if attempt and (attempt.type == "failure" or attempt.rollout in scores):
            slots.setdefault(_slot_of(attempt), attempt)
        if closed := len(slots) == size:
            break

    rollouts = []
    for attempt in attempts.values():
        if slots.get(_slot_of(attempt), attempt) is attempt:
            score = None if attempt.type == "failure" else scores.get(attempt.rollout)
            rollouts.append(JoinedRollout(attempt, score, score.reward if score else None))
    return JoinedGroup(_with_lowest_rewards(rollouts), size, closed)


def _slot_of(attempt: Noted) -> int | str:
    return attempt.rollout if attempt.slot is None else attempt.slot


def _with_lowest_rewards(rollouts: list[JoinedRollout]) -> list[JoinedRollout]:
    if not any(each.attempt.unscored for each in rollouts):
        return rollouts
    earned = [
        value + each.attempt.penalty
        for each in rollouts
        if each.score and not each.attempt.unscored
        for value in (each.reward, each.attempt.least)
        if value is not None
    ]
    lowest = max(-MAX_REWARD, min([0.0, *earned]))
    return [e._replace(reward=lowest) if e.score and e.attempt.unscored else e for e in rollouts]
