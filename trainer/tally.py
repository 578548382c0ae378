"""Metrics in a form that adds up over passes, ranks and minibatches."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass
class Tally:
    counts: dict[str, float] = field(default_factory=dict)
    means: dict[str, tuple[float, int]] = field(default_factory=dict)
    """A sum, and over how many."""
    maxima: dict[str, float] = field(default_factory=dict)

    def add_mean(self, name: str, values: NDArray[np.float64]) -> None:
        finite = values[np.isfinite(values)]
        self.means[name] = float(finite.sum()), len(finite)

    def metrics(self) -> dict[str, float]:
        means = {name: total / max(count, 1) for name, (total, count) in self.means.items()}
        return {name: float(value) for name, value in (self.counts | means | self.maxima).items()}


def add_up(tallies: Iterable[Tally]) -> Tally:
    whole = Tally()
    for tally in tallies:
        for name, amount in tally.counts.items():
            whole.counts[name] = whole.counts.get(name, 0) + amount
        for name, (total, count) in tally.means.items():
            before = whole.means.get(name, (0.0, 0))
            whole.means[name] = before[0] + total, before[1] + count
        for name, value in tally.maxima.items():
            whole.maxima[name] = max(value, whole.maxima.get(name, value))
    return whole
