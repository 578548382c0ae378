"""The interface by which a version is measured, whichever way the run trains."""

import uuid
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from rollstream.schemas.errors import RollstreamError, one_line
from rollstream.schemas.held_out import HeldOutRow, HeldOutScores
from rollstream.schemas.records import Estimate, Evaluation, Figure, RepeatedReply, StoredVersion


@dataclass(frozen=True)
class Measures:
    metrics: dict[str, Estimate]
    rows: list[HeldOutRow]
    """Every held-out row in order, also those that were left out."""

    @property
    def figure(self) -> Figure:
        return "reward" if "reward" in self.metrics else "loss"

    def evaluation(self, version: int, setup: str = "", caveat: str | None = None) -> Evaluation:
        scored = [each for each in self.rows if not each.left_out]
        return Evaluation(
            version=version,
            metrics=self.metrics,
            rows=len(scored),
            left_out=Counter(each.left_out for each in self.rows if each.left_out),
            sets=dict.fromkeys(_sizes(self.rows), 0) | _sizes(scored),
            setup=setup,
            caveat=caveat,
        )

    def commonest_reply(self, *, with_text: bool) -> RepeatedReply | None:
        """Among each row's first rollout. None outside RL, where the replies are the data's."""
        rows = [each for each in self.rows if "reward" in each.figures and each.replies]
        texts = [" ".join(said.content for said in each.replies[0].messages) for each in rows]
        if not texts:
            return None
        ((text, count),) = Counter(texts).most_common(1)
        passed = sum(bool(row.passed) for row, own in zip(rows, texts, strict=True) if own == text)
        shown = one_line(text, 100) if with_text else None
        return RepeatedReply(rows=count, passed=passed, text=shown)

    def scores(self, version: int, settings: dict[str, str]) -> HeldOutScores:
        return HeldOutScores(
            evaluation=uuid.uuid4().hex,
            version=version,
            figure=self.figure,
            settings=settings,
            sets=_sizes(self.rows),
            scores=[each.figures.get(self.figure) for each in self.rows],
            passed=[bool(each.passed) for each in self.rows],
            weights=[each.figures.get("tokens", 1) for each in self.rows],
        )


class NothingMeasured(RollstreamError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"no row could be evaluated: {cause}")


class Harness(Protocol):
    """Measures one version at a time on the held-out data. It begins with version 0."""

    async def load(self, weights: StoredVersion) -> None: ...

    async def measure(self) -> Measures: ...


def scored_by_set(rows: list[HeldOutRow]) -> dict[str, list[HeldOutRow]]:
    """The rows that have figures, under the ending of their metrics' names: all, then each set."""
    found: dict[str, list[HeldOutRow]] = {"": [each for each in rows if not each.left_out]}
    for each in found[""]:
        if each.task.dataset:
            found.setdefault(f"/{each.task.dataset}", []).append(each)
    return found


def _sizes(rows: list[HeldOutRow]) -> dict[str, int]:
    return dict(Counter(each.task.dataset for each in rows if each.task.dataset))
