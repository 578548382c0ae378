"""One rollout to be made."""

from dataclasses import dataclass
from typing import Any

from rollstream.schemas.records import Task


@dataclass(frozen=True)
class Job:
    """One slot of one group."""

    task: Task
    group: str
    group_size: int
    slot: int
    floor: int = 0
    min_version: int = 0
    whole_group: bool = True
    """Whether all of the group's slots are made in this process."""

    @property
    def place(self) -> dict[str, Any]:
        """The fields by which its trajectory or failure finds its group."""
        return {
            "group": self.group,
            "floor": self.floor,
            "group_size": self.group_size,
            "slot": self.slot,
        }
