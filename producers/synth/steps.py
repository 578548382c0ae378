"""Each step is done once: its result goes to the log, and a later start takes it from there."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from rollstream.schemas.synthesis import Stage, Synthesis

Data = dict[str, Any]


class Rejected(Exception):
    def __init__(self, reason: str, detail: str, data: Data | None = None) -> None:
        super().__init__(detail)
        self.reason, self.data = reason, data or {}


class Steps:
    def __init__(
        self,
        logged: Iterable[Synthesis],
        write: Callable[[Synthesis], Awaitable[object]],
        at_once: int,
    ) -> None:
        self._done: dict[tuple[Stage, str], Synthesis] = {}
        for record in logged:
            self._done.setdefault((record.stage, record.item), record)
        self._write = write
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
        await self._write(record)
        self._done[stage, item] = record
        return record
