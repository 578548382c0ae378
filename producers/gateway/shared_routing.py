"""One request's way to its conversation, when gateways divide the partitions of `turns`.

A request goes to the gateway that reads its partition. If that one is out of reach, or the request
has been passed on twice, the gateway that has it reads the partition itself.
"""

import asyncio
import hmac
import random
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from aiohttp import web
from aiohttp.typedefs import Handler

from rollstream.producers.gateway import placement
from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.errors import ApiError, LogDown
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.keys import Identity, digest_of, identify
from rollstream.producers.gateway.peers import MISDIRECTED, TOKEN_HEADER, PeerGateway, token_for
from rollstream.producers.gateway.questions import (
    LIVE,
    UNRECORDED,
    Answer,
    Finding,
    Question,
    findings,
)
from rollstream.producers.gateway.ratings import Target, require_one_caller, require_recorded
from rollstream.producers.gateway.relay import RELAY_HEADER, relay
from rollstream.producers.gateway.routing import ROUTE, Route
from rollstream.producers.gateway.share import SHARE
from rollstream.producers.gateway.transport import json_response, read_body
from rollstream.schemas.base import ticket_number

_MAX_HOPS = 2
# A larger body is read only once its key is known to be valid.
_SMALL_BODY = 2**18
_MAX_ID = 256


class _Elsewhere(Exception):
    def __init__(self, peer: PeerGateway, partition: int) -> None:
        self.peer, self.partition = peer, partition


