"""Telling the client, and whoever watches the run, what was done about a request."""

from aiohttp import web

from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.transport import DESK
from rollstream.schemas.user_input import one_line

ANNOUNCED_HINTS = web.AppKey("announced_hints", set[str])

# A run announces only so many notices, and names that clients make up must not use them all.
_MAX_ANNOUNCED_HINTS = 32
_MAX_HEADER = 2000


def announce_hint(request: web.Request, notice: str) -> None:
    """Announces a notice that quotes a name of the client's choosing."""
    if len(hints := request.app[ANNOUNCED_HINTS]) < _MAX_ANNOUNCED_HINTS:
        hints.add(notice)
        request.app[DESK].announce(notice)


def notice_headers(request: web.Request, ask: ChatRequest) -> dict[str, str]:
    """Also announces each, once for the run."""
    for notice in ask.notices:
        request.app[DESK].announce(notice)
    for notice in ask.passed_over:
        announce_hint(request, notice)
    text = "; ".join([*ask.notices, *ask.passed_over]).encode("unicode_escape").decode()
    return {"x-rollstream-notice": one_line(text, _MAX_HEADER)} if text else {}
