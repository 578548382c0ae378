"""One request from its history to its turn on the log, whoever answers it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, Self, TypeVar

import numpy as np

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.chat_request import INSTRUCTIONS, ChatRequest, Json
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.errors import ApiError, LogDown, StoreDown
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.gateway.matching import ConversationMatch
from rollstream.producers.gateway.redaction import RedactionFailed, Redactor
from rollstream.producers.gateway.untrained import FORWARDED, REDACTED, UNRECORDED
from rollstream.producers.recorder.fingerprints import (
    DocumentFingerprints,
    Fingerprints,
    PrefilledFingerprints,
)
from rollstream.producers.recorder.prompts import Prompt, document_prompt, exact_prompt
from rollstream.producers.recorder.turn_tree import Node
from rollstream.producers.recorder.turns import record_turn
from rollstream.schemas.conversations import Attempt, Message, Unrecorded
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.rollouts import Segment
from rollstream.text.chat import Chat

T = TypeVar("T")
Sampled = tuple[Prompt, Sequence[Segment]]

# Above this many bytes, a request is prepared off the event loop.
_LARGE = 20_000
_DIGESTS_SOUGHT = 1024


class Exchange:
    """Finds a request's conversation, builds its prompt, and records its replies."""

    _fingerprints: Fingerprints
    _earlier: dict[Node, Message]

    def __init__(
        self, gateway: GatewayContext, identity: Identity, request: ChatRequest, partition: int = 0
    ) -> None:
        """`partition` of `turns` takes the conversation if it is a new one."""
        self.gateway, self.request, self._partition = gateway, request, partition
        self.began = time.time()
        self.attempt: Attempt | None = None
        self._recording: asyncio.Task[None] | None = None
        window = gateway.settings.rating_window
        self._match = ConversationMatch(gateway.store, identity, request, window)
        self.session = self._match.session
        kept = self._match.kept_history(request)
        lead = int(request.messages[0].get("name") == INSTRUCTIONS)
        self._messages = [*request.messages[:lead], *kept, *request.messages[lead:]]
        self._tools, self._variables = request.tools, request.variables
        self._large = request.size > _LARGE or bool(kept) or request.names_stored_items
        self._first_choice: Node | None = None
        self._unrecorded: str | None = None
        # Some agents always send it, and a task's rollout is nobody's private conversation.
        if not request.store and not (self.session and self.session.is_task):
            self._unrecorded = "store_false"
            request.notice(UNRECORDED["store_false"])

    async def begin(self) -> Self:
        """Finds the earlier turns that the history holds. It comes before all else."""
        if redactor := self.gateway.redactor:
            try:
                await asyncio.to_thread(self._redact_request, redactor)
            except RedactionFailed as error:
                self._redaction_failed(error)
        self._fingerprints = await self._compute(self._make_fingerprints)
        self._earlier = self.gateway.store.recognise(self._fingerprints)
        self._match.follow(next(iter(self._earlier), None))
        self._match.require_room_for_role(self.request.role)
        return self

    @property
    def partition(self) -> int:
        """Where its turn goes."""
        return home.partition if (home := self._match.home) else self._partition

    @property
    def quoted_partitions(self) -> set[int]:
        """Where the turns lie that its history holds. The prompt may go on from any of them."""
        holders = (self.gateway.store.by_turn.get(node.turn.id) for node in self._earlier)
        return {each.partition for each in holders if each}

    def unknown_digests(self) -> list[str]:
        """The history's digests that would count before any that the store has, in that order."""
        is_known = self.gateway.store.has_fingerprint
        digests = (each for _, own in self._fingerprints.of_history() for each in own)
        return list(takewhile(lambda each: not is_known(each), islice(digests, _DIGESTS_SOUGHT)))

    def announce(self, notice: str) -> None:
        """Tells the run too, since a stream's headers may have left already."""
        self.request.notice(notice)
        self.gateway.announce(notice, essential=True)

    @property
    def was_forwarded(self) -> bool | None:
        """Whether the provider has answered this conversation so far. None if nobody has."""
        home = self._match.home
        return home.nodes[-1].turn.forwarded if home and home.nodes else None

    async def prompt(self) -> Prompt:
        prompt = await self._compute(self._make_prompt)
        self._match.follow(prompt.follows)
        return prompt

    async def images_in(self, prompt: Prompt) -> tuple[bytes, ...]:
        """The prompt's images. Those of a history that the gateway keeps come from the store."""
        own, vision = self.request.images, self.gateway.chat.vision
        if not (vision and prompt.images):
            return ()
        digests = [each.digest for each in prompt.images]
        return await asyncio.to_thread(
            lambda: tuple(own.get(each) or vision.store.get(each) for each in digests)
        )

    async def record(self, reply: Message, sampled: Sampled | None, **fields: Any) -> None:
        """Returns once the turn is on the log, or counted as unrecorded. Raises LogDown."""
        if cause := FORWARDED if fields.get("forwarded") else fields.get("untrained"):
            self.announce(cause)
        self._recording = self.gateway.in_background(self._record(reply, sampled, fields))
        await asyncio.shield(self._recording)

    async def mark_undelivered(self) -> None:
        """Tells the log that the reply did not reach the client."""
        if self._recording:
            await asyncio.wait([self._recording])
        with suppress(LogDown):
            await self.gateway.turn_log.sync()
            first, home = self._first_choice, self._match.home
            name = first.turn.conversation if first else home.id if home else ""
            if held := self.gateway.store.conversations.get(name):
                await self.gateway.finalizer.mark(held, "undelivered", attempt=self.attempt)

    async def leave_unrecorded(self, reason: str) -> None:
        gateway, caller = self.gateway, self._match.caller
        gateway.unrecorded[reason] += 1
        user = None if reason == "forgotten" else caller.user
        if reason == "store_false":
            self.announce(UNRECORDED[reason])
        name = f"none-{secrets.token_hex(8)}"
        note = Unrecorded(conversation=name, owner=caller.owner, user=user, reason=reason)
        gateway.store.note_unrecorded(note)
        with suppress(LogDown):
            await gateway.turn_log.append(note, self.partition)

    def _make_fingerprints(self) -> Fingerprints:
        return Fingerprints(self._match.scope, self._messages)

    def _make_prompt(self) -> Prompt:
        chat = self.gateway.chat
        text = chat.render(self._messages, self._tools, self._variables)
        return exact_prompt(chat, text, self._earlier, self.gateway.context_length)

    def _redact_request(self, redactor: Redactor) -> None:
        """Redacts before the model sees it, since the record must hold exactly what it saw."""
        messages = list(map(redactor.message, self._messages))
        self._tools, self._variables = redactor.within([self._tools, self._variables])
        self._messages = messages

    async def _record(self, reply: Message, sampled: Sampled | None, fields: Json) -> None:
        gateway = self.gateway
        if gateway.chat.vision:  # a kept history would bring it back as an image
            reply = reply | {"content": reply["content"].replace(EDGE, "")}
        try:
            if gateway.redactor and not self._unrecorded:
                said, reply = reply, await asyncio.to_thread(gateway.redactor.message, reply)
                if said != reply and sampled:
                    sampled, fields["untrained"] = None, REDACTED
                    self.announce(REDACTED)
                    gateway.drop_turn(fields["id"], "redacted", REDACTED)
            if self._match.forgotten:
                self._unrecorded = "forgotten"
            if not self._unrecorded:
                await self._append(reply, sampled, fields)
        except RedactionFailed as error:
            self._redaction_failed(error)
        except (LogDown, StoreDown) as error:
            if gateway.settings.when_broker_down == "refuse":
                raise
            what = "broker" if isinstance(error, LogDown) else "store"
            self._unrecorded = f"{what}_down"
            self.request.notice(f"the {what} is out of reach, so this turn is not recorded")
        if self._unrecorded:
            await self.leave_unrecorded(self._unrecorded)

    async def _append(self, reply: Message, sampled: Sampled | None, fields: Json) -> None:
        caller = self._match.caller
        if self._first_choice is None:
            await self._store_images()
        marks = self._fingerprints.of_reply(reply)
        fields |= {"reply": reply, "marks": marks, "attempt": self.attempt}
        fields |= {"name": caller.name, "user": caller.user, "role": self.request.role}
        if first := self._first_choice:
            candidates, place = [first], {"conversation": first.turn.conversation}
        elif home := self._match.open_home():
            recognised = next(iter(self._earlier), None)
            nodes = [sampled and sampled[0].follows, recognised, *home.nodes[-1:]]
            candidates = [node for node in nodes if node and node.turn.id in home.places]
            place = {"conversation": home.id}
            quoted = (node.turn.id for node in self._earlier)
            fields["holds"] = [id for id in quoted if id in home.places and id not in home.held]
        else:
            candidates, place = [], self._match.new_conversation(self.partition)
        node = record_turn(self._messages, self._tools, sampled, candidates, **fields, **place)
        await self.gateway.turn_log.append(node.turn, self.partition)
        self._first_choice = first or node

    async def _store_images(self) -> None:
        """Stores the images as late as can be, since `forget` finds none of an unrecorded turn."""
        gateway = self.gateway
        if not (gateway.chat.vision and self.request.images):
            return
        await gateway.turn_log.sync()
        try:
            for data in self.request.images.values():
                await asyncio.to_thread(gateway.chat.vision.store.put, data)
        except RollstreamError as error:
            gateway.announce(f"the gateway cannot store images: {error}")
            raise StoreDown from error

    def _redaction_failed(self, error: RedactionFailed) -> None:
        self._unrecorded = "redaction_failed"
        self.gateway.announce(f"{error}, so turns are served and not recorded")
        self.request.notice("the redaction hook failed, so this turn is not recorded")

    async def _compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work) if self._large else work()


