"""Takes each conversation through its stages when their time comes.

The order is: the closing on `turns`, then the trajectory, then the mark that it was sent. A gateway
that dies in between leaves work that any other finds in its own book, and repeats are harmless.
"""

import asyncio
import heapq
import itertools
import time
from typing import Any, NoReturn

from rollstream.producers.gateway.conversation import Conversation, Step
from rollstream.producers.gateway.episodes import episode_records, lost_records, release_records
from rollstream.producers.gateway.journal import Journal
from rollstream.schemas.conversations import Milestone
from rollstream.schemas.recipe.agents import GatewaySettings

_TICK_SECONDS = 0.1
# The gateway that wrote a conversation's last record gets this long to act first.
_DEFERENCE_SECONDS = 3
_AT_ONCE = 64


class Finalizer:
    def __init__(self, journal: Journal, settings: GatewaySettings, context_length: int) -> None:
        self._journal, self._book = journal, journal.book
        self._settings = settings
        self._context_length = context_length
        self._agenda: list[tuple[float, int, str]] = []
        self._planned: dict[str, float] = {}
        self._order = itertools.count()
        self._busy: dict[Conversation, asyncio.Task[None]] = {}

    async def run(self) -> NoReturn:
        while True:
            if due := self._take_due():
                try:
                    await self._journal.sync()
                    await asyncio.gather(*map(self.attend, due))
                finally:
                    self._book.changed.update(due)
            await self._make_room()
            await asyncio.sleep(0 if len(due) == _AT_ONCE else _TICK_SECONDS)

    async def attend(self, conversation: Conversation) -> None:
        """Does all that is due by the book. It goes on if the caller is cancelled."""
        while running := self._busy.get(conversation):
            await asyncio.wait([running])
        task = self._busy[conversation] = asyncio.create_task(self._work_through(conversation))
        await asyncio.shield(task)

    async def mark(self, conversation: Conversation, stage: str, **fields: Any) -> None:
        if stage != "released":  # that one stays when the conversation is erased
            fields |= conversation.labels
        milestone = Milestone.model_validate(
            {"conversation": conversation.id, "stage": stage} | fields
        )
        await self._journal.append(milestone)
        await self._journal.sync()

    def _take_due(self) -> list[Conversation]:
        """Each conversation has one entry that counts, which may be too early and never late."""
        now, due = time.time(), list[Conversation]()
        while self._book.changed:
            self._plan(self._book.changed.pop())
        while self._agenda and self._agenda[0][0] <= now and len(due) < _AT_ONCE:
            when, _, name = heapq.heappop(self._agenda)
            if self._planned.get(name) == when:
                del self._planned[name]
                if conversation := self._book.conversations.get(name):
                    if self._time_for(conversation) <= now:
                        due.append(conversation)
                    else:
                        self._plan(conversation)
        return due

    def _plan(self, conversation: Conversation) -> None:
        when = self._time_for(conversation)
        if when < self._planned.get(conversation.id, float("inf")):
            self._planned[conversation.id] = when
            heapq.heappush(self._agenda, (when, next(self._order), conversation.id))

    def _time_for(self, conversation: Conversation) -> float:
        own = conversation.writer == self._journal.writer
        return conversation.due(self._settings)[0] + (0 if own else _DEFERENCE_SECONDS)

    async def _work_through(self, conversation: Conversation) -> None:
        try:
            while self._book.conversations.get(conversation.id) is conversation:
                when, step = conversation.due(self._settings)
                if step != "send" and when > time.time():
                    return
                await self._do(step, conversation)
        finally:
            del self._busy[conversation]

    async def _do(self, step: Step, conversation: Conversation) -> None:
        match step:
            case "end" if conversation.slot and not conversation.ratings:
                detail = "the agent went silent, and set no reward"
                await self.mark(conversation, "ended", reason="abandoned", detail=detail)
            case "end":
                await self.mark(conversation, "ended")
            case "close":
                await self.mark(conversation, "closed", turn=conversation.last_to_close())
            case "send":
                await self._send(conversation)
            case "release":
                waited = f"no rating came within {self._settings.rating_window:g} s"
                await self._release(conversation, "unrated", waited)

    async def _send(self, conversation: Conversation) -> None:
        turn, episode = next(iter(conversation.unsent.items()))
        outputs = await asyncio.to_thread(
            episode_records, conversation, episode, self._settings.discount, self._context_length
        )
        for topic, record in outputs + lost_records(episode):
            await self._journal.write(topic, record)
        await self.mark(conversation, "sent", turn=turn, group=episode.group)

    async def _release(self, conversation: Conversation, reason: str, detail: str) -> None:
        for topic, record in release_records(conversation, reason, detail):
            await self._journal.write(topic, record)
        await self.mark(conversation, "released", reason=None if reason == "unrated" else reason)

    async def _make_room(self) -> None:
        """A conversation that has its rating is about to be sent, and is spared."""
        surplus = self._book.size - self._settings.max_open_mb * 1e6
        oldest: list[Conversation] = []
        for conversation in self._book.by_activity:
            if surplus <= 0 or len(oldest) == 16 * _AT_ONCE:
                break
            if not (conversation.ratings or conversation.unsent):
                oldest.append(conversation)
                surplus -= conversation.size
        detail = "open conversations take over gateway.max_open_mb, and it was idle longest"
        await asyncio.gather(*(self._release(each, "crowded_out", detail) for each in oldest))
