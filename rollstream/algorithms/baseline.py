"""The running baseline of lone rollouts: a mean and a variance that no one rating or rater steers.

It keeps the latest ratings. Their *usual range* is what several raters agree on. A rating far
outside of it is left out, and one that is near is pulled in. A real change of level or scale
becomes the usual range once it has over a tenth of the weight.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from rollstream.algorithms.arrays import Numbers
from rollstream.schemas.records import Baseline, LoneReward

MAX_WINDOW = 1024
MAX_DEVIATIONS = 5.0
"""No lone rollout is further from the baseline than this."""

_TAIL = 0.1
_FAR, _NEAR = 4.0, 0.25  # in widths of the usual range
_WINDOWS_KEPT = 16
_OWN_RATINGS = 4


def updated_baseline(
    baseline: Baseline | None, ratings: Iterable[tuple[float, str | None]], window: int
) -> Baseline | None:
    """Adds shaped rewards, each with its rater. A rating without one is its own rater."""
    if not (new := list(ratings)):
        return baseline
    window, recent = min(window, MAX_WINDOW), _recent(baseline)
    for value, rater in new:
        number = recent[-1].number + 1 if recent else 0
        recent = _pushed(recent, LoneReward(number=number, value=value, rater=_tag(rater)), window)
    values = np.array([each.value for each in recent])
    raters = np.array([-1 - i if e.rater is None else e.rater for i, e in enumerate(recent)])
    values, weights = _without_outliers(values, raters, _weights(raters, window))
    first = values[weights.argmax()]  # keeps equal ratings exact
    mean = first + np.average(values - first, weights=weights)
    variance = np.average((values - mean) ** 2, weights=weights)
    return Baseline(
        weight=float(len(recent)), mean=float(mean), variance=float(variance), recent=recent
    )


def baseline_for(baseline: Baseline, rater: str | None) -> Baseline:
    """The baseline, or the rater's own if their ratings differ and would all score one sign."""
    tag = _tag(rater)
    own = [each.value for each in baseline.recent or () if tag is not None and each.rater == tag]
    if len(own) < _OWN_RATINGS or len(set(own)) == 1 or min(own) < baseline.mean < max(own):
        return baseline
    return updated_baseline(None, [(value, None) for value in own], len(own)) or baseline


def within_reach(values: Numbers, mean: Numbers, variance: Numbers) -> Numbers:
    """Bounds a score that is not divided by the deviation, which may be 0 or next to it."""
    reach = MAX_DEVIATIONS * np.maximum(np.sqrt(variance), 1)
    return np.clip(values, mean - reach, mean + reach)


def _tag(rater: str | None) -> int | None:
    """A hash that tells the few raters of a window apart, and is too short to identify one."""
    return None if rater is None else xxhash.xxh32_intdigest(rater.encode()) % 2**16


def _recent(baseline: Baseline | None) -> list[LoneReward]:
    """Its ratings. One that was stored as moments alone counts as four with those moments."""
    if baseline is None or not baseline.weight:
        return []
    if baseline.recent is not None:
        return baseline.recent
    values = [baseline.mean + sign * baseline.variance**0.5 for sign in (-1, 1, -1, 1)]
    return [LoneReward(number=number, value=value) for number, value in enumerate(values)]


def _pushed(recent: Sequence[LoneReward], new: LoneReward, window: int) -> list[LoneReward]:
    """Adds a rating to the window.

    A rater who has half of the window replaces only own ratings, until the rest is very old.
    """
    kept = [each for each in recent if each.number > new.number - _WINDOWS_KEPT * window]
    if len(kept) >= window:
        own = [
            i for i, each in enumerate(kept) if new.rater is not None and each.rater == new.rater
        ]
        del kept[own[0] if 2 * len(own) >= window else 0]
    return [*kept, new][-window:]


def _weights(raters: NDArray[np.int64], window: int) -> Numbers:
    """A rater's ratings weigh a sixteenth of the window in all, or more while others are few."""
    _, rater, counts = np.unique(raters, return_inverse=True, return_counts=True)
    cap = np.maximum(max(window / 16, 1), window / 4 - (len(raters) - counts))
    return np.asarray(np.minimum(1, cap / counts)[rater], np.float64)


def _without_outliers(
    values: Numbers, raters: NDArray[np.int64], weights: Numbers
) -> tuple[Numbers, Numbers]:
    low, high = _usual_range(values, raters, weights)
    width = high - low or max(abs(high), 1.0)
    is_near = (low - _FAR * width <= values) & (values <= high + _FAR * width)
    # A rater's ratings above the range weigh as one, and so do those below.
    outside = np.sign(values - np.clip(values, low, high))
    sides = list(zip(raters.tolist(), outside.tolist(), strict=True))
    counts = Counter(sides)
    shares = [1 / counts[side] if side[1] else 1 for side in sides]
    reach = _NEAR * width
    if low == high:  # then as far as two raters go, or one on both sides
        furthest = dict.fromkeys(sides, 0.0)
        for side, distance in zip(sides, abs(values - low) * is_near, strict=True):
            furthest[side] = max(furthest[side], distance)
        reach = [0.0, *sorted(furthest.values())][-2] or np.inf
    return np.clip(values, low - reach, high + reach), np.minimum(weights, shares) * is_near


def _usual_range(
    values: Numbers, raters: NDArray[np.int64], weights: Numbers
) -> tuple[float, float]:
    """The range without its tails, whichever one rater of at most half the weight is left out."""
    if len(values) <= 2:
        return (float(values[abs(values).argmin()]),) * 2
    order = values.argsort()
    values, raters, weights = values[order], raters[order], weights[order]
    without = weights * (raters != np.unique(raters)[:, None])
    rows = np.vstack([weights, without[without.sum(1) >= weights.sum() / 2 - 1e-9]])
    tails = _TAIL * rows.sum(1, keepdims=True)
    # A tail is at least one rating, however few there are.
    tails[0] = max(tails[0, 0], min(weights.max(), weights.sum() / 3) + 1e-9)
    lows = values[(rows.cumsum(1) > tails).argmax(1)]
    highs = values[::-1][(rows[:, ::-1].cumsum(1) > tails).argmax(1)]
    if lows.max() <= highs.min():
        return float(lows.max()), float(highs.min())
    # Two raters of equal weight have nothing in common: the one with the smaller numbers counts.
    modest = np.maximum(abs(lows), abs(highs)).argmin()
    return float(lows[modest]), float(highs[modest])
