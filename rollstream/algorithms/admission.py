"""Whether rollouts may be trained on at all. Every stage asks the same questions."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

import numpy as np

from rollstream.schemas.errors import BadRecord
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Group, Sample, Segment, Trajectory, sampled_logprobs
from rollstream.schemas.token_sets import holds, set_bits

# A trajectory goes through the model in one pass, whose memory grows with all its tokens.
MAX_BRANCHED_TOKENS = 32_768
# Rounding can leave a certain token's log-prob a little above 0: by one step of bfloat16 at most.
MAX_LOGPROB = 2**-7
SAME_WINNER = "the same side won every game"
"""Begins the detail of a `no_signal` drop of self-play."""
NO_SIGNAL_ADVICE = (
    "The model must sometimes do better and sometimes worse on a task: "
    "look at its replies and rewards with `rollstream try` or `rollstream tail`"
)

_LISTED = 4
_ADVICE = {
    "no_signal": NO_SIGNAL_ADVICE,
    "stale": "Raise staleness.max_lag",
    "all_masked": "Sampler and trainer disagree: widen the bounds of rejection_sampling",
    "expired": "Raise rollout.deadline, or see whether the producers are alive",
    "agent_error": "`rollstream try` runs the agent, and shows how it fails",
    "abandoned": "An agent must set a reward and end its session, within agent.idle_timeout",
    "nothing_sampled": "`rollstream try` shows which turns would be trained",
}


class ScoredGroup(Protocol):
    """A group, a sample, or the outline of one."""

    @property
    def group(self) -> str: ...
    @property
    def versions(self) -> list[int]: ...
    @property
    def mean_reward(self) -> float: ...


def misfit(
    trajectories: Sequence[Trajectory], vocab_size: int, context_length: int
) -> BadRecord | None:
    """Why the model cannot take these tokens, if it cannot."""
    if not trajectories:
        return None
    segments = [segment for trajectory in trajectories for segment in trajectory.segments]
    tokens = np.concatenate([segment.tokens for segment in segments])
    for token in (int(tokens.min()), int(tokens.max())):
        if not 0 <= token < vocab_size:
            detail = f"token id {token} is outside the vocabulary of {vocab_size:,}"
            return BadRecord("out_of_vocabulary", detail)
    for trajectory in trajectories:
        if (depth := trajectory.depth()) > context_length:
            detail = f"{depth:,} tokens do not fit the model's context of {context_length:,}"
            return BadRecord("too_long", detail)
        if trajectory.token_count > (limit := branch_limit(context_length)):
            detail = f"its branches hold {trajectory.token_count:,} tokens, over {limit:,}"
            return BadRecord("too_long", detail)
    if fault := next(filter(None, map(_fault_in_sets, segments)), None):
        return BadRecord("bad_token_set", fault)
    if ((logprobs := sampled_logprobs(trajectories)) > MAX_LOGPROB).any():
        detail = (
            f"a log-prob of {np.nanmax(logprobs):g} is above 0: send the logarithms of "
            "probabilities, not probabilities, logits or losses"
        )
        return BadRecord("bad_logprob", detail)
    return None


def _fault_in_sets(segment: Segment) -> str | None:
    if segment.allowed is None:
        return None
    try:
        for token, allowed in zip(segment.tokens.tolist(), segment.allowed, strict=True):
            if not holds(set_bits(allowed), token):
                return f"token id {token} is not in its own allowed set"
    except ValueError as error:
        return f"an allowed set cannot be read: {error}"
    return None


def untrainable(group: Group | Sample, recipe: Recipe) -> BadRecord | None:
    """Why the recipe's objective cannot use this group, if it cannot."""
    if recipe.on_pairs and not len(group.rewards) == len(set(group.rewards)) == 2:
        return BadRecord("no_pair", f"{recipe.algorithm} needs two rollouts with unequal rewards")
    if not recipe.model.images and any(s.images for t in group.trajectories for s in t.segments):
        return BadRecord("bad_image", "it has images, and model.images is not set")
    for field in recipe.frozen_in_masker if isinstance(group, Sample) else ():
        if getattr(group, field) is None:
            return BadRecord("unscored", f"it passed the masker before the recipe needed {field}")
    return None


def branch_limit(context_length: int) -> int:
    """The most tokens in all branches of a trajectory together."""
    return max(context_length, MAX_BRANCHED_TOKENS)


def lag_of(group: ScoredGroup, version: int) -> int:
    """Versions since the group's oldest sampled token."""
    return version - group.versions[0]


def version_drop(group: ScoredGroup, version: int, max_lag: int, stage: str) -> Drop | None:
    """Drops a group that is too old for `version`, or claims a version that does not exist."""
    if (claimed := group.versions[-1]) > version:
        detail = f"it claims version {claimed}, and the newest is {version}"
        return group_drop(group, stage, "unknown_version", detail)
    if (lag := lag_of(group, version)) > max_lag:
        return group_drop(group, stage, "stale", f"its lag of {lag} is over max_lag {max_lag}")
    return None


def group_drop(group: ScoredGroup, stage: str, reason: str, detail: str) -> Drop:
    reward = group.mean_reward
    return Drop(group=group.group, stage=stage, reason=reason, detail=detail, reward=reward)


def explain_streak(drops: Sequence[Drop], count: int | None = None) -> str:
    """Describes all of these drops. They may be only the last of `count` in a row."""
    reasons = Counter(drop.reason for drop in drops).most_common(_LISTED)
    reason = reasons[0][0]
    listed = reason if len(reasons) == 1 else ", ".join(f"{n} {each}" for each, n in reasons)
    alike = [drop for drop in drops if drop.reason == reason]
    ((cause, times),) = Counter(drop.detail for drop in reversed(alike)).most_common(1)
    if reason == "no_signal" and times < len(alike):
        cause = f"within each, all rollouts got the same reward: {describe_rewards(alike)}"
    elif reason == "no_signal":
        cause += f", in each of {times:,} groups"
    elif times < len(drops):
        cause = f"in {times:,} of them, {cause}" if times > 1 else f"in one of them, {cause}"
    advice = f". {_ADVICE[reason]}" if reason in _ADVICE else ""
    return f"{count or len(drops)} groups were dropped in a row ({listed}): {cause}{advice}"


def describe_rewards(drops: Sequence[Drop]) -> str:
    """These groups' rewards, such as `0.1 in 48 groups and 1.1 in 16, 0.35 on average`."""
    rewards = [drop.reward or 0.0 for drop in drops]
    counts, mean = Counter(f"{each:.3g}" for each in rewards), f"{fmean(rewards):.3g} on average"
    if len(counts) > _LISTED:
        return f"from {min(rewards):.3g} to {max(rewards):.3g}, {mean}"
    (first, times), *others = counts.most_common()
    parts = [f"{first} in {times:,} groups", *(f"{each} in {n:,}" for each, n in others)]
    return f"{', '.join(parts[:-1])} and {parts[-1]}, {mean}" if others else parts[0]


def cause_and_remedy(drop: Drop) -> str:
    return f"{drop.detail}. {_ADVICE[drop.reason]}" if drop.reason in _ADVICE else drop.detail
