"""The interface by which a version is measured, whichever way the run trains."""

from collections import Counter
from typing import NamedTuple, Protocol

from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Estimate, Evaluation, StoredVersion


class Measures(NamedTuple):
    metrics: dict[str, Estimate]
    rows: int
    left_out: Counter[str]


class NothingMeasured(RollstreamError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"no row could be evaluated: {cause}")


class Harness(Protocol):
    """Measures one version at a time on the held-out data. It begins with version 0."""

    async def load(self, weights: StoredVersion) -> None: ...

    async def measure(self) -> Measures: ...


def is_better(new: Evaluation, best: Evaluation) -> bool:
    """Whether `new` is better. Of equals the later one is, since it has seen more data."""
    if "reward" in new.metrics:
        return new.metrics["reward"].mean >= best.metrics["reward"].mean
    return new.metrics["loss"].mean <= best.metrics["loss"].mean
