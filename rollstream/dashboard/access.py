"""Who may use the dashboard: its token may read, and the run's admin key may rate too."""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web
from pydantic import ValidationError

from rollstream.dashboard.area import json_response
from rollstream.producers.gateway.errors import ApiError, invalid_field
from rollstream.producers.gateway.keys import (
    ADMIN_KEY_FILE,
    ADMIN_KEY_VARIABLE,
    digest_of,
    given_admin_key,
)
from rollstream.schemas.addresses import is_loopback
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


def admin_key_of(recipe: Recipe) -> str | None:
    """The run's admin key, if it has one."""
    folder = RunFolder(recipe.run.folder)
    if given := given_admin_key(recipe):
        return given
    try:
        return read_key(folder.path / ADMIN_KEY_FILE) if folder.exists else None
    except OSError as error:
        raise InputError(f"the dashboard cannot read {error.filename}: {error.strerror}") from None


@dataclass
class Access:
    is_private: bool
    """Whether the server listens on loopback only."""
    token: str = field(default_factory=new_token, repr=False)
    key: str | None = field(default=None, repr=False)
    socket_path: str = field(default_factory=lambda: f"/socket/{new_token()}", repr=False)
    """A browser's WebSocket can send no key, so its path is told to those who may read."""

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._admit(request)
            response = await handler(request)
        except ValidationError as error:
            response = json_response({"error": str(invalid_field(error))}, 400)
        except RollstreamError as error:
            response = json_response({"error": str(error)}, _status_of(error))
        response.headers.update(_HEADERS)
        return response

    def _admit(self, request: web.Request) -> None:
        # Another site's page can point a name of its own at 127.0.0.1.
        if self.is_private and not is_loopback(request.url.host):
            raise ApiError(403, "on loopback, the dashboard is reached as localhost or by address")
        if request.path == "/" or request.path.startswith("/page/"):
            return  # the page's own files hold nothing of a run
        if _matches(request.headers.get("Authorization", "").removeprefix("Bearer "), self.key):
            return
        if request.method == "POST":
            raise ApiError(401, _NEEDS_KEY)
        is_socket = _matches(request.path, self.socket_path)
        if not (is_socket or _matches(request.query.get("token", ""), self.token)):
            raise ApiError(401, _NEEDS_TOKEN)


def _matches(given: str, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(digest_of(given), digest_of(secret))


def _status_of(error: RollstreamError) -> int:
    if isinstance(error, ApiError):
        return error.status
    return 404 if isinstance(error, RecordsGone) else 400 if isinstance(error, InputError) else 503
