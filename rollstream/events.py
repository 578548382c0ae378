"""A run's progress, as a stream of events. The terminal is one reader, and Python another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["notice", "warning", "started", "ready", "step", "evaluation", "finished", "detail"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    """A `detail` belongs to the event before it."""
    message: str
    """One line for a person."""
    seconds: float = 0.0
    """Since the start."""
    role: str | None = None
    values: dict[str, float] = field(default_factory=dict)
    """The numbers of a step or an evaluation, or how far the run was at a warning."""

    def __str__(self) -> str:
        return self.message if self.kind == "detail" else f"[{self.seconds:6.1f} s] {self.message}"


Listener = Callable[[Event], None]
Notify = Callable[[str], None]
"""Takes a line for the user. One that begins with "warning: " is a warning."""
