"""Every step's exact numbers, in memory that does not grow with the run."""

import sqlite3
from array import array
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

MAX_NAMES = 2048
"""Outside producers choose the names of rewards' parts."""
MAX_POINTS = 800
"""That are drawn of one curve, besides those at its two ends."""
_CHUNK = 256


class Curve(NamedTuple):
    """One metric's values, by rising version."""

    versions: NDArray[np.int64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, points: Mapping[int, float]) -> Self:
        versions = sorted(points)
        return cls(np.array(versions, np.int64), np.array([points[v] for v in versions], float))

    def points(self) -> list[tuple[int, float]]:
        return list(zip(self.versions.tolist(), self.values.tolist(), strict=True))

    def at(self, version: int) -> tuple[int, float] | None:
        """The point at this version, or else the last one before it."""
        after = int(self.versions.searchsorted(version, "right"))
        return self._part(slice(after - 1, after)).points()[0] if after else None

    def between(self, first: int, last: int) -> Self:
        """With one more point on each side, so that the line reaches a chart's edges."""
        start = int(self.versions.searchsorted(first, "right"))
        end = int(self.versions.searchsorted(last, "left"))
        return self._part(slice(max(start - 1, 0), end + 1))

    def smoothed(self, weight: float) -> Self:
        """The exponential moving average, corrected so that it begins at the first value."""
        sums, reach = self.values * (1 - weight), 1
        while reach < len(sums) and weight**reach > 1e-18:
            sums[reach:] += weight**reach * sums[:-reach]
            reach *= 2
        return self._replace(values=sums / (1 - weight ** np.arange(1.0, len(sums) + 1)))

    def thinned(self) -> Self:
        """Few enough of its own points to draw: each stretch's lowest and highest, and the ends."""
        if (count := len(self.versions)) <= MAX_POINTS:
            return self
        # Stretches are aligned powers of two, so that a growing curve keeps its older points.
        span = int(self.versions[-2] - self.versions[1])
        stretches = self.versions[1:-1] >> (span // (MAX_POINTS // 2 - 1)).bit_length()
        edges = [1, *(np.flatnonzero(np.diff(stretches)) + 2).tolist(), count - 1]
        kept = {0, count - 1}
        for start, end in pairwise(edges):
            own = self.values[start:end]
            kept |= {start + int(own.argmin()), start + int(own.argmax())}
        return self._part(sorted(kept))

    def _part(self, which: slice | list[int]) -> Self:
        return type(self)(self.versions[which], self.values[which])


class Curves:
    """The curves of one run's steps, by name."""

    def __init__(self) -> None:
        # Without a name SQLite keeps it in a temporary file, and 2 MB of it in memory.
        self._db = sqlite3.connect("")
        self._db.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE chunks (name INTEGER, points BLOB);"
            "CREATE INDEX by_name ON chunks (name);"
        )
        self._newest: dict[str, tuple[int, array[float]]] = {}
        """Each name's number, and its versions and values in turn that fill no chunk yet."""

    def close(self) -> None:
        self._db.close()

    @property
    def names(self) -> Iterable[str]:
        return self._newest.keys()

    def add(self, version: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if name not in self._newest:
                # Half of the names are kept for those that the trainer may yet write.
                if len(self._newest) >= (
                    MAX_NAMES // 2 if name.startswith("reward/") else MAX_NAMES
                ):
                    continue
                self._newest[name] = len(self._newest), array("d")
            number, points = self._newest[name]
            points.extend((version, value))
            if len(points) == 2 * _CHUNK:
                self._db.execute("INSERT INTO chunks VALUES (?, ?)", (number, points.tobytes()))
                del points[:]

    def get(self, name: str) -> Curve:
        """Of two values for one version, the later counts."""
        number, newest = self._newest.get(name, (-1, array("d")))
        rows = self._db.execute(
            "SELECT points FROM chunks WHERE name = ? ORDER BY rowid", (number,)
        )
        points = np.frombuffer(b"".join([*(row[0] for row in rows), newest.tobytes()]))
        versions, values = points[::2].astype(np.int64), points[1::2]
        if (np.diff(versions) <= 0).any():
            versions, places = np.unique(versions[::-1], return_index=True)
            values = values[::-1][places]
        return Curve(versions, values)
