"""The record on `synth`."""

from typing import Any, Literal

from rollstream.schemas.base import Count, Id, Record, Shortened

Stage = Literal[
    "round", "plan", "task", "task_check", "novelty", "task_review", "dialogue", "dialogue_check",
    "yield",
]  # fmt: skip


class Synthesis(Record):
    """What one stage made of one item. The first record for the two holds."""

    type: Literal["synthesis"] = "synthesis"
    round: Count
    stage: Stage
    item: Id
    """Such as `r2-p0-t5-d0`: round, plan, task and dialogue."""
    rejected: Id | None = None
    """Why the item goes no further."""
    detail: Shortened = ""
    data: dict[str, Any] = {}

    def key(self) -> str:
        return self.item

    def headers(self) -> dict[str, str]:
        rejected = {"rejected": self.rejected} if self.rejected else {}
        return super().headers() | {"stage": self.stage} | rejected
