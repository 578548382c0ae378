"""The records of `metrics` as points on curves, by version."""

from collections import defaultdict
from dataclasses import dataclass

from rollstream.log.parts import Entry
from rollstream.schemas.records import Metric

_SECTIONS = {"step": "train", "evaluation": "eval"}
_MAX_VERSION = 2**53


@dataclass(frozen=True)
class Point:
    offset: int
    """Of its record. A sink knows by this what it already has."""
    version: int
    time: float
    sections: dict[str, dict[str, float]]

    def version_of(self, section: str) -> int:
        """Rollouts belong to the version that was the newest when their groups closed."""
        return max(self.version - 1, 0) if section == "rollout" else self.version

    def named(self, section: str) -> dict[str, float]:
        return {f"{section}/{name}": value for name, value in self.sections[section].items()}


class Points:
    """A function of the log alone, so reading it again gives the same points."""

    def __init__(self, *, with_rewards: bool) -> None:
        self._with_rewards = with_rewards
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._rollouts: defaultdict[str, float] = defaultdict(float)

    def add(self, entry: Entry) -> Point | None:
        if not isinstance(metric := entry.record, Metric):
            return None
        values = dict(metric.values)
        if metric.name == "group" and self._with_rewards:
            self._add_group(values)
        version = values.pop("version", -1)
        if metric.name not in _SECTIONS or not 0 <= version < _MAX_VERSION:
            return None
        sections = {_SECTIONS[metric.name]: values}
        if metric.name == "step" and self._rollouts:
            sections["rollout"] = self._take_means()
        return Point(entry.span.last, int(version), metric.time, sections)

    def _add_group(self, values: dict[str, float]) -> None:
        if (rollouts := values.pop("rollouts", 0)) > 0 and "reward" in values:
            for name, mean in values.items():
                if not name.startswith("rollouts/"):
                    # A role's mean covers only the rollouts in which it moved.
                    count = values.get(f"rollouts{name.removeprefix('reward')}") or rollouts
                    self._sums[name] += mean * count
                    self._rollouts[name] += count

    def _take_means(self) -> dict[str, float]:
        means = {name: total / self._rollouts[name] for name, total in self._sums.items()}
        means["count"] = self._rollouts["reward"]
        self._sums.clear()
        self._rollouts.clear()
        return means
