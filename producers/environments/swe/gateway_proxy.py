"""The sandbox's one way out: a Unix socket that leads to the gateway's model routes.

The session's key stays out here, or the agent could set its own reward.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from rollstream.schemas.conversations import IDEMPOTENCY_HEADER, RETRY_HEADER, RUNAWAY_STATUS

_MAX_BODY_BYTES = 32_000_000
_ROUTES = re.compile(
    r"(/v1){0,2}/((chat/)?completions|responses|messages(/count_tokens)?|models(/\w[\w:.-]*)?)"
)
_PASSED_ON = (
    "content-type",
    "anthropic-version",
    "anthropic-beta",
    "x-rollstream-role",
    RETRY_HEADER,
    IDEMPOTENCY_HEADER,
)


class GatewayProxy:
    def __init__(self, http: aiohttp.ClientSession, url: str, key: str) -> None:
        self._http, self._url, self._key = http, url, key
        self.gateway_failed = False
        """Whether the last request got no answer, which is none of the agent's doing."""
        self.used = False
        self._ending = asyncio.timeout(None)

    @asynccontextmanager
    async def open(self, socket: Path) -> AsyncIterator[None]:
        """Raises TimeoutError in its block if the agent keeps calling past `agent.max_calls`."""
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.UnixSite(runner, socket).start()
            async with self._ending:
                yield
        finally:
            await runner.cleanup()

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        if not _ROUTES.fullmatch(request.path):
            raise web.HTTPNotFound(text="only the model's routes lead out of the sandbox")
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        headers["authorization"] = f"Bearer {self._key}"
        body, response = await request.read(), web.StreamResponse(status=502)
        self.used = True
        try:
            async with self._http.request(
                request.method,
                self._url + request.path,
                data=body,
                headers=headers,
                timeout=aiohttp.ClientTimeout(),
            ) as answer:
                self.gateway_failed = answer.status >= 500
                if answer.status == RUNAWAY_STATUS:
                    with suppress(RuntimeError):  # the block is ending already
                        self._ending.reschedule(0)
                response.set_status(answer.status)
                response.content_type = answer.content_type
                with suppress(aiohttp.ClientConnectionResetError):  # the agent has hung up
                    await response.prepare(request)
                    async for chunk in answer.content.iter_any():
                        await response.write(chunk)
        except aiohttp.ClientError:
            self.gateway_failed = True
        return response
