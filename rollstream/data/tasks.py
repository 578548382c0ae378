"""The rows of one set or of a mix, read on demand, and the ticket that gets each."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import overload

import numpy as np
from numpy.typing import NDArray

from rollstream.data.order import Indices, shuffle, whole_weights, whose_turn
from rollstream.data.spool import Spool
from rollstream.schemas.records import Task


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
