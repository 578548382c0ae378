"""Passing a request to a hosted provider as it is, and recording the reply's text."""

import asyncio
import os
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
from aiohttp import web
from pydantic_core import from_json, to_json

from rollstream.producers.gateway.chat_request import Json
from rollstream.producers.gateway.dialects import messages
from rollstream.producers.gateway.dialects.interface import Dialect
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.transport import GATEWAY, STREAM_HEADERS, encode_event
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.agents import ForwardSettings

PROVIDER = web.AppKey("provider", aiohttp.ClientSession)
MAX_ANSWER_BYTES = 64 * 10**6

_PASSED_ON = ("anthropic-version", "anthropic-beta", "openai-beta")
_PASSED_BACK = ("content-type", "retry-after", "x-request-id", "request-id")
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, StopIteration)


def provider_key(settings: ForwardSettings) -> str:
    if not (key := os.environ.get(settings.key_env, "").strip()):
        raise InputError(f"gateway.forward.key_env names {settings.key_env}, which is not set")
    return key


async def forward(
    dialect: Dialect, http_request: web.Request, body: Json, exchange: Exchange
) -> web.StreamResponse:
    settings = http_request.app[GATEWAY].settings.forward
    assert settings is not None
    if exchange.request.resumes or exchange.request.names_stored_items:
        # The provider sees one customer, so it would show one key another's conversation.
        problem = "conversation and item_reference are not forwarded: use previous_response_id"
        raise ApiError(400, problem, code="unsupported_parameter")
    given = http_request.headers
    headers = {name: given[name] for name in _PASSED_ON if name in given}
    headers["content-type"] = "application/json"
    url = settings.url.rstrip("/")
    if dialect is messages.DIALECT:
        url, headers["x-api-key"] = url.removesuffix("/v1") + "/v1", provider_key(settings)
    else:
        headers["authorization"] = f"Bearer {provider_key(settings)}"
    data = to_json(body | ({"model": settings.model} if settings.model else {}))
    timeout = aiohttp.ClientTimeout(total=None, connect=30, sock_read=settings.timeout)
    relay = _Relay(dialect, http_request, exchange)
    try:
        # A redirect would take the provider's key elsewhere.
        async with http_request.app[PROVIDER].post(
            url + dialect.path, data=data, headers=headers, timeout=timeout, allow_redirects=False
        ) as answer:
            streams = answer.status == 200 and answer.content_type == "text/event-stream"
            return await (relay.stream(answer) if streams else relay.whole(answer))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _unreachable(error) from error


def _unreachable(error: Exception) -> ApiError:
    problem = f"the provider did not answer ({type(error).__name__})"
    return ApiError(502, problem, code="provider_unreachable")


class _Relay:
    def __init__(self, dialect: Dialect, http_request: web.Request, exchange: Exchange) -> None:
        self._dialect, self._http_request, self._exchange = dialect, http_request, exchange
        self._gateway = http_request.app[GATEWAY]

    async def whole(self, answer: aiohttp.ClientResponse) -> web.Response:
        raw = b"".join([chunk async for chunk in _chunks(answer)])
        if answer.status in (401, 403):  # its message may quote the provider's key
            raise ApiError(502, f"the provider refused the gateway's key ({answer.status})")
        if answer.status == 200:
            await self._record(lambda: from_json(raw))
        headers = {name: answer.headers[name] for name in _PASSED_BACK if name in answer.headers}
        return web.Response(body=raw, status=answer.status, headers=headers)

    async def stream(self, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        """Relays events. Those that end the reply are held back until its turn is on the log."""
        response = web.StreamResponse(headers=STREAM_HEADERS)
        await response.prepare(self._http_request)
        events: list[Json] = []
        held = b""
        try:
            async for raw in _events(answer):
                closing = False
                with suppress(*_MALFORMED):
                    lines = (line[5:] for line in raw.splitlines() if line.startswith(b"data:"))
                    closing = self._dialect.is_closing(event := from_json(b"\n".join(lines)))
                    events.append(event)
                if held or closing:
                    held += raw
                else:
                    await response.write(raw)
            await self._record(lambda: self._dialect.assemble(events))
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            cause = error if isinstance(error, ApiError) else _unreachable(error)
            held = encode_event(self._dialect.writer(self._exchange.request, "", 0).failure(cause))
            self._gateway.unrecorded["stream_broken"] += 1
        except asyncio.CancelledError:
            self._gateway.unrecorded["stream_broken"] += 1
            raise
        with suppress(ConnectionError):
            await response.write(held)
        return response

    async def _record(self, response: Callable[[], Json]) -> None:
        try:
            id = (whole := response())["id"]
            first, *others = self._dialect.read_answer(whole)
        except _MALFORMED:
            await self._exchange.leave_unrecorded("unreadable_answer")
            return
        if not isinstance(id, str) or not 0 < len(id) <= 200 or id in self._gateway.store.by_turn:
            id = self._dialect.id_prefix + secrets.token_hex(16)
        for number, (message, cut) in enumerate([first, *others]):
            own, finish = f"{id}.{number}" if number else id, "length" if cut else "stop"
            await self._exchange.record(message, None, id=own, finish=finish, forwarded=True)


async def _chunks(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in answer.content.iter_any():
        if (size := size + len(chunk)) > MAX_ANSWER_BYTES:
            raise ApiError(502, f"the provider's answer is over {MAX_ANSWER_BYTES // 10**6} MB")
        yield chunk


async def _events(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    unread = b""
    async for chunk in _chunks(answer):
        *whole, unread = _EVENT_END.split(unread + chunk)
        for event in whole:
            yield event + b"\n\n"
    if unread:
        yield unread
