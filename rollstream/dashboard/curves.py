"""A run's numbers by version, in memory that does not grow with the run."""

from array import array
from bisect import bisect_left
from collections import Counter, deque

import numpy as np

from rollstream.schemas.records import Drop, Metric
from rollstream.schemas.rollouts import Trajectory

MAX_POINTS = 600
MAX_LINES = 50
"""In one chart. Outside producers choose the names of rewards' parts and of failures."""
_RECENT_STEPS = 8
_UNREPORTED_STEPS = 100
"""A version further ahead of the last step is a producer's mistake."""
_OF_A_STEP = ("loss", "grad_norm", "lag_mean", "masked_share", "logprob_gap_mean", "accuracy")


class Curve:
    """Weighted means. Neighbouring versions are merged once there are too many."""

    def __init__(self) -> None:
        self.width = 1
        self._sums: dict[int, tuple[float, float]] = {}

    def add(self, version: int, value: float, weight: float = 1) -> None:
        self._put(version // self.width, value * weight, weight)
        while len(self._sums) > MAX_POINTS:
            finer, self._sums, self.width = self._sums, {}, 2 * self.width
            for place, sums in finer.items():
                self._put(place // 2, *sums)

    def shift(self, versions: int) -> None:
        self._sums = {place + versions // self.width: sums for place, sums in self._sums.items()}

    def means(self) -> list[tuple[int, float]]:
        filled = sorted((place, sums) for place, sums in self._sums.items() if sums[1] > 0)
        return [(place * self.width, total / weight) for place, (total, weight) in filled]

    def rates(self, newest: int) -> list[tuple[int, float]]:
        """Sums for each version, with 0 where nothing was added."""
        step = max(1, newest // self.width // MAX_POINTS)
        totals = dict.fromkeys(range(newest // self.width // step + 1), 0.0)
        for place, (total, _) in self._sums.items():
            totals[place // step] = totals.get(place // step, 0) + total
        span = step * self.width
        return [(place * span, total / span) for place, total in sorted(totals.items())]

    def _put(self, place: int, total: float, weight: float) -> None:
        before = self._sums.get(place, (0.0, 0.0))
        self._sums[place] = before[0] + total, before[1] + weight


class Curves:
    """Every curve of one run, by name."""

    def __init__(self) -> None:
        self.version = self._first_version = 0
        self.recent_steps: deque[dict[str, float]] = deque(maxlen=_RECENT_STEPS)
        self._curves: dict[str, Curve] = {}
        self._lines: Counter[str] = Counter()
        self._step_times, self._step_versions = array("d"), array("q")

    def add_metric(self, metric: Metric) -> None:
        values = metric.values
        version = min(max(int(values.get("version", 0)), 0), 2**62)
        if metric.name == "group":
            # Of every finished rollout, and not of trained ones alone, which filtering biases.
            for name in (each for each in values if each.partition("/")[0] == "reward"):
                count = values.get(f"rollouts{name.removeprefix('reward')}")
                self._add(name, self.version, values[name], count or values.get("rollouts", 1))
        elif metric.name == "evaluation":
            for name in values.keys() & {"reward", "loss", "accuracy"}:
                self._add(f"evaluation/{name}", version, values[name])
        elif metric.name == "step":
            if not self._step_versions:
                self._begin_at(max(version - 1, 0))
            self.version = version
            self.recent_steps.append(values)
            self._step_times.append(metric.time)
            self._step_versions.append(version)
            for name in values.keys() & _OF_A_STEP:
                self._add(name, version, values[name])
            if seconds := values.get("seconds"):
                self._add("throughput", version, values.get("tokens", 0) / seconds, seconds)

    def add_drop(self, drop: Drop) -> None:
        earlier = bisect_left(self._step_times, drop.time)
        version = self._step_versions[earlier - 1] if earlier else self._first_version
        self._add(f"drops/{drop.reason}", version, 1)

    def add_trajectory(self, trajectory: Trajectory) -> None:
        """Estimates the entropy by sampled tokens' negative log-probs, which costs no pass."""
        for segment in trajectory.segments:
            if segment.sampled and segment.logprobs is not None and segment.version is not None:
                known = segment.logprobs[np.isfinite(segment.logprobs)]
                if len(known) and segment.version <= self.version + _UNREPORTED_STEPS:
                    mean = float(known.sum(dtype=np.float64)) / len(known)
                    self._add("entropy", segment.version, -mean, len(known))

    def means(self, name: str) -> list[float]:
        return [value for _, value in self._curves.get(name, Curve()).means()]

    @property
    def has_roles(self) -> bool:
        return any(name.startswith("reward/role/") for name in self._curves)

    def points(self) -> dict[str, list[tuple[int, float]]]:
        return {
            name: curve.rates(self.version) if name.startswith("drops/") else curve.means()
            for name, curve in self._curves.items()
        }

    def _begin_at(self, version: int) -> None:
        """Shifts the early points: a log that retention has cut, or a fork's, begins above 0."""
        self._first_version = version
        for name, curve in self._curves.items():
            if name.partition("/")[0] in ("reward", "drops"):
                curve.shift(version)

    def _add(self, name: str, version: int, value: float, weight: float = 1) -> None:
        if name not in self._curves:
            chart, is_part, _ = name.partition("/")
            if is_part and self._lines[chart] >= MAX_LINES:
                return
            self._curves[name] = Curve()
            self._lines[chart] += 1
        self._curves[name].add(version, value, weight)
