"""Reading HTTP requests and writing responses, within the gateway's limits."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic_core import from_json, to_json

from rollstream.producers.gateway.chat_request import Json
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.dialects.interface import Event
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.errors import one_line
from rollstream.text.tool_calls import MAX_JSON_DEPTH

GATEWAY = web.AppKey("gateway", GatewayContext)
STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}

_MAX_VALUES = 250_000
_BODY_SECONDS = 60


def keys_in(request: web.Request) -> list[str]:
    """The request's keys, of which the first valid one counts."""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    bearer = bearer.strip() if scheme.lower() == "bearer" else ""
    # Anthropic's SDK sends both if its environment holds a token as well.
    return list(filter(None, [bearer, request.headers.get("x-api-key", "")])) or [""]


async def read_body(request: web.Request) -> bytes:
    megabytes = request.app[GATEWAY].settings.max_body_mb
    too_large = ApiError(413, f"the body is over gateway.max_body_mb ({megabytes:g} MB)")
    if (request.content_length or 0) > request.client_max_size:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise ApiError(400, f"the body cannot be read: {one_line(error)}") from None


async def json_body(request: web.Request, status: int = 400) -> Json:
    """Reads the body, where an empty one is `{}`. `status` is for one that is not JSON."""
    raw = (await read_body(request)).removeprefix(b"\xef\xbb\xbf")
    try:
        fields = from_json(raw.strip() or b"{}")
    except ValueError as error:
        raise ApiError(status, f"the body is not valid JSON: {one_line(error)}") from None
    if not isinstance(fields, dict):
        raise ApiError(status, "the body must be a JSON object")
    _require_simple(fields, status)
    return fields


def count_in(headers: Mapping[str, str], name: str) -> int:
    """A header's count, or 0 if it is missing or is no count."""
    text = headers.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


def encode_event(event: Event) -> bytes:
    name, data = event
    line = b"data: " + (data.encode() if isinstance(data, str) else to_json(data)) + b"\n\n"
    return (f"event: {name}\n".encode() if name else b"") + line


def _require_simple(fields: Json, status: int) -> None:
    level: list[Any] = [fields]
    count = 0
    for _ in range(MAX_JSON_DEPTH):
        if (count := count + sum(map(len, level))) > _MAX_VALUES:
            raise ApiError(status, f"the body holds over {_MAX_VALUES:,} values")
        values = (v for each in level for v in (each.values() if isinstance(each, dict) else each))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise ApiError(status, f"the body is nested over {MAX_JSON_DEPTH} levels deep")
