"""One rollout to be made, and the error by which it fails."""

from dataclasses import dataclass
from typing import Any

from rollstream.schemas.base import MAX_DETAIL_CHARS
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Failure


class RolloutFailed(RollstreamError):
    """Ends one rollout with no reward. `reason` is that of its `Failure` record."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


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
        return {name: getattr(self, name) for name in ("group", "floor", "group_size", "slot")}

    def failure(self, rollout: str, reason: str, detail: str) -> Failure:
        return Failure(
            **self.place, rollout=rollout, reason=reason, detail=detail[:MAX_DETAIL_CHARS]
        )