class SharedRoute(Route):
    def __init__(self, request: web.Request) -> None:
        super().__init__(request)
        self._share = request.app[SHARE]
        self._count = self._share.turn_log.partitions
        self._held: set[int] = set()
        self._synced_after: int | None = None
        self._sent_for: int | None = None
        self._hops = 0
        self._by_history = False
        self._from_peer = TOKEN_HEADER in request.headers
        if self._from_peer:
            token = token_for(self._share.turn_log.writer, self._gateway.admin_digest)
            given = request.headers[TOKEN_HEADER].encode(errors="replace")
            if not hmac.compare_digest(given, token.encode()):
                raise ApiError(MISDIRECTED, "this request is meant for another gateway")
            if sent := request.headers.get(RELAY_HEADER):
                self._sent_for, self._hops = map(int, sent.split())

    async def serve(self, handler: Handler) -> web.StreamResponse:
        try:
            while True:
                try:
                    return await handler(self._request)
                except _Elsewhere as moved:
                    peer, partition = moved.peer, moved.partition
                self._release()
                if (
                    answer := await relay(self._request, peer, partition, self._hops + 1)
                ) is not None:
                    return answer
                peer.reachable = False
                self._share.redivide()
        finally:
            self._release()

    async def sync(self) -> None:
        take_ups = self._share.turn_log.take_ups
        try:
            await super().sync()
        except LogDown:
            self._share.redivide()  # the others that have no log count again
            raise
        self._synced_after = take_ups

    async def identity(self, *, needs_log: bool = True) -> Identity:
        key = await self._key(needs_log)
        digest, request = digest_of(key), self._request
        stored = self._store.keys.get(digest)
        if stored or not key or self._is_admin(digest):
            identity = await self.holder_of(key)
            if not (stored and stored.has_sessions and LIVE in await self._session_labels(digest)):
                return Identity(digest, None, True) if stored else identity
        elif (request.content_length or 0) > _SMALL_BODY or any(
            name in request.headers for name in ("transfer-encoding", "content-encoding")
        ):
            await self.holder_of(key)
        await self._enter(home := placement.partition_of_digest(digest, self._count))
        if not (stored or self._share.turn_log.holds(home)):
            raise LogDown  # it may be a session's
        return identify(self._store, self._gateway.admin_digest, key)

    async def holder_of(self, key: str) -> Identity:
        digest = digest_of(key)
        is_known = digest in self._store.keys or digest in self._store.sessions
        if key and not (is_known or self._is_admin(digest)):
            if await self._session_labels(digest):
                return Identity(digest)
            home = placement.partition_of_digest(digest, self._count)
            if not (self._share.peer_for(home) or self._share.turn_log.holds(home)):
                raise LogDown
        return await super().holder_of(key)

    async def ask(self, question: Question, among: Iterable[int] | None = None) -> list[Finding]:
        asked: dict[PeerGateway | None, list[int]] = defaultdict(list)
        for partition in range(self._count) if among is None else among:
            asked[self._share.peer_for(partition)].append(partition)

        async def ask_one(peer: PeerGateway | None, partitions: list[int]) -> list[Finding]:
            # Without the log, what the other has in its store must do.
            own = question.model_copy(update={"partitions": [] if self._is_blind else partitions})
            if peer and (answer := await peer.ask(own, self._gateway.settings.log_timeout)):
                return answer.found
            if peer and self._is_blind:
                return []
            await self._hold(partitions)
            return list(findings(self._store, question))

        answers = await asyncio.gather(*map(ask_one, asked, asked.values()), return_exceptions=True)
        found = []
        for answer in answers:  # all have ended, so none holds a partition after the request
            if isinstance(answer, BaseException):
                raise answer
            found += answer
        return found

    async def answer(self) -> Answer:
        """Answers the question of another gateway."""
        if not self._from_peer:
            raise ApiError(401, "this route is for the run's other gateways")
        question = Question.model_validate_json(await read_body(self._request))
        await self._hold(question.partitions)
        found = list(findings(self._store, question))
        turn_log, share = self._share.turn_log, self._share.assigned
        return Answer(gateway=turn_log.writer, share=share, found=found, log_down=turn_log.down)

    async def to_references(self, identity: Identity, ids: list[str], previous: object) -> None:
        if ids and not identity.session and self._sent_for is None:
            await self._to_turn(ids[-1])
        await self._hold_turns([*ids, previous] if isinstance(previous, str) else ids)

    async def to_conversation(self, identity: Identity, request: ChatRequest) -> int:
        if identity.owner is None:
            return 0  # it is refused
        if identity.session:
            partition = identity.session.partition
        elif request.name:
            partition = placement.partition_of_name(identity.owner, request.name, self._count)
        elif request.previous:
            return await self._to_turn(request.previous) or 0
        else:
            self._by_history = not request.documents
            partition = placement.partition_of_opening(identity.owner, request, self._count)
            if self._by_history and self._sent_for is not None:
                partition = self._sent_for
        await self._enter(partition)
        await self._hold_turns([request.previous] if request.previous else [])
        return partition

    async def to_history(self, exchange: Exchange) -> bool:
        """The opening may have been rewritten, as when an agent compacts its history."""
        if not (self._by_history and (digests := exchange.unknown_digests())):
            return False
        if found := await self.ask(Question(fingerprints=digests)):
            await self._enter(max(found, key=attrgetter("rank")).partition)
        return bool(found)

    async def keep(self, exchanges: list[Exchange]) -> None:
        await self._hold(
            {p for each in exchanges for p in (each.partition, *each.quoted_partitions)}
        )

    async def to_target(self, identity: Identity, target: Target) -> None:
        if identity.session and not identity.long_lived:
            return  # all that this key can see lies with its session
        if target.interaction_id:
            await self._to_turn(target.interaction_id)
        elif self._sent_for is not None and not identity.session:
            await self._enter(self._sent_for)
        elif target.conversation_id or not identity.session:
            await self._to_latest(identity, target)

    async def to_new_session(self, key: str | None, group: str | None) -> int:
        if key:
            partition = placement.partition_of_digest(digest_of(key), self._count)
        elif (ticket := ticket_number(group or "")) is not None:
            partition = ticket % self._count  # a group's rollouts share an engine's prefix cache
        else:
            partition = random.randrange(self._count) if self._sent_for is None else self._sent_for
        await self._enter(partition)
        return partition

    async def stay(self) -> int:
        await self._hold([partition := random.choice(self._share.own or range(self._count))])
        return partition

    async def is_begun_elsewhere(self, group: str, slot: int) -> bool:
        await self.sync()  # the request may have waited long for a task
        return bool(await self.ask(Question(slot=(group, slot))))

    @property
    def _is_blind(self) -> bool:
        """Whether it serves without the log, and so can take up no partition."""
        return self._share.turn_log.down and not self._needs_log

    def _is_admin(self, digest: str) -> bool:
        return hmac.compare_digest(digest, self._gateway.admin_digest)

    async def _session_labels(self, digest: str) -> list[str]:
        home = placement.partition_of_digest(digest, self._count)
        return [each.label for each in await self.ask(Question(session=digest), [home])]

    async def _to_latest(self, identity: Identity, target: Target) -> None:
        plain = Target(**target.model_dump(include=set(Target.model_fields)))
        found = await self.ask(Question(target=plain, owner=identity.owner))
        if not (meant := [each for each in found if each.label != UNRECORDED]):
            return
        latest = max(meant, key=attrgetter("rank"))
        if target.conversation_id:
            require_one_caller(target.conversation_id, {each.label for each in meant})
        else:
            require_recorded(latest.rank, max(each.rank for each in found))
        await self._enter(latest.partition)

    async def _to_turn(self, id: str) -> int | None:
        """Goes where the turn is, if anywhere, and returns that partition."""
        likely = placement.likely_partition_of_id(id, self._count)
        if id not in self._store.by_turn and self._sent_for is None and likely is not None:
            await self._enter(likely)
        if (partition := await self._partition_of_turn(id)) is not None:
            await self._enter(partition)
        return partition

    async def _hold_turns(self, ids: list[str]) -> None:
        """Gets turns into the store that a request quotes from other conversations."""
        for id in dict.fromkeys(ids):
            if (partition := await self._partition_of_turn(id)) is None:
                return  # it is refused
            await self._hold([partition])

    async def _partition_of_turn(self, id: str) -> int | None:
        if conversation := self._store.by_turn.get(id):
            return conversation.partition
        if not 0 < len(id) <= _MAX_ID:
            return None
        found = await self.ask(Question(target=Target(interaction_id=id)))
        return next((each.partition for each in found if each.label != UNRECORDED), None)

    async def _enter(self, partition: int) -> None:
        peer = self._share.peer_for(partition)
        if peer and partition != self._sent_for and self._hops < _MAX_HOPS:
            raise _Elsewhere(peer, partition)
        await self._hold([partition])

    async def _hold(self, partitions: Iterable[int]) -> None:
        """Keeps them in the store until the request ends, with all that came before it."""
        if not (new := set(partitions) - self._held):
            return
        self._held |= new
        try:
            await self._share.acquire(new)
            if self._synced_after != self._share.turn_log.take_ups:
                await self.sync()
        except LogDown:
            if not self._is_blind:
                raise

    def _release(self) -> None:
        self._share.release(self._held)
        self._held = set()


async def answer_peer(request: web.Request) -> web.Response:
    route = ROUTE.get()
    assert isinstance(route, SharedRoute)
    return json_response(await route.answer())
