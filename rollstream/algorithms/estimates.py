"""Means over an evaluation's rows, with 95% intervals for the luck of which rows those were."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rollstream.schemas.records import Estimate

_Z = 1.959964
_RESAMPLES = 2000


def share(values: ArrayLike) -> Estimate:
    """Wilson's interval, for values from 0 to 1. It keeps a width when all of them are equal."""
    count, mean = np.size(values), float(np.mean(np.asarray(values, np.float64)))
    centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    low, high = max(centre - half, 0), min(centre + half, 1)
    return Estimate(mean=mean, low=min(low, mean), high=max(high, mean))


def mean(sums: ArrayLike, counts: ArrayLike = 1) -> Estimate:
    """The sum of `sums` over that of `counts`, with a seeded bootstrap over rows."""
    tops = np.asarray(sums, np.float64)
    bottoms = np.broadcast_to(np.asarray(counts, np.float64), tops.shape)
    random = np.random.default_rng(0)
    draws = (random.integers(len(tops), size=len(tops)) for _ in range(_RESAMPLES))
    means = [tops[rows].sum() / bottoms[rows].sum() for rows in draws]
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return Estimate(mean=float(tops.sum() / bottoms.sum()), low=low, high=high)


def mean_reward(rewards: Sequence[Sequence[float]]) -> Estimate:
    table = np.asarray(rewards, np.float64)
    return (share if np.isin(table, (0, 1)).all() else mean)(table.mean(1))


def reward_estimates(
    rewards: Sequence[Sequence[float]], passes_at: float, *, every_k: bool = False
) -> dict[str, Estimate]:
    """The mean reward, pass@k and pass^k, from equally many rewards for each task.

    pass@k is the chance that one of k attempts passes, and pass^k that all of them do. k runs
    through the powers of 2, and with `every_k` also from 1 to 8, as τ²-bench's does.
    """
    table = np.asarray(rewards, np.float64)
    samples, passed = table.shape[1], (table >= passes_at).sum(1).tolist()
    found = {"reward": mean_reward(rewards)}
    sizes = {2**power for power in range(samples.bit_length())} | {samples}
    for k in sorted(sizes.union(range(1, min(samples, 8) + 1) if every_k else ())):
        ways = math.comb(samples, k)
        found[f"pass@{k}"] = share([1 - math.comb(samples - c, k) / ways for c in passed])
        if k > 1 or every_k:
            found[f"pass^{k}"] = share([math.comb(c, k) / ways for c in passed])
    return found


def paired_difference(before: ArrayLike, after: ArrayLike, weights: ArrayLike = 1) -> Estimate:
    """The weighted mean of `after - before` over the same rows, with Student's interval.

    Where rewards take few values, most rows do not change, and that interval is too narrow: with
    no change it has no width. So two rows are added, which go up and down by the widest gap between
    two values. For rewards of 0 and 1 this is Bonett and Price's interval.
    """
    was, now = np.asarray(before, np.float64), np.asarray(after, np.float64)
    shares = np.broadcast_to(np.asarray(weights, np.float64), was.shape)
    changes = now - was
    mean = float(np.average(changes, weights=shares))
    # Each row's pull on a ratio of sums, which with equal weights is its own change.
    pulls = mean + (changes - mean) * shares / shares.mean()
    if len(np.unique(changes.round(9))) <= max(3, len(changes) // 2):
        values = np.unique(np.round([was, now], 9))
        step = float(np.diff(values).max(initial=0) or abs(values[0]) or 1)
        pulls = np.append(pulls, [step, -step])
        quantile = _Z if len(values) <= 2 else _student(len(pulls) - 1)
        half = quantile * pulls.std() / math.sqrt(len(pulls))
    else:
        half = _student(len(pulls) - 1) * pulls.std(ddof=1) / math.sqrt(len(pulls))
    low, high = float(pulls.mean() - half), float(pulls.mean() + half)
    if np.all((was >= 0) & (was <= 1) & (now >= 0) & (now <= 1)):
        low, high = max(low, -1), min(high, 1)
    return Estimate(mean=mean, low=min(low, mean), high=max(high, mean))


def _student(freedom: int) -> float:
    """The 97.5% quantile of Student's t by Fisher's expansion, within 1% from 3 degrees on."""
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
