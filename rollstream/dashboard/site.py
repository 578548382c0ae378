"""The HTTP server. It stays up while the runs behind it are closed and opened again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from aiohttp import web

from rollstream.concurrency import first_to_end, gather_or_cancel
from rollstream.dashboard.access import Access, Handler, admin_key_of
from rollstream.dashboard.area import Area, json_response
from rollstream.dashboard.conversations import Conversations
from rollstream.dashboard.flow import Flow
from rollstream.dashboard.groups import Groups
from rollstream.dashboard.held_out import HeldOut
from rollstream.dashboard.open_pages import OpenPages
from rollstream.dashboard.view import Overview, RunView
from rollstream.producers.gateway.errors import ApiError
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.addresses import is_loopback, local_url
from rollstream.schemas.errors import InputError, RollstreamError

USUAL_PORT = 8500
_AREAS = (Flow, Groups, HeldOut, Conversations)
_PAGE = Path(__file__).with_name("page")
_MAX_BODY_BYTES = 65_536
_REOPEN_SECONDS = 20
_CATCH_UP_SECONDS, _REFRESH_SECONDS = 3, 5
_REOPENING = "the run is being opened again, since it has just started or ended"


class Site:
    def __init__(self, access: Access) -> None:
        self.url = ""
        """With the token."""
        self._access, self._pages = access, OpenPages()
        self._compared: dict[int, RunView] = {}
        self._views: list[RunView] = []
        self._areas: list[Area] = []
        self._routes: dict[tuple[str, str], Handler] = {}
        self._is_open, self._has_closed = asyncio.Event(), asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(cls, host: str, port: int | None) -> AsyncIterator[Self]:
        site = cls(access := Access(is_loopback(host)))
        app = web.Application(middlewares=[access.middleware], client_max_size=_MAX_BODY_BYTES)
        app.add_routes([web.get("/", _front), web.static("/page", _PAGE)])
        app.router.add_get(access.socket_path, site._pages.hold)
        app.router.add_get("/api/socket", site._socket)
        app.router.add_route("*", "/api/{route:.*}", site._answer)
        app.on_shutdown.append(site._pages.close)
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.2)).setup()
        try:
            site.url = f"{await _listen(runner, host, port)}/?token={access.token}"
            yield site
        finally:
            await runner.cleanup()
            for view in site._compared.values():
                await view.close()

    async def compare_with(self, number: int, view: RunView) -> None:
        """Shows another run's curves at that place, and closes the view that was there."""
        old, self._compared[number] = self._compared.get(number), view
        self._list_compared()
        if old:
            await old.close()

    def _list_compared(self) -> None:
        self._views[1:] = [view for _, view in sorted(self._compared.items())]

    @asynccontextmanager
    async def showing(self, run: AttachedRun) -> AsyncIterator[None]:
        """Answers for this run, the first of the page. Outside this, requests wait."""
        self._access.key = admin_key_of(run.recipe)
        async with AsyncExitStack() as stack:
            self._views = [view := RunView(run)]
            stack.push_async_callback(view.close)
            self._list_compared()
            self._areas = [area([run], stack) for area in _AREAS]
            routes = Overview(self._views).routes() + [r for a in self._areas for r in a.routes()]
            self._routes = {(each.method, each.path): each.handler for each in routes}
            self._has_closed = asyncio.Event()
            self._is_open.set()
            try:
                yield
            finally:
                self._is_open.clear()
                self._has_closed.set()

    async def finish(self, failure: str | None) -> None:
        """Gives the open pages, if any, a few seconds to draw the run as it has ended.

        They are told the `failure`, which is not on the log if the broker has caused it.
        """
        if not self._pages:
            return
        with suppress(TimeoutError, RollstreamError):
            reading = [self._views[0].catch_up(), *(area.catch_up() for area in self._areas)]
            await asyncio.wait_for(gather_or_cancel(reading), _CATCH_UP_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._pages.tell_of_the_end(failure), _REFRESH_SECONDS)

    async def _socket(self, _: web.Request) -> web.Response:
        return json_response({"path": self._access.socket_path[1:]})

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        """Asks the run that is open. If that closes meanwhile, its broker may never answer."""
        while True:
            try:
                async with asyncio.timeout(_REOPEN_SECONDS):
                    await self._is_open.wait()
            except TimeoutError:
                raise RollstreamError(_REOPENING) from None
            if (handler := self._routes.get((request.method, request.path))) is None:
                raise ApiError(404, f"the dashboard has no {request.method} {request.path:.200}")
            response = await first_to_end(_call(handler, request), _none_after(self._has_closed))
            if response is not None:
                return response
            if request.method == "POST":  # it may have been carried out
                raise RollstreamError(_REOPENING)


async def _call(handler: Handler, request: web.Request) -> web.StreamResponse | None:
    return await handler(request)


async def _none_after(event: asyncio.Event) -> web.StreamResponse | None:
    await event.wait()
    return None


async def _front(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_PAGE / "index.html")


async def _listen(runner: web.AppRunner, host: str, port: int | None) -> str:
    """Without a port it takes the usual one, or else any. Returns the address."""
    try:
        await web.TCPSite(runner, host, USUAL_PORT if port is None else port).start()
    except (OSError, UnicodeError) as error:
        if port is None:
            return await _listen(runner, host, 0)
        raise InputError(f"the dashboard cannot listen on {host}:{port}: {error}") from None
    return local_url(host, runner.addresses[0][1])
