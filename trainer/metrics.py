"""Metrics in a form that adds up over passes, ranks and minibatches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rollstream.algorithms.arrays import Array, count_true, library_of

Number = Any
"""A float. In a pass it may be a tensor of one number, which the host has not waited for."""


@dataclass
class Metrics:
    counts: dict[str, Number] = field(default_factory=dict)
    means: dict[str, tuple[Number, Number]] = field(default_factory=dict)
    """A sum, and over how many."""
    maxima: dict[str, Number] = field(default_factory=dict)

    def add_mean(self, name: str, values: Array) -> None:
        """Adds the mean of those values that are finite."""
        xp = library_of(values)
        finite = xp.isfinite(values)
        self.means[name] = xp.where(finite, values, 0).sum(), count_true(finite)

    def metrics(self) -> dict[str, float]:
        means = {name: total / max(count, 1) for name, (total, count) in self.means.items()}
        return {name: float(value) for name, value in (self.counts | means | self.maxima).items()}

    def mapped(self, change: Callable[[Number], Number]) -> "Metrics":
        return Metrics(
            {name: change(amount) for name, amount in self.counts.items()},
            {name: (change(total), change(count)) for name, (total, count) in self.means.items()},
            {name: change(value) for name, value in self.maxima.items()},
        )


def on_host(parts: Sequence[Metrics]) -> list[Metrics]:
    """The same metrics with floats in place of tensors. It waits for the device once."""
    numbers: list[Number] = []
    for part in parts:
        part.mapped(numbers.append)
    tensors = [each.double() for each in numbers if isinstance(each, torch.Tensor)]
    floats = iter(torch.stack(tensors).tolist() if tensors else ())
    return [t.mapped(lambda n: next(floats) if isinstance(n, torch.Tensor) else n) for t in parts]


def add_up(parts: Iterable[Metrics]) -> Metrics:
    whole = Metrics()
    for part in parts:
        for name, amount in part.counts.items():
            whole.counts[name] = whole.counts.get(name, 0) + amount
        for name, (total, count) in part.means.items():
            before = whole.means.get(name, (0.0, 0))
            whole.means[name] = before[0] + total, before[1] + count
        for name, value in part.maxima.items():
            whole.maxima[name] = max(value, whole.maxima[name]) if name in whole.maxima else value
    return whole
