"""Which servers there are, which of them answer, and where a request goes."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.servers.api import Api
from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import ServerDown, open_session
from rollstream.engines.servers.labels import is_adapter, version_in
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Metric

T = TypeVar("T")
PROBE_SECONDS = 2.0
_FOLLOWED_SECONDS = 15
_FORGET_SECONDS = 600


class Affinity(Generic[T]):
    """Remembers where each prompt went, so that a group or a conversation stays on its cache.

    Only a whole earlier prompt counts, or one system prompt would send all to one server.
    """

    def __init__(self, size: int = 16_384) -> None:
        self._lengths = np.zeros(size, np.int64)
        self._hashes = np.zeros(size, np.uint64)
        self._homes: dict[int, T] = {}
        self._remembered = 0

    def home_of(self, prompt: NDArray[np.int32]) -> T | None:
        """The home of the longest earlier prompt with which this one begins."""
        slots = self._prefixes(_running_hashes(prompt))
        return self._homes[int(slots[self._lengths[slots].argmax()])] if len(slots) else None

    def remember(self, prompt: NDArray[np.int32], home: T) -> None:
        hashes = _running_hashes(prompt)
        same = [int(slot) for slot in self._prefixes(hashes) if self._lengths[slot] == len(prompt)]
        slot = same[0] if same else self._remembered % len(self._lengths)
        self._remembered += not same
        self._lengths[slot], self._hashes[slot], self._homes[slot] = len(prompt), hashes[-1], home

    def _prefixes(self, hashes: NDArray[np.uint64]) -> NDArray[np.intp]:
        slots = np.flatnonzero((self._lengths > 0) & (self._lengths <= len(hashes)))
        return np.extract(hashes[self._lengths[slots] - 1] == self._hashes[slots], slots)


def _running_hashes(tokens: NDArray[np.int32]) -> NDArray[np.uint64]:
    """The hash of each prefix: entry i covers the tokens up to i."""
    factors = np.random.PCG64(0).random_raw(len(tokens))
    return np.cumsum((tokens.astype(np.uint64) + np.uint64(1)) * factors, dtype=np.uint64)


@dataclass(eq=False)
class Server:
    api: Api
    """It asks for the adapter of `version`, if that is one."""
    capabilities: Capabilities
    version: int | None = None
    """None while it is down, or has weights that are not the run's."""
    announced_at: float = field(default_factory=time.monotonic)
    requests: set[asyncio.Timeout] = field(default_factory=set)
    probe_now: asyncio.Event = field(default_factory=asyncio.Event)

    def end_requests(self) -> None:
        for request in self.requests:
            if not request.expired():
                request.reschedule(0)


class Router:
    def __init__(
        self, api: type[Api], run: str, wait: float, max_batch: int, api_key: Callable[[], str]
    ) -> None:
        """`api_key` is asked at each announcement, since a server makes its key as it starts."""
        self._find_key, self._key = api_key, ""
        self._api, self._kind = api, api.kind
        self.run = run
        self.least_version = 0
        self.promoted: int | None = None
        self._wait = wait
        self._max_batch = max_batch
        self._session = open_session()
        self._servers: dict[str, Server] = {}
        self._probes: set[asyncio.Task[None]] = set()
        self._affinity: Affinity[tuple[Server, int | None]] = Affinity()
        self._news = asyncio.Event()
        self._last_fault = f"none has been announced by a `rollstream run {api.kind.engine}`"

    @property
    def versions(self) -> list[int]:
        return [each.version for each in self._servers.values() if each.version is not None]

    def hear(self, metric: Metric) -> None:
        if (capabilities := Capabilities.announced(metric, self._kind.engine)) is None:
            return
        self._key = self._find_key()
        if (server := self._servers.get(url := metric.message)) is None:
            api = self._api(self._session, url, api_key=lambda: self._key)
            server = self._servers[url] = Server(api, capabilities)
            self._probes.add(probe := asyncio.create_task(self._probe(url, server)))
            probe.add_done_callback(self._probes.discard)
        server.capabilities, server.announced_at = capabilities, time.monotonic()
        if server.version != metric.values.get("version"):
            server.probe_now.set()

    async def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        """Checks it whenever a server comes, goes or changes its version. Raises TimeoutError."""
        async with asyncio.timeout(seconds):
            while not condition():
                await self._news.wait()

    @asynccontextmanager
    async def lease(self, prompt: NDArray[np.int32]) -> AsyncIterator[Server]:
        """Yields a server for the prompt. If it falls silent, the body ends with ServerDown."""
        server = await self._choose(prompt)
        try:
            async with asyncio.timeout(None) as request:
                server.requests.add(request)
                try:
                    yield server
                finally:
                    server.requests.discard(request)
        except TimeoutError:
            raise ServerDown(f"{server.api} has stopped answering") from None
        except ServerDown as error:
            self._set_version(server, None, error)
            raise

    async def close(self) -> None:
        for probe in self._probes:
            probe.cancel()
        await asyncio.gather(*self._probes, return_exceptions=True)
        await self._session.close()

    async def _choose(self, prompt: NDArray[np.int32]) -> Server:
        try:
            await self.wait_until(self._usable, self._wait)
        except TimeoutError:
            cause = f"none has version {self.least_version}" if self.versions else self._last_fault
            raise RollstreamError(
                f"no {self._kind.title} server could be used for {self._wait:g} s "
                f"({self._kind.engine}.wait): {cause}"
            ) from None
        usable = self._usable()
        usable = [each for each in usable if len(prompt) <= each.capabilities.max_prompt] or usable
        # At random among equals, or all workers would begin on the same one.
        chosen = min(usable, key=lambda each: (len(each.requests), random.random()))
        home, version = self._affinity.home_of(prompt) or (chosen, None)
        # An update has emptied the cache, and a cache is not worth a wait for a whole batch.
        cached = home in usable and home.version == version
        if cached and len(home.requests) < len(chosen.requests) + self._max_batch:
            chosen = home
        self._affinity.remember(prompt, (chosen, chosen.version))
        return chosen

    def _usable(self) -> list[Server]:
        """The servers to choose from. One without a follower may have missed a rollback."""
        servers = [
            each
            for each in self._servers.values()
            if each.version is not None and each.version >= self.least_version
        ]
        servers = [each for each in servers if each.version == self.promoted] or servers
        latest = max((each.announced_at for each in servers), default=0)
        return [each for each in servers if each.announced_at > latest - _FOLLOWED_SECONDS]

    async def _probe(self, url: str, server: Server) -> None:
        while (
            server.version is not None or time.monotonic() < server.announced_at + _FORGET_SECONDS
        ):
            server.probe_now.clear()
            try:
                label = await server.api.label()
                server.api = server.api.with_adapter(label if is_adapter(label) else None)
                foreign = f"{server.api} has weights that are not this run's"
                self._set_version(server, version_in(label, self.run), foreign)
            except RollstreamError as error:
                self._set_version(server, None, error)
                # No connection is told of a lost host or a frozen process.
                if isinstance(error.__cause__, TimeoutError | OSError):
                    server.end_requests()
            with suppress(TimeoutError):
                async with asyncio.timeout(PROBE_SECONDS):
                    await server.probe_now.wait()
        del self._servers[url]

    def _set_version(self, server: Server, version: int | None, fault: object) -> None:
        if version is None:
            self._last_fault = str(fault)
        if version != server.version:
            server.version = version
            self._news.set()
            self._news = asyncio.Event()