class PrefilledExchange(Exchange):
    """An exchange whose last message is the beginning of the reply.

    That beginning is part of the prompt, and so context. The turn's record has the whole reply.
    """

    _begun: Message

    def _make_fingerprints(self) -> Fingerprints:
        *self._messages, begun = self._messages
        self._begun = _with_open_reasoning(self.gateway.chat, begun)
        return PrefilledFingerprints(self._match.scope, self._messages, self._begun)

    def _make_prompt(self) -> Prompt:
        chat, begun = self.gateway.chat, self._begun
        text = chat.render_begun(self._messages, begun, self._tools, self._variables)
        prompt = exact_prompt(chat, text, self._earlier, self.gateway.context_length)
        return replace(prompt, within="answer" if begun["content"] else "reasoning")

    async def _record(self, reply: Message, sampled: Sampled | None, fields: Json) -> None:
        whole = dict(reply)
        for field in self._begun.keys() & {"content", "reasoning_content"}:
            whole[field] = self._begun[field] + reply.get(field, "")
        begun = len(self._begun["content"] or self._begun["reasoning_content"])
        await super()._record(whole, sampled, fields | {"prefilled": begun})


def _with_open_reasoning(chat: Chat, begun: Message) -> Message:
    """Takes a text that opens the reasoning, and does not close it, for the beginning of that."""
    text, form = begun["content"].lstrip(), chat.reasoning
    if form and text.startswith(tag := form.opening.strip()) and form.closing not in text:
        thought = text.removeprefix(tag).lstrip()
        return begun | {"content": "", "reasoning_content": thought}
    return begun


