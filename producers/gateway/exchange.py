"""One request from its history to its turn on the log, whoever answers it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.agent_roles import require_room_for
from rollstream.producers.gateway.chat_request import INSTRUCTIONS, ChatRequest
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.errors import LogDown, StoreDown
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.gateway.placement import ConversationMatch
from rollstream.producers.gateway.redaction import RedactionFailed, Redactor
from rollstream.producers.gateway.untrained import FORWARDED, REDACTED, UNRECORDED
from rollstream.producers.recorder.marks import Marks
from rollstream.producers.recorder.nodes import Node
from rollstream.producers.recorder.prompts import Prompt, exact_prompt
from rollstream.producers.recorder.turns import record_turn
from rollstream.schemas.conversations import Attempt, Message, Unrecorded
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.rollouts import Segment

T = TypeVar("T")
Sampled = tuple[Prompt, Sequence[Segment]]

# Above this many bytes, a request is prepared off the event loop.
_LARGE = 20_000


class Exchange:
    _marks: Marks
    _earlier: dict[Node, Message]

    def __init__(self, desk: GatewayContext, identity: Identity, ask: ChatRequest) -> None:
        self._desk, self.ask = desk, ask
        self.began = time.time()
        self.attempt: Attempt | None = None
        self.recording: asyncio.Task[None] | None = None
        self._place = place = ConversationMatch(
            desk.book, identity, ask, desk.settings.rating_window
        )
        kept = place.kept_history(ask)
        lead = int(ask.messages[0].get("name") == INSTRUCTIONS)
        self._messages = [*ask.messages[:lead], *kept, *ask.messages[lead:]]
        self._tools, self._variables = ask.tools, ask.variables
        self._large = ask.size > _LARGE or bool(kept) or ask.names_stored_items
        self._first_choice: Node | None = None
        self._unrecorded: str | None = None
        # Some agents always send it, and a task's rollout is nobody's private conversation.
        if not ask.store and not (place.session and place.session.is_task):
            self._unrecorded = "store_false"
            ask.notice(UNRECORDED["store_false"])

    @classmethod
    async def begin(cls, desk: GatewayContext, identity: Identity, ask: ChatRequest) -> Self:
        exchange = cls(desk, identity, ask)
        await exchange._recognise()
        require_room_for(ask.role, exchange._place.home)
        return exchange

    @property
    def session(self) -> Conversation | None:
        return self._place.session

    @property
    def conversation(self) -> Conversation | None:
        """The one that has its turn or else its history, while the book holds it."""
        first, home = self._first_choice, self._place.home
        name = first.turn.conversation if first else home.id if home else ""
        return self._desk.book.conversations.get(name)

    def announce(self, notice: str) -> None:
        """Tells the run too, since a stream's headers may have left already."""
        self.ask.notice(notice)
        self._desk.announce(notice, essential=True)

    @property
    def was_forwarded(self) -> bool | None:
        """Who has answered this conversation so far, if anyone has."""
        home = self._place.home
        return home.nodes[-1].turn.forwarded if home and home.nodes else None

    async def prompt(self) -> Prompt:
        prompt = await self._compute(self._make_prompt)
        self._place.follow(prompt.follows)
        return prompt

    async def images_in(self, prompt: Prompt) -> tuple[bytes, ...]:
        """Those of a history that the gateway keeps come from the store."""
        own, vision = self.ask.images, self._desk.chat.vision
        if not (vision and prompt.images):
            return ()
        digests = [each.digest for each in prompt.images]
        return await asyncio.to_thread(
            lambda: tuple(own.get(each) or vision.shelf.get(each) for each in digests)
        )

    async def record(self, reply: Message, sampled: Sampled | None, **fields: Any) -> None:
        """Returns once the turn is on the log, or counted as unrecorded. Raises LogDown."""
        if cause := FORWARDED if fields.get("forwarded") else fields.get("untrained"):
            self.announce(cause)
        self.recording = self._desk.in_background(self._record(reply, sampled, fields))
        await asyncio.shield(self.recording)

    async def leave_unrecorded(self, reason: str) -> None:
        desk, caller = self._desk, self._place.caller
        desk.unrecorded[reason] += 1
        user = None if reason == "forgotten" else caller.user
        if reason == "store_false":
            self.announce(UNRECORDED[reason])
        note = Unrecorded(
            conversation=f"none-{secrets.token_hex(8)}",
            owner=caller.owner,
            user=user,
            reason=reason,
        )
        desk.book.note_unrecorded(note)
        with suppress(LogDown):
            await desk.journal.append(note)

    async def _recognise(self) -> None:
        if redactor := self._desk.redactor:
            try:
                await asyncio.to_thread(self._redact_request, redactor)
            except RedactionFailed as error:
                self._set_aside(error)
        self._marks = await self._compute(self._make_marks)
        self._earlier = self._desk.book.recognise(self._marks)
        self._place.follow(next(iter(self._earlier), None))

    def _make_marks(self) -> Marks:
        return Marks(self._place.scope, self._messages)

    def _make_prompt(self) -> Prompt:
        chat = self._desk.chat
        text = chat.render(self._messages, self._tools, self._variables)
        return exact_prompt(chat, text, self._earlier, self._desk.context_length)

    def _redact_request(self, redactor: Redactor) -> None:
        """Before the model sees it, since the record must hold exactly what the model saw."""
        messages = list(map(redactor.message, self._messages))
        self._tools, self._variables = redactor.within([self._tools, self._variables])
        self._messages = messages

    async def _record(
        self, reply: Message, sampled: Sampled | None, fields: dict[str, Any]
    ) -> None:
        desk = self._desk
        if desk.chat.vision:  # a kept history would bring it back as an image
            reply = reply | {"content": reply["content"].replace(EDGE, "")}
        try:
            if desk.redactor and not self._unrecorded:
                said, reply = reply, await asyncio.to_thread(desk.redactor.message, reply)
                if said != reply and sampled:
                    sampled, fields["untrained"] = None, REDACTED
                    self.announce(REDACTED)
                    desk.drop_turn(fields["id"], "redacted", REDACTED)
            if self._place.forgotten:
                self._unrecorded = "forgotten"
            if not self._unrecorded:
                await self._append(reply, sampled, fields)
        except RedactionFailed as error:
            self._set_aside(error)
        except (LogDown, StoreDown) as error:
            if desk.settings.when_broker_down == "refuse":
                raise
            what = "broker" if isinstance(error, LogDown) else "store"
            self._unrecorded = f"{what}_down"
            self.ask.notice(f"the {what} is out of reach, so this turn is not recorded")
        if self._unrecorded:
            await self.leave_unrecorded(self._unrecorded)

    async def _append(
        self, reply: Message, sampled: Sampled | None, fields: dict[str, Any]
    ) -> None:
        caller = self._place.caller
        if self._first_choice is None:
            await self._store_images()
        fields |= {"reply": reply, "marks": self._marks.of_reply(reply), "attempt": self.attempt}
        fields |= {"name": caller.name, "user": caller.user, "role": self.ask.role}
        if first := self._first_choice:
            candidates, place = [first], {"conversation": first.turn.conversation}
        elif home := self._place.open_home():
            nodes = [
                sampled and sampled[0].follows,
                next(iter(self._earlier), None),
                *home.nodes[-1:],
            ]
            candidates = [node for node in nodes if node and node.turn.id in home.places]
            place = {"conversation": home.id}
            quoted = (node.turn.id for node in self._earlier)
            fields["holds"] = [id for id in quoted if id in home.places and id not in home.held]
        else:
            candidates, place = [], self._place.new_conversation()
        node = record_turn(self._messages, self._tools, sampled, candidates, **fields, **place)
        await self._desk.journal.append(node.turn)
        self._first_choice = first or node

    async def _store_images(self) -> None:
        """As late as can be, since `forget` finds no image of a turn that is not recorded."""
        desk = self._desk
        if not (desk.chat.vision and self.ask.images):
            return
        await desk.journal.sync()
        try:
            for data in self.ask.images.values():
                await asyncio.to_thread(desk.chat.vision.shelf.put, data)
        except RollstreamError as error:
            desk.announce(f"the gateway cannot store images: {error}")
            raise StoreDown from error

    def _set_aside(self, error: RedactionFailed) -> None:
        self._unrecorded = "redaction_failed"
        self._desk.announce(f"{error}, so turns are served and not recorded")
        self.ask.notice("the redaction hook failed, so this turn is not recorded")

    async def _compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work) if self._large else work()
