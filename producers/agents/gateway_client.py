"""The worker's calls to the gateway's /rl routes. They wait for a gateway that is restarting."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from typing import Any, NoReturn

import aiohttp

from rollstream.producers.gateway.keys import digest_of
from rollstream.producers.user_code.functions import Outcome
from rollstream.schemas.errors import InputError, RollstreamError

PATIENCE_SECONDS = 600
_RETRY_SECONDS = 0.25
_TRY_AGAIN = (429, 502, 503, 504)
_POLL_SECONDS = 1.0


class GatewayRefused(RollstreamError):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class GatewayClient:
    def __init__(self, http: aiohttp.ClientSession, url: str, admin_key: str) -> None:
        self._http = http
        self.url = url
        self._admin_key = admin_key

    async def wait_until_up(self) -> str:
        """Returns the id of the gateway's process."""
        return str((await self._request("GET", "health", "", None))[0].get("gateway"))

    async def start_session(self, **fields: object) -> tuple[str, str]:
        """The session's key, and the id of the gateway's process."""
        try:
            session, headers = await self._request(
                "POST", "rl/start_session", self._admin_key, fields
            )
        except GatewayRefused as error:
            raise InputError(
                f"the gateway at {self.url} refused this run's session: {error}"
            ) from None
        return session["api_key"], headers.get("x-rollstream-gateway", "")

    async def runaways(self) -> list[str]:
        """The digests of the keys whose agents keep calling past their limit."""
        return list((await self.post("runaways", self._admin_key))["keys"])

    async def post(self, route: str, key: str, **fields: object) -> dict[str, Any]:
        return (await self._request("POST", f"rl/{route}", key, fields))[0]

    async def _request(
        self, method: str, path: str, key: str, body: object
    ) -> tuple[dict[str, Any], Mapping[str, str]]:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                async with self._http.request(
                    method, f"{self.url}/{path}", json=body, headers=headers
                ) as answer:
                    if answer.ok:
                        return await answer.json(), answer.headers
                    if answer.status not in _TRY_AGAIN:
                        raise GatewayRefused(answer.status, await answer.text())
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(_RETRY_SECONDS)
        raise RollstreamError(f"no gateway answered at {self.url} within {PATIENCE_SECONDS} s")


class CallLimitWatcher:
    """One question to the gateway covers all of a worker's rollouts."""

    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway
        self._playing: dict[str, asyncio.Timeout] = {}

    async def guard(self, key: str, play: Awaitable[Outcome]) -> Outcome:
        """Cancels `play` once the gateway reports the key."""
        digest, ending = digest_of(key), asyncio.timeout(None)
        try:
            async with ending:
                self._playing[digest] = ending
                return await play
        except TimeoutError:
            if not ending.expired():
                raise
            return {"error": "kept calling past agent.max_calls"}
        finally:
            self._playing.pop(digest, None)

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for digest in await self._gateway.runaways() if self._playing else ():
                if ending := self._playing.pop(digest, None):
                    ending.reschedule(0)
