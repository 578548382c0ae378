"""The run's other gateways: their addresses from `keys`, and which of them this one can reach."""

import asyncio
import hmac
import os
import socket
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import aiohttp
from pydantic import ValidationError

from rollstream.concurrency import background_tasks
from rollstream.log.addresses import ADDRESS_VARIABLE, own_address
from rollstream.log.topics import Topic
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.errors import LogDown
from rollstream.producers.gateway.questions import Answer, Question
from rollstream.schemas.addresses import http_url, local_url
from rollstream.schemas.conversations import GatewayAddress

QUESTION_PATH, TOKEN_HEADER = "/peer/question", "x-rollstream-peer"
MISDIRECTED = 421
"""The answer to a token that is meant for another gateway."""

_FIRST_PROBE_SECONDS, _PROBE_SECONDS, _CONNECT_SECONDS = 1, 5, 3
_BETWEEN_PROBES, _BETWEEN_FAILED_PROBES = 1, 3
_GONE_AFTER_SECONDS = 600


def token_for(gateway: str, admin_digest: str) -> str:
    """Shows one gateway that a request comes from another with the same admin key."""
    return hmac.new(admin_digest.encode(), f"peer {gateway}".encode(), "sha256").hexdigest()


class PeerGateway:
    def __init__(self, address: GatewayAddress, admin_digest: str) -> None:
        self.id, self.url, self.joined = address.id, address.url, address.time
        self.token = token_for(self.id, admin_digest)
        self._http = _session()
        self._answers: set[aiohttp.ClientResponse] = set()
        self.reachable = False
        """Only then does it get a request: another program may have a dead gateway's address."""
        self.share: list[int] = []
        self.log_down = False
        self.heard = time.monotonic()

    @asynccontextmanager
    async def post(
        self, path: str, body: bytes | str, headers: Iterable[tuple[str, str]] = ()
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, signed = f"{self.url}{path}", [*headers, (TOKEN_HEADER, self.token)]
        sending = self._http.post(url, data=body, headers=signed, allow_redirects=False)
        async with sending as answer:
            self._answers.add(answer)
            try:
                yield answer
            finally:
                self._answers.remove(answer)

    async def close(self) -> None:
        """Ends all requests to it with an error."""
        self.reachable = False
        for answer in self._answers:
            answer.close()  # closing the session would leave its reader waiting
        await self._http.close()

    async def ask(self, question: Question, seconds: float) -> Answer | None:
        """Its answer, or None if it gives none in time."""
        try:
            return await self._ask(question, seconds) if self.reachable else None
        except TimeoutError:
            return None

    async def probe(self, seconds: float) -> None:
        try:
            answer = await self._ask(Question(), seconds)
        except TimeoutError:
            await self.close()  # or requests that were passed on to it would wait for ever
            self._http = _session()
            return
        self.reachable = answer is not None
        if answer:
            self.share, self.log_down, self.heard = answer.share, answer.log_down, time.monotonic()

    async def _ask(self, question: Question, seconds: float) -> Answer | None:
        body = question.model_dump_json(exclude_defaults=True)
        with suppress(aiohttp.ClientError, ValidationError):
            async with asyncio.timeout(seconds), self.post(QUESTION_PATH, body) as response:
                answer = Answer.model_validate_json(await response.read())
                return answer if answer.gateway == self.id else None
        return None


class PeerGateways:
    def __init__(self, gateway: GatewayContext, bootstrap: str) -> None:
        self._gateway, self._bootstrap = gateway, bootstrap
        self._id = gateway.turn_log.writer
        self._watched: dict[PeerGateway, asyncio.Task[None]] = {}

    @property
    def serving(self) -> dict[str, PeerGateway]:
        """Those in reach. One without its log counts only while this one has none either."""
        down = self._gateway.turn_log.down
        return {p.id: p for p in self._watched if p.reachable and (down or not p.log_down)}

    async def discover(self) -> None:
        """Begins to watch those that are new on `keys`, and returns once each has been tried."""
        known = {self._id, *(peer.id for peer in self._watched)}
        addresses = [each for id, each in self._gateway.store.gateways.items() if id not in known]
        tried = []
        for address in addresses:
            peer = PeerGateway(address, self._gateway.admin_digest)
            tried.append(first := asyncio.create_task(peer.probe(_FIRST_PROBE_SECONDS)))
            self._watched[peer] = asyncio.create_task(self._watch(peer, first))
        await asyncio.gather(*tried)

    async def close(self) -> None:
        watched = dict(self._watched)
        for task in watched.values():
            task.cancel()
        await asyncio.gather(*watched.values(), return_exceptions=True)
        await asyncio.gather(*(peer.close() for peer in watched))

    @asynccontextmanager
    async def announced(self, port: int) -> AsyncIterator[None]:
        """Keeps this gateway's address on `keys` while the block lasts."""
        gateway = self._gateway
        url = await asyncio.to_thread(_own_url, gateway.settings.host, port, self._bootstrap)

        async def announce() -> None:
            if self._id not in gateway.store.gateways:
                await gateway.turn_log.write(Topic.KEYS, GatewayAddress(id=self._id, url=url))
                await gateway.turn_log.sync()

        try:
            async with background_tasks(announce):
                yield
        finally:
            await self._strike_off(self._id)

    async def _watch(self, peer: PeerGateway, first_probe: asyncio.Task[None]) -> None:
        gateway = self._gateway
        await first_probe
        # One that was dead before this gateway began is no news.
        expected = peer.reachable or peer.joined > gateway.began
        while peer.id in gateway.store.gateways:
            await asyncio.sleep(_BETWEEN_PROBES if peer.reachable else _BETWEEN_FAILED_PROBES)
            await peer.probe(_PROBE_SECONDS)
            expected |= peer.reachable
            if not peer.reachable and peer.id in gateway.store.gateways:
                if expected:
                    gateway.announce(
                        f"the gateway at {peer.url} is down, out of reach or has another admin "
                        "key, so the others read its partitions of turns"
                    )
                if time.monotonic() - peer.heard > _GONE_AFTER_SECONDS:
                    await self._strike_off(peer.id)
        peer.reachable = False
        await asyncio.sleep(_PROBE_SECONDS)  # it finishes the requests that it has
        await peer.close()
        del self._watched[peer]

    async def _strike_off(self, id: str) -> None:
        with suppress(LogDown, TimeoutError):
            async with asyncio.timeout(1):
                await self._gateway.turn_log.write(Topic.KEYS, GatewayAddress(id=id))


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _own_url(host: str, port: int, bootstrap: str) -> str:
    """Not `gateway.url`, which may be a load balancer's. Any host means that towards the broker."""
    if host not in ("0.0.0.0", "::"):
        return http_url(host, port)
    if os.environ.get(ADDRESS_VARIABLE, "").strip():
        return http_url(own_address(bootstrap), port)
    broker, _, broker_port = bootstrap.partition(",")[0].rpartition(":")
    family = socket.AF_INET6 if host == "::" else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as unused:
        unused.connect((broker.strip("[]"), int(broker_port)))  # sends nothing
        return http_url(unused.getsockname()[0], port)
    return local_url(host, port)
