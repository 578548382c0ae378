"""Passes the browser's requests on to the Kafka UI, unless another origin has made them.

Kafbat UI allows every origin, with credentials, and has no setting for that. Its session cookie is
no defence against a page on another port of the same host.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from rollstream.log.health import HEARTBEAT_SECONDS
from rollstream.log.health_file import show_health

PORT = 8080
MAX_BODY_BYTES = 2**20
_HOSTS = ("127.0.0.1", "localhost")
_NOT_PASSED_ON = ("access-control-", "connection", "keep-alive", "transfer-encoding")


async def serve_proxy(upstream: str) -> NoReturn:
    async with open_proxy(upstream, "0.0.0.0", PORT):
        while True:
            show_health()
            await asyncio.sleep(HEARTBEAT_SECONDS)


@asynccontextmanager
async def open_proxy(upstream: str, host: str, port: int) -> AsyncIterator[int]:
    """Serves the proxy, and yields the port that it listens on."""

    async def forward(request: web.Request) -> web.StreamResponse:
        if not _is_own(request):
            raise web.HTTPForbidden(text="the Kafka UI answers only its own pages, on 127.0.0.1")
        try:
            answer = await session.request(
                request.method,
                URL(upstream + request.rel_url.raw_path_qs, encoded=True),
                headers=_passed_on(request.headers),
                data=await request.read() or None,
                allow_redirects=False,
            )
        except aiohttp.ClientError:
            raise web.HTTPBadGateway(text="the Kafka UI does not answer yet") from None
        async with answer:
            response = web.StreamResponse(status=answer.status, headers=_passed_on(answer.headers))
            await response.prepare(request)
            with suppress(ConnectionResetError):  # the page was closed
                async for chunk in answer.content.iter_any():  # messages come as an event stream
                    await response.write(chunk)
        return response

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", forward)
    async with aiohttp.ClientSession(
        cookie_jar=aiohttp.DummyCookieJar(),  # or one browser's login would serve for all
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
        timeout=aiohttp.ClientTimeout(connect=10),
    ) as session:
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
            yield runner.addresses[0][1]
        finally:
            await runner.cleanup()


def _is_own(request: web.Request) -> bool:
    """Whether the UI's own page made the request. Another site may only link to it."""
    headers, own = request.headers, f"http://{request.host}"
    is_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
    return (
        request.host.partition(":")[0] in _HOSTS
        and headers.get("Origin", own) == own
        and (headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin") or is_link)
    )


def _passed_on(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return CIMultiDict(
        (k, v) for k, v in headers.items() if not k.lower().startswith(_NOT_PASSED_ON)
    )
