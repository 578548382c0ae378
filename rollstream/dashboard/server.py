"""Who may use the dashboard, and serving it with or without an `up`."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import ValidationError

from rollstream.dashboard.area import json_response
from rollstream.dashboard.conversations import Conversations
from rollstream.dashboard.flow import Flow
from rollstream.dashboard.groups import Groups
from rollstream.dashboard.held_out import HeldOut
from rollstream.dashboard.view import Overview, RunView
from rollstream.processes.interrupts import allow_another_interrupt
from rollstream.producers.gateway.errors import ApiError, invalid_field
from rollstream.producers.gateway.keys import (
    ADMIN_KEY_FILE,
    ADMIN_KEY_VARIABLE,
    digest_of,
    given_admin_key,
)
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.schemas.addresses import is_loopback, local_url
from rollstream.schemas.errors import InputError, RecordsGone, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import read_key
from rollstream.store.run_folder import RunFolder

_NEEDS_KEY = (
    f"this needs the run's admin key, not an agent's: it is in the file {ADMIN_KEY_FILE} of the "
    f"run's folder, unless {ADMIN_KEY_VARIABLE} or gateway.admin_key sets it"
)
_NEEDS_TOKEN = (
    "open the whole address that `rollstream up` or `rollstream dashboard` has printed, with its "
    "token, or give the run's admin key"
)
_AREAS = (Flow, Groups, HeldOut, Conversations)
_PAGE = Path(__file__).with_name("page")
USUAL_PORT = 8500
_MAX_BODY_BYTES = 65_536
_HEADERS = {
    # Whatever a rollout holds, the page runs no other script and reaches no other host.
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def new_token() -> str:
    return secrets.token_hex(24)


@asynccontextmanager
async def serve(
    runs: Sequence[AttachedRun], host: str, port: int | None, token: str | None = None
) -> AsyncIterator[str]:
    """Serves the first run, with the others' curves laid over it. Yields the URL and its token."""
    token = token or new_token()
    authorize = _authorizer(token, _key_of(runs[0].recipe), is_loopback(host))
    async with AsyncExitStack() as stack:
        app = web.Application(middlewares=[authorize], client_max_size=_MAX_BODY_BYTES)
        views = list(map(RunView, runs))
        for view in views:
            stack.push_async_callback(view.close)
        app.add_routes(Overview(views).routes())
        for area in _AREAS:
            app.add_routes(area(runs, stack).routes())
        app.add_routes([web.get("/", _front), web.static("/page", _PAGE)])
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
        stack.push_async_callback(runner.cleanup)
        for each in (ports := [USUAL_PORT, 0] if port is None else [port]):
            try:
                await web.TCPSite(runner, host, each).start()
                break
            except (OSError, UnicodeError) as error:
                if each == ports[-1]:
                    cause = f"the dashboard cannot listen on {host}:{each}: {error}"
                    raise InputError(cause) from None
        yield f"{local_url(host, runner.addresses[0][1])}/?token={token}"


def _key_of(recipe: Recipe) -> str | None:
    """The run's admin key, if it has one."""
    folder = RunFolder(recipe.run.folder)
    if given := given_admin_key(recipe):
        return given
    try:
        return read_key(folder.path / ADMIN_KEY_FILE) if folder.exists else None
    except OSError as error:
        raise InputError(f"the dashboard cannot read {error.filename}: {error.strerror}") from None


async def _front(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_PAGE / "index.html")


def _authorizer(token: str, key: str | None, is_private: bool) -> Any:
    """The middleware by which the token may read, and the admin key may rate too."""

    def admit(request: web.Request) -> None:
        # Another site's page can point a name of its own at 127.0.0.1.
        if is_private and not is_loopback(request.url.host):
            raise ApiError(403, "on loopback, the dashboard is reached as localhost or by address")
        if request.path == "/" or request.path.startswith("/page/"):
            return  # the page's own files hold nothing of a run
        if _matches(request.headers.get("Authorization", "").removeprefix("Bearer "), key):
            return
        if request.method == "POST":
            raise ApiError(401, _NEEDS_KEY)
        if not _matches(request.query.get("token", ""), token):
            raise ApiError(401, _NEEDS_TOKEN)

    @web.middleware
    async def authorize(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            admit(request)
            response = await handler(request)
        except ValidationError as error:
            response = json_response({"error": str(invalid_field(error))}, 400)
        except RollstreamError as error:
            response = json_response({"error": str(error)}, _status_of(error))
        response.headers.update(_HEADERS)
        return response

    return authorize


def _matches(given: str, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(digest_of(given), digest_of(secret))


def _status_of(error: RollstreamError) -> int:
    if isinstance(error, ApiError):
        return error.status
    return 404 if isinstance(error, RecordsGone) else 400 if isinstance(error, InputError) else 503


async def keep_serving(
    ref: RunRef,
    compare: str | None,
    host: str,
    port: int | None,
    announce: Callable[[AttachedRun, str], None],
) -> NoReturn:
    """Serves the page until it is cancelled. `announce` is called once, with its URL."""
    if port is not None and port > 65_535:
        raise InputError("--port takes a number up to 65535, or 0 for any that is free")
    refs = [ref, replace(ref, run=compare)] if compare else [ref]
    # Before any broker is started.
    folders = [each.folder.recipe().run.folder.resolve() for each in refs if each.folder]
    if len(set(folders)) < len(folders):
        raise InputError("--compare takes another run than the one that is shown")
    announced, token = False, new_token()
    while True:  # an embedded broker comes and goes with `up`, so the runs are then opened again
        async with _attach_all(refs) as runs, serve(runs, host, port, token) as url:
            if not announced:
                announce(runs[0], url)
            announced, port = True, urlsplit(url).port
            # One that is over has a broker of ours, which an `up` that has just begun waits for.
            were_up = [each.is_up() and not each.is_over() for each in runs]
            while [each.is_up() for each in runs] == were_up:
                await asyncio.sleep(0.5)


@asynccontextmanager
async def serve_in_background(
    ref: RunRef, compare: str | None, host: str, port: int | None
) -> AsyncIterator[str]:
    """Yields the URL of `keep_serving`."""
    url: asyncio.Future[str] = asyncio.Future()
    serving: asyncio.Future[str] = asyncio.create_task(
        keep_serving(ref, compare, host, port, lambda _, address: url.set_result(address))
    )
    try:
        await asyncio.wait([serving, url], return_when=asyncio.FIRST_COMPLETED)
        yield (url if url.done() else serving).result()
    finally:
        serving.cancel()
        await asyncio.wait([serving])


@asynccontextmanager
async def _attach_all(refs: list[RunRef]) -> AsyncIterator[list[AttachedRun]]:
    """Opens the runs. It closes them side by side, so a borrower holds up only its own run."""
    stacks = [AsyncExitStack() for _ in refs]
    runs: list[AttachedRun] = []
    try:
        for ref, stack in zip(refs, stacks, strict=True):
            runs.append(await stack.enter_async_context(ref.attach(stays=True)))
        yield runs
    finally:
        allow_another_interrupt()
        closed = await asyncio.gather(*(each.aclose() for each in stacks), return_exceptions=True)
        for error in filter(None, closed):
            raise error
