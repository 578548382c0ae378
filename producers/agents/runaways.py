"""Ends the agents that keep calling past `agent.max_calls`."""

import asyncio
from collections.abc import Awaitable
from typing import NoReturn

from rollstream.producers.agents.gateway_client import GatewayClient
from rollstream.producers.gateway.keys import digest_of
from rollstream.producers.user_code.loading import Outcome

_POLL_SECONDS = 1.0


class Runaways:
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