class DocumentExchange(Exchange):
    """An exchange that continues a text to which no template applies.

    In its record, what the client wrote is the user's, and what was sampled is the assistant's.
    """

    _text: str

    def _make_fingerprints(self) -> Fingerprints:
        self._text = self._messages[0]["content"]
        is_known = self.gateway.store.has_fingerprint
        return DocumentFingerprints(self._match.scope, self._text, is_known)

    def _make_prompt(self) -> Prompt:
        chat, given = self.gateway.chat, self.request.prompt_tokens
        # Ids stand as they are, unless the redaction hook has changed what they spell.
        if given and self._text == self.request.messages[0]["content"]:
            prompt = Prompt(self._text, np.array(given, np.int32), within="document")
        else:
            prompt = document_prompt(chat, self._text, self._earlier, self.gateway.context_length)
        if not len(prompt.tokens):
            raise ApiError(400, "prompt: it is empty", param="prompt")
        if chat.vision and np.isin(prompt.tokens, list(chat.vision.reserved)).any():
            raise ApiError(400, "prompt: it holds a token that stands for an image", param="prompt")
        self._messages = self._in_turns()
        return prompt

    def _in_turns(self) -> list[Message]:
        """Cuts the text into earlier turns and the rest, so that a record holds only the rest."""
        before = next((node.messages() for node in self._earlier), [])
        known = "".join(message["content"] for message in before)
        if not (before and self._text.startswith(known)):
            return self._messages
        rest = self._text[len(known) :]
        return [*before, {"role": "user", "content": rest}] if rest else before


async def begin_exchanges(
    gateway: GatewayContext, identity: Identity, request: ChatRequest, partition: int
) -> list[Exchange]:
    """The request's exchange, or one for each of its documents."""
    if not request.documents:
        kind = PrefilledExchange if request.prefilled else Exchange
        return [await kind(gateway, identity, request, partition).begin()]
    if gateway.settings.forward and len(request.documents) > 1:
        raise ApiError(400, "prompt: with gateway.forward, a request has one", param="prompt")
    requests = await asyncio.to_thread(_one_request_each, request, gateway.chat)
    return [await DocumentExchange(gateway, identity, each, partition).begin() for each in requests]


def _one_request_each(request: ChatRequest, chat: Chat) -> list[ChatRequest]:
    """A request for each document, with shared notices. `documents` is all text afterwards."""
    requests = []
    for number, given in enumerate(request.documents):
        tokens = None if isinstance(given, str) else given
        if tokens and max(tokens) >= chat.vocab_size:
            problem = f"prompt: {max(tokens)} is outside the vocabulary of {chat.vocab_size} tokens"
            raise ApiError(400, problem, param="prompt")
        request.documents[number] = text = given if isinstance(given, str) else chat.decode(given)
        message = {"role": "user", "content": text.replace(EDGE, "")}
        requests.append(replace(request, messages=[message], prompt_tokens=tokens))
    return requests
