"""Telling the client, and whoever watches the run, what was done about a request."""

from aiohttp import web

from rollstream.producers.gateway.ask import Ask
from rollstream.producers.gateway.transport import DESK
from rollstream.schemas.user_input import one_line

ANNOUNCED_HINTS = web.AppKey("announced_hints", set[str])

# A run announces only so many notices, and names that clients make up must not use them all.
_MAX_ANNOUNCED_HINTS = 32
_MAX_HEADER = 2000


def notice_headers(request: web.Request, ask: Ask) -> dict[str, str]:
    """Also announces each, once for the run."""
    desk, hints = request.app[DESK], request.app[ANNOUNCED_HINTS]
    hints.update(ask.passed_over[: _MAX_ANNOUNCED_HINTS - len(hints)])
    for notice in (*ask.notices, *filter(hints.__contains__, ask.passed_over)):
        desk.announce(notice)
    text = "; ".join([*ask.notices, *ask.passed_over]).encode("unicode_escape").decode()
    return {"x-rollstream-notice": one_line(text, _MAX_HEADER)} if text else {}
