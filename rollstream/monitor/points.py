"""A point: one step's or one evaluation's numbers, under the names that every reader shows."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Point:
    kind: Literal["step", "evaluation"]
    version: int
    """The one that the step made, or that was measured."""
    values: dict[str, float]
    time: float
    offset: int
    """Of its record on `metrics`. A sink knows by this what it already has."""

    def under(self, prefix: str) -> dict[str, float]:
        """The values whose names begin with this, by the rest of their names."""
        named = self.values.items()
        return {name.removeprefix(prefix): v for name, v in named if name.startswith(prefix)}
