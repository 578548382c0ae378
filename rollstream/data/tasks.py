"""The rows of one set or of a mix, read on demand, and the order in which tickets get them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from math import lcm
from typing import overload

import numpy as np
from numpy.typing import NDArray

from rollstream.data.spool import Spool
from rollstream.schemas.records import Task

Indices = NDArray[np.intp]


class TaskSet:
    def __init__(
        self, name: str | None, spool: Spool, rows: Indices | None = None, notes: Sequence[str] = ()
    ) -> None:
        self.name = name
        self.notes = notes
        self._spool = spool
        self._rows = range(len(spool)) if rows is None else rows
        # Tickets that are issued again may belong to the epoch before.
        self._shuffle = lru_cache(maxsize=2)(shuffle)

    def __len__(self) -> int:
        return len(self._rows)

    def task(self, index: int) -> Task:
        row, source = self._spool.read(int(self._rows[index]))
        return Task(row=row, source=source, dataset=self.name)

    def draw(self, seed: int, number: int) -> Task:
        epoch, position = divmod(number, len(self))
        return self.task(int(self._shuffle(seed, epoch, len(self), self.name)[position]))

    def only(self, marked: NDArray[np.bool_]) -> "TaskSet":
        rows = np.arange(len(self)) if isinstance(self._rows, range) else self._rows
        return TaskSet(self.name, self._spool, rows[marked], self.notes)


class Tasks(Sequence[Task]):
    """All rows, set after set. An epoch has as many tickets as there are rows."""

    def __init__(self, sets: Sequence[TaskSet] = (), weights: Sequence[float] = ()) -> None:
        """Without weights, an epoch has every row once."""
        self._sets = sets
        self._weights = whole_weights(weights or [len(each) for each in sets])

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the files were read."""
        return [note for each in self._sets for note in each.notes]

    def for_ticket(self, seed: int, number: int) -> Task:
        index, earlier = whose_turn(self._weights, number)
        return self._sets[index].draw(seed, earlier)

    def __len__(self) -> int:
        return sum(map(len, self._sets))

    def __iter__(self) -> Iterator[Task]:
        return (each.task(index) for each in self._sets for index in range(len(each)))

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        place = range(len(self))[index]
        for each in self._sets:
            if place < len(each):
                break
            place -= len(each)
        return each.task(place)


def shuffle(seed: int, epoch: int, count: int, dataset: str | None) -> Indices:
    """The order of a set's rows in one epoch, which is a fresh shuffle of all of them."""
    label = f"{seed}:{epoch}" if dataset is None else f"{seed}:{epoch}:{dataset}"
    return np.argsort(_keys(label, count), kind="stable")


def whose_turn(weights: Sequence[int], number: int) -> tuple[int, int]:
    """The set that ticket `number` draws from, and how many earlier tickets drew from it.

    The first set takes its share of the tickets, evenly spaced. The second takes its share of
    those that are left, and so on. Nothing is random, so every batch is close to the weights.
    """
    total = sum(weights)
    for index, weight in enumerate(weights):
        before, after = ((2 * n * weight + total) // (2 * total) for n in (number, number + 1))
        if after > before:
            return index, before
        number, total = number - before, total - weight
    raise ValueError("there is no set to draw from")


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Whole numbers in the same proportions, so that no machine rounds them differently."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = lcm(*(each.denominator for each in exact))
    return [int(each * scale) for each in exact]


def fixed_choice(
    purpose: str, sizes: Mapping[str | None, int], count: int, *, leave_one: bool = False
) -> list[NDArray[np.bool_]]:
    """Marks `count` rows of all the sets, whatever the seed, and one of each set if it can."""
    keys = [_keys(f"{purpose}:{name or ''}", size).copy() for name, size in sizes.items()]
    for each in keys:
        first, last = each.argmin(), each.argmax()
        each[first] = 0
        if leave_one:
            each[last] = np.iinfo(each.dtype).max
    chosen = np.zeros(sum(sizes.values()), dtype=np.bool_)
    chosen[np.argsort(np.concatenate(keys), kind="stable")[:count]] = True
    return np.split(chosen, np.cumsum(list(sizes.values()))[:-1])


def _keys(label: str, count: int) -> NDArray[np.uint64]:
    # Stored runs depend on this order. A library's generator may change; a hash and a sort cannot.
    return np.frombuffer(hashlib.shake_256(label.encode()).digest(8 * count), dtype="<u8")
