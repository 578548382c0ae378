"""Asks for a key on every route of a vLLM server. Its own key leaves the control routes open."""

import json
import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

READY = "/rollstream_health"
"""`/health` under another name, so that only a server with this guard answers it."""
_FOR_CLIENTS = {
    READY,
    "/health",
    "/metrics",
    "/weight_info",
    "/inference/v1/generate",
    "/abort_requests",
}


class KeyGuard:
    """ASGI middleware. Sampling takes the API key, if there is one, and all else the admin key."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._api_key = _header_for("VLLM_API_KEY")
        self._admin_key = _header_for("VLLM_ADMIN_API_KEY")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers = dict(scope["headers"])
        if status := self._refusal(scope["path"], headers.get(b"authorization", b"")):
            kind = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": status, "headers": kind})
            body = json.dumps({"error": "Unauthorized"}).encode()
            return await send({"type": "http.response.body", "body": body})
        # vLLM's own check comes next, and knows only the API key.
        headers[b"authorization"] = self._api_key
        path = "/health" if scope["path"] == READY else scope["path"]
        scope = scope | {"headers": list(headers.items()), "path": path}
        return await self._app(scope, receive, send)

    def _refusal(self, path: str, given: bytes) -> int | None:
        if self._admin_key and secrets.compare_digest(given, self._admin_key):
            return None
        if path not in _FOR_CLIENTS:
            return 401 if self._admin_key else 403
        return None if not self._api_key or secrets.compare_digest(given, self._api_key) else 401


def _header_for(variable: str) -> bytes:
    key = os.environ.get(variable, "").strip()
    return f"Bearer {key}".encode() if key else b""
