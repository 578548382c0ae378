"""Requests to an inference server over HTTP, and the errors that they end in."""

import asyncio
import copy
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, ClassVar, Self

import aiohttp

from rollstream.engines.servers.keys import admin_key_variable, api_key_variable, given_api_key
from rollstream.engines.servers.labels import is_adapter
from rollstream.schemas.errors import InputError, RollstreamError, one_line
from rollstream.schemas.recipe.hosts import ServerSettings

ANSWER_SECONDS = 30
MAX_ANSWER_BYTES = 2**28

Json = dict[str, Any]


class ServerDown(RollstreamError):
    """The server gave no usable answer, and may be back later."""


class ServerRefused(InputError):
    """The server refused a request, and would refuse it again."""


class KeyRefused(InputError):
    pass


class ServerStateError(RollstreamError):
    """The server's weights can no longer be trusted."""


def open_session() -> aiohttp.ClientSession:
    # A server closes an idle connection after 5 s.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector)


class ServerClient:
    kind: ClassVar[type[ServerSettings]]
    generate_path: ClassVar[str]
    adapter_field: ClassVar[str]
    """Where a generation names its adapter."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        admin_key: str = "",
        api_key: Callable[[], str] | None = None,
    ) -> None:
        self.url = url.rstrip("/")
        self.adapter: str | None = None
        """Every generation asks for it."""
        self._session = session
        self._admin_key = admin_key
        self._api_key = api_key or partial(given_api_key, self.kind.engine)

    def __str__(self) -> str:
        return f"the {self.kind.title} server at {self.url}"

    def with_adapter(self, adapter: str | None) -> Self:
        """A copy, so that requests which are under way still know their own."""
        other = copy.copy(self)
        other.adapter = adapter
        return other

    def label_used(self, label: object) -> str:
        """The label of the weights behind an answer. A request keeps its adapter after updates."""
        same_run = str(label).split("/")[0] == str(self.adapter).split("/")[0]
        return self.adapter if self.adapter and is_adapter(label) and same_run else str(label)

    async def get(self, path: str) -> Json:
        async with self._request(path, None, ANSWER_SECONDS) as response:
            return self._parse(await self._read(response))

    async def admin(self, path: str, body: Json, seconds: float = ANSWER_SECONDS) -> None:
        async with self._request(path, body, seconds, admin=True):
            pass

    async def complete(self, body: Json) -> Json:
        """A generation that is not streamed."""
        async with self._request(self.generate_path, body, None) as response:
            return self._parse(await self._read(response))

    async def generate(self, body: Json) -> AsyncGenerator[Json]:
        """A stream's events, or else the one reply. Closing this ends the generation."""
        if not body["stream"]:
            yield await self.complete(body)
            return
        async with self._request(self.generate_path, body, None) as response:
            rest = bytearray()
            async for chunk in response.content.iter_any():
                rest += chunk
                # An event with experts has many chunks, and is searched only once.
                *lines, rest = rest.split(b"\n") if b"\n" in chunk else [rest]
                self._limit(len(rest))
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield self._event(self._parse(line.removeprefix(b"data: ")))

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, seconds: float | None, *, admin: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        key = self._admin_key if admin else self._api_key()
        if self.adapter and body and path == self.generate_path:
            body = body | {self.adapter_field: self.adapter}
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=aiohttp.ClientTimeout(seconds, sock_connect=10),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise self._failure(path, response.status, await self._read(response), admin)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerDown(f"{self} does not answer: {str(error) or 'timed out'}") from error

    def _failure(self, path: str, status: int, body: bytes, admin: bool) -> RollstreamError:
        engine = self.kind.engine
        admin_variable = admin_key_variable(engine)
        if status == 403 and admin:
            return KeyRefused(f"{self} takes no updates: start it with {admin_variable} set")
        if status == 401 and admin:
            return KeyRefused(f"{self} refused the key: set {admin_variable} to the server's")
        if status in (401, 403):
            return KeyRefused(
                f"{self} refused the key: set {api_key_variable(engine)} to the server's. "
                f"One that the run started has it in <run.dir>/{engine}.key"
            )
        try:
            cause = _message(json.loads(body))
        except ValueError:
            cause = body.decode(errors="replace")
        kind = self._kind_of(status, cause)
        return kind(f"{self} answered {path} with {status}: {one_line(cause, 500)}")

    def _event(self, event: Json) -> Json:
        """Raises for an event that holds an error, since a stream answers 200 whatever is wrong."""
        if error := event.get("error"):
            cause = _message(event)
            kind = self._kind_of(error.get("code") if isinstance(error, dict) else None, cause)
            raise kind(f"{self} ended a reply: {one_line(cause, 500)}")
        return event

    def _kind_of(self, status: object, cause: str) -> type[RollstreamError]:
        """The error for a status. A server without the adapter has restarted or moved on."""
        lacks_adapter = self.adapter is not None and self.adapter in cause
        return ServerRefused if status == 400 and not lacks_adapter else ServerDown

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            self._limit(len(body))
        return bytes(body)

    def _limit(self, size: int) -> None:
        if size > MAX_ANSWER_BYTES:
            raise ServerDown(f"{self} sent an answer of over {MAX_ANSWER_BYTES >> 20} MB")

    def _parse(self, text: bytes | bytearray) -> Json:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise ServerDown(f"{self} sent something that is no JSON object") from None


def _message(answer: object) -> str:
    keys = ("error", "error_message", "message")
    while isinstance(answer, dict) and (inner := next(filter(None, map(answer.get, keys)), None)):
        answer = inner
    return str(answer)


async def see_through(request: Awaitable[None]) -> None:
    """Awaits an update even when cancelled, for a while: SGLang dies if its client hangs up."""
    task = asyncio.ensure_future(request)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(RollstreamError, TimeoutError):
            await asyncio.wait_for(task, ANSWER_SECONDS)
        raise
