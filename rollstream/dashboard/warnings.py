"""Signs that a run is going wrong, each in plain words and with the setting to change."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median

from rollstream.dashboard.curves import Curves
from rollstream.dashboard.index import Index, RolloutSummary
from rollstream.schemas.recipe import Recipe

_RECENT_ROLLOUTS, _RECENT_GROUPS, _ENOUGH_GROUPS = 4096, 64, 24
_BY_AGE = ("stale", "expired", "all_masked")


def warnings_for(recipe: Recipe, curves: Curves, index: Index) -> dict[str, str]:
    if recipe.offline:
        return {}
    count = max(_RECENT_ROLLOUTS, _RECENT_GROUPS * recipe.rollout.group_size)
    rollouts, by_group = index.recent(count), defaultdict(list)
    for rollout in rollouts:
        by_group[rollout.group].append(rollout)
    found = {
        "entropy": _entropy_collapse(curves, recipe),
        "disagreement": _disagreement(curves.recent_steps),
    }
    if len(groups := list(by_group.values())[:_RECENT_GROUPS]) >= _ENOUGH_GROUPS:
        found["no_signal"] = _no_signal(groups, recipe, curves.has_roles)
        found["long_dropped"] = _long_ones_dropped(rollouts)
        found["cut"] = _cut_replies([each for group in groups for each in group], recipe)
    return {name: text for name, text in found.items() if text}


def _entropy_collapse(curves: Curves, recipe: Recipe) -> str | None:
    # A model that has solved its task is rightly sure of itself.
    entropy, reward = curves.means("entropy"), curves.means("reward")
    if len(entropy) < 5 or not reward or _is_solved(fmean(reward[-3:]), recipe):
        return None
    if (now := fmean(entropy[-3:])) >= min(0.1, 0.2 * (highest := max(entropy))):
        return None
    return (
        f"Entropy has fallen from {highest:.2f} to {now:.2f} while the reward is at "
        f"{fmean(reward[-3:]):.2f}, so the model has stopped exploring. Lower train.lr, or set "
        "loss.entropy_bonus."
    )


def _disagreement(steps: Sequence[dict[str, float]]) -> str | None:
    fresh = [each.get("logprob_gap_mean", 0) for each in steps if each.get("lag_max") == 0]
    if fresh and (gap := fmean(fresh)) > 0.1:
        return (
            f"Sampler and trainer disagree: with the same weights, their log-probs are {gap:.2f} "
            "apart. See that the engine has the same model and records log-probs after the "
            "temperature, or set model.dtype=float32."
        )
    if len(steps) >= 3 and (masked := fmean(s.get("masked_share", 0) for s in steps)) > 0.2:
        return (
            f"Sampler and trainer disagree so much that {masked:.0%} of the tokens are masked. "
            "Lower train.lr or staleness.run_ahead, or widen the bounds of rejection_sampling."
        )
    return None


def _no_signal(groups: list[list[RolloutSummary]], recipe: Recipe, has_roles: bool) -> str | None:
    rewards = ([each.reward for each in group if each.reward is not None] for group in groups)
    stuck = sum(len(own) > len(set(own)) == 1 and not _is_solved(own[0], recipe) for own in rewards)
    if has_roles:  # in a zero-sum game all totals are equal, so only the grouper can tell
        stuck = sum(group[0].outcome == "no_signal" for group in groups)
    if stuck <= 0.7 * len(groups) or not recipe.advantage.group_relative:
        return None
    return (
        f"In {stuck} of the last {len(groups)} groups every rollout got the same reward, below "
        "reward.solved_at, so they teach nothing. Raise rollout.group_size, give partial credit, "
        "or begin with easier tasks."
    )


def _long_ones_dropped(rollouts: list[RolloutSummary]) -> str | None:
    middle = median(each.tokens for each in rollouts)
    # Ties at the median go to whichever side leaves both with some.
    edge = middle + (0.5 if middle < max(each.tokens for each in rollouts) else -0.5)
    long = [each.outcome in _BY_AGE for each in rollouts if each.tokens > edge]
    short = [each.outcome in _BY_AGE for each in rollouts if each.tokens <= edge]
    if not short or sum(long) < 8 or fmean(long) < 2 * fmean(short) + 0.1:
        return None
    return (
        f"{fmean(long):.0%} of the longer rollouts are dropped as stale, expired or masked, and "
        f"{fmean(short):.0%} of the shorter ones, so training favours short replies. Raise "
        "staleness.max_lag or rollout.deadline."
    )


def _cut_replies(rollouts: list[RolloutSummary], recipe: Recipe) -> str | None:
    # A reply that has its reward by the time it is cut has lost nothing.
    cut = [each.reward or 0 for each in rollouts if each.cut]
    if len(cut) < 0.3 * len(rollouts) or fmean(cut) > 0.05 * recipe.reward.solved_at:
        return None
    return (
        f"{len(cut) / len(rollouts):.0%} of the replies are cut at the length limit, and earn "
        f"{fmean(cut):.2f} on average. Raise rollout.max_new_tokens, which is "
        f"{recipe.rollout.max_new_tokens:,}."
    )


def _is_solved(reward: float, recipe: Recipe) -> bool:
    return reward >= recipe.reward.solved_at - 0.2 * abs(recipe.reward.solved_at)
