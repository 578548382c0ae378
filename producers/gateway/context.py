"""What all of a gateway's requests share."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollstream.engines.interface import Engine
from rollstream.log.topics import Topic
from rollstream.producers.gateway.errors import LogDown
from rollstream.producers.gateway.finalizer import STAGE, Finalizer, record_drop
from rollstream.producers.gateway.redaction import Redactor
from rollstream.producers.gateway.turn_log import TurnLog
from rollstream.retry import wait_until
from rollstream.schemas.base import Record
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import MAX_CALLS, GatewaySettings
from rollstream.schemas.records import Metric
from rollstream.text.chat import Chat

_MAX_NOTICES = 100
# Names that clients make up must not use up all of those.
_MAX_HINTS = 32


@dataclass
class GatewayContext:
    recipe: Recipe
    settings: GatewaySettings
    chat: Chat
    context_length: int
    engine: Engine
    turn_log: TurnLog
    admin_digest: str
    version: int = 0
    """The one that the engine has."""
    unrecorded: Counter[str] = field(default_factory=Counter)
    """Turns that were served and not recorded, by reason."""
    running: int = 0
    """How many requests are being served."""
    default_max_calls: int = MAX_CALLS
    began: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        self.store = self.turn_log.store
        self.finalizer = Finalizer(self.turn_log, self.settings, self.context_length)
        self.redactor = Redactor(self.settings.redact) if self.settings.redact else None
        self.starting: set[str] = set()
        """The ids of sessions that are not in the store yet."""
        self._announced: set[str] = set()
        self._hints: set[str] = set()
        self._reported: Counter[str] = Counter()
        self.background: set[asyncio.Task[None]] = set()

    async def reach_version(self, version: int) -> None:
        await wait_until(lambda: self.version >= version, 0.02)

    def announce(self, notice: str, *, essential: bool = False) -> None:
        """Tells whoever watches the run, once. An `essential` text must be one of a fixed few."""
        if notice not in self._announced and (essential or len(self._announced) < _MAX_NOTICES):
            self._announced.add(notice)
            self._write_soon(Topic.METRICS, Metric(role=STAGE, name="notice", message=notice))

    def announce_hint(self, notice: str) -> None:
        """Announces a notice that quotes a name of the client's choosing."""
        if len(self._hints) < _MAX_HINTS:
            self._hints.add(notice)
            self.announce(notice)

    def drop_turn(self, turn: str, reason: str, detail: str) -> None:
        self._write_soon(Topic.DROPS, record_drop(turn, reason, detail))

    async def report_unrecorded(self) -> None:
        if new := self.unrecorded - self._reported:
            values = {reason: float(count) for reason, count in new.items()}
            metric = Metric(role=STAGE, name="unrecorded", values=values)
            await self.turn_log.write(Topic.METRICS, metric)
            self._reported += new

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.background.add(task := asyncio.create_task(work))
        task.add_done_callback(self.background.discard)
        return task

    def _write_soon(self, topic: Topic, record: Record) -> None:
        async def write() -> None:
            with suppress(LogDown):
                await self.turn_log.write(topic, record)

        self.in_background(write())
