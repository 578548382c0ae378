"""The dashboard's routes, and who may use them."""

import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import ValidationError
from pydantic_core import to_json

from rollstream.dashboard.index import Filter
from rollstream.dashboard.view import RunView, flow_of
from rollstream.producers.gateway.errors import ApiError, invalid_field
from rollstream.producers.gateway.keys import (
    ADMIN_KEY_FILE,
    ADMIN_KEY_VARIABLE,
    digest_of,
    given_admin_key,
)
from rollstream.producers.gateway.ratings import RatingBody
from rollstream.runs.attach import AttachedRun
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
        views = [await stack.enter_async_context(RunView.open(run)) for run in runs]
        app = web.Application(middlewares=[authorize], client_max_size=_MAX_BODY_BYTES)
        _add_routes(app, views)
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


def _add_routes(app: web.Application, views: list[RunView]) -> None:
    view = views[0]

    async def overview(_: web.Request) -> web.Response:
        return _json([each.overview() for each in views])

    async def flow(_: web.Request) -> web.Response:
        return _json(await flow_of(view.run))

    async def groups(request: web.Request) -> web.Response:
        wanted = {name: value for name, value in request.query.items() if name != "token"}
        return _json(view.groups(Filter.model_validate(wanted)))

    async def place(request: web.Request) -> web.Response:
        return _json(view.place(request.query.get("name", "")))

    async def group(request: web.Request) -> web.Response:
        return _json(await view.group(request.query.get("name", "")))

    async def conversations(_: web.Request) -> web.Response:
        return _json(await view.conversations())

    async def rate(request: web.Request) -> web.Response:
        return _json(await view.rate(RatingBody.model_validate_json(await request.read())))

    async def front(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE / "index.html")

    for handler in (overview, flow, groups, place, group, conversations):
        app.router.add_get(f"/api/{handler.__name__}", handler)
    app.router.add_post("/api/rate", rate)
    app.router.add_get("/", front)
    app.router.add_static("/page", _PAGE)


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
            response = _json({"error": str(invalid_field(error))}, 400)
        except RollstreamError as error:
            response = _json({"error": str(error)}, _status_of(error))
        response.headers.update(_HEADERS)
        return response

    return authorize


def _matches(given: str, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(digest_of(given), digest_of(secret))


def _status_of(error: RollstreamError) -> int:
    if isinstance(error, ApiError):
        return error.status
    return 404 if isinstance(error, RecordsGone) else 400 if isinstance(error, InputError) else 503


def _json(value: object, status: int = 200) -> web.Response:
    body = to_json(value, inf_nan_mode="null")
    return web.Response(body=body, status=status, content_type="application/json")
