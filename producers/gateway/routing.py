"""One request's way to its conversation, on a gateway that reads all of `turns`."""

from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler

from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.errors import ApiError, LogDown
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.keys import Identity, identify
from rollstream.producers.gateway.questions import Finding, Question, findings
from rollstream.producers.gateway.ratings import Target
from rollstream.producers.gateway.transport import GATEWAY, keys_in


class Route:
    """With one partition, every request is where it belongs. `SharedRoute` is for several.

    There, `identity` and each method named `to_…` may end the handler and have it run on another
    gateway. So a handler calls them before it changes anything.
    """

    def __init__(self, request: web.Request) -> None:
        self._request, self._gateway = request, request.app[GATEWAY]
        self._store = self._gateway.store
        self._needs_log = True

    async def serve(self, handler: Handler) -> web.StreamResponse:
        return await handler(self._request)

    async def sync(self) -> None:
        await self._gateway.turn_log.sync()

    async def identity(self, *, needs_log: bool = True) -> Identity:
        """Whom the key stands for, with its session."""
        return await self.verify(needs_log=needs_log)

    async def verify(self, *, needs_log: bool = True) -> Identity:
        """Whom the key stands for, perhaps without its session. The request stays here."""
        return await self.holder_of(await self._key(needs_log))

    async def holder_of(self, key: str) -> Identity:
        return identify(self._store, self._gateway.admin_digest, key)

    async def ask(self, question: Question) -> list[Finding]:
        """What all partitions have to say."""
        return list(findings(self._store, question))

    async def to_references(self, identity: Identity, ids: list[str], previous: object) -> None:
        """Goes where these responses are in the store."""

    async def to_conversation(self, identity: Identity, request: ChatRequest) -> int:
        """Goes where the conversation should be, and returns that partition."""
        return 0

    async def to_history(self, exchange: Exchange) -> bool:
        """Goes where the history's last recorded reply is. Says if the store has just got it."""
        return False

    async def keep(self, exchanges: list[Exchange]) -> None:
        """Keeps their conversations in the store until the request ends."""

    async def to_target(self, identity: Identity, target: Target) -> None:
        """Goes where the turn is that a rating or a transcript means."""

    async def to_new_session(self, key: str | None, group: str | None) -> int:
        """Goes where the session is to be, and returns that partition."""
        return 0

    async def stay(self) -> int:
        """A partition for a new session on this gateway."""
        return 0

    async def is_begun_elsewhere(self, group: str, slot: int) -> bool:
        return False

    async def _key(self, needs_log: bool) -> str:
        """The key that counts, as of the log's end: another gateway may have served it before."""
        self._needs_log = needs_log or self._gateway.settings.when_broker_down == "refuse"
        try:
            await self.sync()
        except LogDown:
            if self._needs_log:
                raise
        *others, last = keys_in(self._request)
        for key in others:
            try:
                await self.holder_of(key)
            except LogDown:
                raise
            except ApiError:
                continue
            return key
        return last


ROUTE: ContextVar[Route] = ContextVar("route")
"""That of the request which is being handled."""
