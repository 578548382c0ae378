"""The steps of a round and what became of each task.

Each step is done once: its result goes to the log, and a later start takes it from there.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.synthesis import Stage, Synthesis

Data = dict[str, Any]
_FAILURES_SHOWN = 8


class Rejected(Exception):
    def __init__(self, reason: str, detail: str, data: Data | None = None) -> None:
        super().__init__(detail)
        self.reason, self.data = reason, data or {}


class Steps:
    def __init__(self, log: RunLog, logged: Iterable[Synthesis], at_once: int) -> None:
        self._done: dict[tuple[Stage, str], Synthesis] = {}
        for record in logged:
            self._done.setdefault((record.stage, record.item), record)
        self._log = log
        self._places = asyncio.Semaphore(at_once)

    async def once(
        self, round: int, stage: Stage, item: str, work: Callable[[], Awaitable[Data]]
    ) -> Synthesis:
        if done := self._done.get((stage, item)):
            return done
        fields: Data
        async with self._places:
            try:
                fields = {"data": await work()}
            except Rejected as no:
                detail = str(no).encode(errors="replace").decode()
                fields = {"rejected": no.reason, "detail": detail, "data": no.data}
        record = Synthesis(round=round, stage=stage, item=item, **fields)
        await self._log.write(Topic.SYNTH, record)
        self._done[stage, item] = record
        return record


@dataclass
class Candidate:
    """A task on its way through the stages."""

    name: str
    plan: int
    row: Data = field(default_factory=dict)
    change: str | None = None
    rejection: Synthesis | None = None
    dialogues: list[Synthesis] = field(default_factory=list)
    verdicts: list[Synthesis] = field(default_factory=list)
    """One for each dialogue: its check, or itself if it broke off."""

    def passes(self, step: Synthesis) -> bool:
        if step.rejected:
            self.rejection = step
        return not step.rejected

    def why_dropped(self, keep_unsolved: bool) -> str | None:
        """Why the task is not kept, if so. Only a dialogue that solves it proves that it can be."""
        if self.rejection:
            return self.rejection.rejected
        blames = {verdict.rejected for verdict in self.verdicts}
        if "blame_task" in blames:
            return "blame_task"
        solved = any(dialogue.data.get("solved") for dialogue in self.dialogues)
        return None if solved or (keep_unsolved and "blame_agent" in blames) else "never_solved"

    def good_dialogues(self) -> list[Synthesis]:
        pairs = zip(self.dialogues, self.verdicts, strict=True)
        return [dialogue for dialogue, verdict in pairs if not verdict.rejected]


def yield_of(items: list[Candidate], keep_unsolved: bool) -> Data:
    dropped = Counter(filter(None, (item.why_dropped(keep_unsolved) for item in items)))
    kept = [item for item in items if not item.why_dropped(keep_unsolved)]
    verdicts = [verdict for item in items for verdict in item.verdicts]
    return {
        "tasks": len(items),
        "tasks_kept": len(kept),
        "tasks_rejected": dict(dropped.most_common()),
        "dialogues": len(verdicts),
        "dialogues_kept": sum(len(item.good_dialogues()) for item in kept),
        "dialogues_rejected": dict(Counter(filter(None, (v.rejected for v in verdicts)))),
    }


def failures(items: list[Candidate]) -> list[Data]:
    """Some failures to reflect on, one of each kind first."""
    found: list[Data] = [
        {"cause": step.rejected, "detail": step.detail[:300], "user": item.row.get("user_scenario")}
        for item in items
        for step in (item.rejection, *item.verdicts)
        if step and step.rejected
    ]
    ordinals: dict[str, Iterator[int]] = defaultdict(itertools.count)
    found.sort(key=lambda failure: next(ordinals[failure["cause"]]))
    return found[:_FAILURES_SHOWN]


def describe_yield(number: int, counts: Data) -> str:
    def part(kind: str) -> str:
        causes = ", ".join(f"{n} {why}" for why, n in counts[f"{kind}_rejected"].items())
        kept = f"{counts[f'{kind}_kept']} of {counts[kind]} {kind} kept"
        return f"{kept} ({causes})" if causes else kept

    return f"round {number}: {part('tasks')}; {part('dialogues')}"
