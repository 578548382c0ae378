"""The records of `held_out`. They hold text and no tokens, so nothing can train on them."""

from typing import Any, Literal, Self

from pydantic import model_validator

from rollstream.schemas.base import Count, Finite, Id, Part, Record, Shortened
from rollstream.schemas.records import Figure, Span, Task
from rollstream.schemas.rollouts import Finish

MAX_HELD_OUT_ROWS = 1_000_000
"""So that an evaluation's scores fit one record."""


class TextMessage(Part):
    role: str
    content: str
    """Its reasoning, text and tool calls."""


class HeldOutReply(Part):
    """One rollout from the prompt on or, outside RL, one of the data's own replies."""

    messages: list[TextMessage]
    reward: Finite | None = None
    reward_parts: dict[str, Finite] = {}
    finish: Finish | None = None
    label: Literal["data", "chosen", "rejected"] | None = None
    failure: Id | None = None
    """The reason, for a rollout that failed."""
    error: Shortened | None = None


class HeldOutRow(Record):
    """How a version did on one row. It counts only once `control` has its evaluation."""

    type: Literal["held_out_row"] = "held_out_row"
    evaluation: str = ""
    """The id of its evaluation. One that is begun again after a crash has another."""
    version: Count = 0
    row: Count
    """Its place among the held-out rows."""
    task: Task
    prompt: list[TextMessage]
    replies: list[HeldOutReply]
    figures: dict[str, Finite] = {}
    passed: bool | None = None
    left_out: Id | None = None
    """The reason, for a row that has no figures."""

    def key(self) -> str:
        return self.evaluation

    def headers(self) -> dict[str, str]:
        return super().headers() | {"version": str(self.version)}

    def as_dict(self) -> dict[str, Any]:
        """The row as commands, the page and Python get it."""
        task = {"set": self.task.dataset, "source": self.task.source, "task": self.task.row}
        rest = self.model_dump(include={"prompt", "replies", "figures", "passed", "left_out"})
        return {"version": self.version, "row": self.row} | task | rest


class HeldOutScores(Record):
    """An evaluation's figure for every row, by which rows are compared, sorted and found."""

    type: Literal["held_out_scores"] = "held_out_scores"
    evaluation: str
    version: Count
    figure: Figure
    settings: dict[str, str]
    """A digest of the rows and of each setting, to name what differs between two setups."""
    sets: dict[str, Count]
    """How many rows each set has. They follow each other in this order."""
    scores: list[Finite | None]
    """Unset for a row that was left out."""
    passed: list[bool]
    weights: list[Finite]
    """How much each row counts in the mean: its tokens in SFT, and otherwise 1."""
    partition: Count = 0
    firsts: list[Count] = []
    lasts: list[Count] = []
    """Where each row's record lies."""

    @model_validator(mode="after")
    def _columns_line_up(self) -> Self:
        count = len(self.scores)
        places = {len(self.firsts), len(self.lasts)}
        if {len(self.passed), len(self.weights)} != {count} or places not in ({0}, {count}):
            raise ValueError("each row needs one entry in every column")
        return self

    def key(self) -> str:
        return self.evaluation

    def span(self, row: int) -> Span:
        return Span(partition=self.partition, first=self.firsts[row], last=self.lasts[row])

    def rows_by_set(self) -> dict[str, range]:
        found, start = {}, 0
        for name, count in self.sets.items():
            found[name], start = range(start, start + count), start + count
        return found
