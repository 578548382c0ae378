"""The worker's calls to the gateway's /rl routes. They wait for a gateway that is restarting."""

import asyncio
import itertools
from collections.abc import Awaitable, Mapping
from typing import Any, NoReturn

import aiohttp

from rollstream.producers.gateway.keys import digest_of
from rollstream.producers.user_code.functions import Outcome
from rollstream.retry import retry
from rollstream.schemas.errors import InputError, RollstreamError

PATIENCE_SECONDS = 600
_RETRY_SECONDS = 0.25
_TRY_AGAIN = (429, 502, 503, 504)
_POLL_SECONDS = 1.0


class GatewayRefused(RollstreamError):
    """The gateway answered with an error that no retry would mend."""


class GatewayClient:
    def __init__(self, http: aiohttp.ClientSession, url: str, admin_key: str) -> None:
        self._http = http
        self.url = url
        self._admin_key = admin_key
        self._playing: dict[str, asyncio.Timeout] = {}

    async def wait_until_up(self) -> str:
        """Returns the id of the gateway's process."""
        return str((await self._send("GET", "health", "", None))[0].get("gateway"))

    async def start_session(self, **fields: object) -> tuple[str, str]:
        """The session's key, and the id of the gateway's process."""
        try:
            session, headers = await self._send("POST", "rl/start_session", self._admin_key, fields)
        except GatewayRefused as error:
            problem = f"the gateway at {self.url} refused this run's session: {error}"
            raise InputError(problem) from None
        return session["api_key"], headers.get("x-rollstream-gateway", "")

    async def unless_runaway(self, key: str, play: Awaitable[Outcome]) -> Outcome:
        """The outcome of `play`, which is cancelled if `end_runaways` finds its key."""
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

    async def end_runaways(self) -> NoReturn:
        """Ends the agents that keep calling past `agent.max_calls`. One poll covers all of them."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._playing:
                for digest in (await self.post("runaways", self._admin_key))["keys"]:
                    if ending := self._playing.pop(digest, None):
                        ending.reschedule(0)

    async def post(self, route: str, key: str, **fields: object) -> dict[str, Any]:
        return (await self._send("POST", f"rl/{route}", key, fields))[0]

    async def _send(
        self, method: str, path: str, key: str, body: object
    ) -> tuple[dict[str, Any], Mapping[str, str]]:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        url = f"{self.url}/{path}"

        async def attempt() -> tuple[dict[str, Any], Mapping[str, str]]:
            async with self._http.request(method, url, json=body, headers=headers) as answer:
                if not (answer.ok or answer.status in _TRY_AGAIN):
                    raise GatewayRefused(await answer.text())
                answer.raise_for_status()
                return await answer.json(), answer.headers

        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                pauses = itertools.repeat(_RETRY_SECONDS)
                return await retry(attempt, aiohttp.ClientError, TimeoutError, pauses=pauses)
        except TimeoutError:
            problem = f"no gateway answered at {self.url} within {PATIENCE_SECONDS} s"
            raise RollstreamError(problem) from None
