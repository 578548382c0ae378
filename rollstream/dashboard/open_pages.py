"""The pages that are open, so that each can draw the run's end before its server goes.

Each holds a WebSocket: a hidden tab has its timers slowed down, but still hears a message.
"""

import asyncio
from contextlib import suppress

from aiohttp import web

from rollstream.retry import wait_until

_PING_SECONDS = 30


class OpenPages:
    def __init__(self) -> None:
        self._sockets: set[web.WebSocketResponse] = set()

    def __len__(self) -> int:
        return len(self._sockets)

    async def hold(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(heartbeat=_PING_SECONDS, max_msg_size=1024, timeout=0.1)
        await socket.prepare(request)
        self._sockets.add(socket)
        try:
            await socket.receive()
        finally:
            self._sockets.discard(socket)
        return socket

    async def tell_of_the_end(self, failure: str | None) -> None:
        """Returns once every page has refreshed itself, which it shows by closing its socket."""
        for socket in list(self._sockets):
            with suppress(ConnectionError):
                await socket.send_json({"failure": failure})
        await wait_until(lambda: not self._sockets)

    async def close(self, _: web.Application) -> None:
        await asyncio.gather(*(socket.close() for socket in list(self._sockets)))
