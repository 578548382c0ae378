"""One request's place among the conversations, and putting its turn on the log."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, Self, TypeVar

from rollstream.producers.gateway.ask import Ask
from rollstream.producers.gateway.conversation import MAX_TURNS, Conversation
from rollstream.producers.gateway.desk import Desk
from rollstream.producers.gateway.errors import ApiError, LogDown
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.gateway.redaction import RedactionFailed
from rollstream.producers.recorder.marks import Marks
from rollstream.producers.recorder.nodes import Node
from rollstream.producers.recorder.prompts import Prompt, exact_prompt
from rollstream.producers.recorder.turns import record_turn
from rollstream.schemas.conversations import Caller, Message
from rollstream.schemas.rollouts import Segment

T = TypeVar("T")

# Above this many characters, a request is prepared off the event loop.
_LARGE = 20_000
# A turn must be on the log before its conversation can expire.
_SHARE_OF_WINDOW = 0.9
_RACE_SECONDS = 60


class Exchange:
    def __init__(self, desk: Desk, identity: Identity, ask: Ask) -> None:
        if identity.owner is None:
            hint = "make an agent's key with `rollstream key RUN NAME`, or start a session"
            raise ApiError(401, f"the admin key cannot generate: {hint}", code="invalid_api_key")
        self._session = session = identity.session
        if session and session.ended:
            raise ApiError(401, "the API key's session has ended", code="invalid_api_key")
        if session and session.full:
            raise ApiError(400, f"a session takes at most {MAX_TURNS:,} turns and 4 million tokens")
        self._desk, self.ask = desk, ask
        self._caller = Caller(owner=identity.owner, name=ask.name, user=ask.user)
        self._messages, self._tools = self._whole_history(identity), ask.tools
        self._unrecorded = None if ask.store else "store_false"
        self._earlier: list[Node] = []
        self._recorded: list[Node] = []
        self._home: Conversation | None = None
        self._large = sum(len(message["content"]) for message in self._messages) > _LARGE
        self.conversation_id: str | None = None

    @classmethod
    async def begin(cls, desk: Desk, identity: Identity, ask: Ask) -> Self:
        exchange = cls(desk, identity, ask)
        await exchange._redact()
        scope = exchange._session.id if exchange._session else exchange._caller.model_dump_json()
        exchange._marks = await exchange._compute(Marks, scope, exchange._messages)
        exchange._earlier = desk.book.recognise(exchange._marks)
        exchange._find_home(next(iter(exchange._earlier), None))
        if not ask.store:
            ask.notice(
                "a request with store: false is not recorded, so it teaches nothing: "
                "gateway.ignore=store overrides it"
            )
        return exchange

    _marks: Marks

    @property
    def was_forwarded(self) -> bool | None:
        """Who has answered this conversation so far, if anyone has."""
        return self._home.nodes[-1].turn.forwarded if self._home and self._home.nodes else None

    async def prompt(self) -> Prompt:
        prompt = await self._compute(self._prompt)
        if prompt.follows:
            self._find_home(prompt.follows)
        return prompt

    async def record(
        self, reply: Message, sampled: tuple[Prompt, Sequence[Segment]] | None, **fields: Any
    ) -> None:
        """Returns once the turn is on the log, or counted as unrecorded. Raises LogDown."""
        await asyncio.shield(self._desk.in_background(self._record(reply, sampled, fields)))

    async def _record(
        self,
        reply: Message,
        sampled: tuple[Prompt, Sequence[Segment]] | None,
        fields: dict[str, Any],
    ) -> None:
        desk = self._desk
        try:
            if desk.redactor and not self._unrecorded:
                redacted = await asyncio.to_thread(desk.redactor.message, reply)
                if redacted != reply and sampled:
                    sampled = None
                    desk.drop_turn(
                        fields["id"],
                        "redacted",
                        "the hook changed the reply, so only its text is kept",
                    )
                reply = redacted
            if not self._unrecorded:
                await self._append(reply, sampled, fields)
        except RedactionFailed as error:
            self._set_aside("redaction_failed", str(error))
        except LogDown:
            if desk.settings.when_broker_down == "refuse":
                raise
            self._unrecorded = "broker_down"
            self.ask.notice("the broker is out of reach, so this turn is not recorded")
        if self._unrecorded:
            desk.unrecorded[self._unrecorded] += 1

    async def _append(
        self,
        reply: Message,
        sampled: tuple[Prompt, Sequence[Segment]] | None,
        fields: dict[str, Any],
    ) -> None:
        if self._recorded:  # another choice of the same request
            candidates, place = self._recorded[:1], {"conversation": self.conversation_id}
        elif home := self._open_home():
            followed = sampled[0].follows if sampled else None
            nodes = filter(None, [followed, *self._earlier[:1], *home.nodes[-1:]])
            candidates = [node for node in nodes if node.turn.id in home.places]
            place = {"conversation": home.id, "user": self.ask.user if home.session else None}
        else:
            candidates, place = [], self._new_conversation()
        marks = self._marks.of_reply(reply)
        node = record_turn(
            self._messages,
            self._tools,
            sampled,
            candidates,
            reply=reply,
            marks=marks,
            **fields,
            **place,
        )
        await self._desk.journal.append(node.turn)
        self._recorded.append(node)
        self.conversation_id = node.turn.conversation

    def _whole_history(self, identity: Identity) -> list[Message]:
        book, ask = self._desk.book, self.ask
        before: list[Message] = []
        if ask.previous:
            home = book.by_turn.get(ask.previous)
            if home is None or not identity.may_see(home):
                message = f"no response has the id {ask.previous!r}: it may have expired"
                raise ApiError(
                    400, message, code="previous_response_not_found", param="previous_response_id"
                )
            before = book.node(ask.previous).messages()
            if not (ask.name or ask.user or home.session):
                self._caller = home.caller
        elif ask.resumes and (home := self._session or book.named(self._caller)) and home.nodes:
            before = home.nodes[-1].messages()
        if before and ask.messages[0]["role"] == "system":
            return [ask.messages[0], *before[before[0]["role"] == "system" :], *ask.messages[1:]]
        return before + ask.messages

    async def _redact(self) -> None:
        """Before the model sees them, since the record must hold exactly what it saw."""
        if redactor := self._desk.redactor:
            try:
                self._messages, self._tools = await asyncio.to_thread(
                    lambda: (
                        list(map(redactor.message, self._messages)),
                        redactor.tools(self._tools),
                    )
                )
            except RedactionFailed as error:
                self._set_aside("redaction_failed", str(error))

    def _set_aside(self, reason: str, cause: str) -> None:
        self._unrecorded = reason
        self._desk.announce(f"{cause}, so turns are served and not recorded")
        self.ask.notice("the redaction hook failed, so this turn is not recorded")

    def _prompt(self) -> Prompt:
        chat = self._desk.chat
        messages = [
            each | {"content": chat.as_plain_text(each["content"])}
            if each["role"] in ("user", "tool")
            else each
            for each in self._messages
        ]
        text = chat.render(messages, self._tools, self.ask.variables)
        return exact_prompt(chat, text, self._earlier, self._desk.context_length)

    def _find_home(self, recognised: Node | None) -> None:
        book = self._desk.book
        by_history = book.by_turn.get(recognised.turn.id) if recognised else None
        self._home = self._session or (
            book.named(self._caller) if self._caller.name else by_history
        )

    def _open_home(self) -> Conversation | None:
        """One that is too old or too long hands over to another, so that none is held for ever."""
        if self._caller.name:
            self._find_home(None)
        home, window = self._home, self._desk.settings.rating_window
        if home is None or home is self._session:
            return home
        held = self._desk.book.conversations.get(home.id) is home
        young = time.time() - home.began < _SHARE_OF_WINDOW * window
        return home if held and young and not home.full else None

    def _new_conversation(self) -> dict[str, Any]:
        continues = self._home.id if self._home else None
        suffix = secrets.token_hex(8)
        if self._caller.name:
            # First turns that race, perhaps on two gateways, then open the same conversation.
            moment = time.time() // min(_RACE_SECONDS, self._desk.settings.rating_window / 2)
            origin = repr((self._caller, continues, moment, self._desk.book.last_released))
            suffix = blake2b(origin.encode(), digest_size=8).hexdigest()
        return {"conversation": f"conv-{suffix}", "caller": self._caller, "continues": continues}

    async def _compute(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.to_thread(work, *arguments) if self._large else work(*arguments)
