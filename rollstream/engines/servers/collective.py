"""The follower's end of a broadcast to the ranks of the server beside it.

It uses Gloo on loopback: a follower has no GPU, and NCCL takes no two ranks on one.
"""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

import psutil
import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, TCPStore

from rollstream.concurrency import gather_or_cancel
from rollstream.engines.servers.client import ANSWER_SECONDS, ServerRefused
from rollstream.log.ports import LOOPBACK
from rollstream.schemas.errors import one_line

T = TypeVar("T")


class Collective:
    """A group for one update. The follower is rank 0, and the server's ranks follow."""

    def __init__(self, ranks: int) -> None:
        self.name, self.size = f"rollstream-{secrets.token_hex(8)}", ranks + 1
        # Left to itself, torch listens on every interface.
        listener = socket.create_server((LOOPBACK, 0))
        self.host, self.port = listener.getsockname()
        self._store: Any = TCPStore(
            self.host,
            self.port,
            is_master=True,
            wait_for_workers=False,
            timeout=timedelta(seconds=ANSWER_SECONDS),
            master_listen_fd=listener.detach(),
        )
        self._group: Any = None

    @classmethod
    @asynccontextmanager
    async def open(cls, ranks: int) -> AsyncIterator["Collective"]:
        collective = cls(ranks)
        try:
            yield collective
        finally:
            collective._store = collective._group = None  # which closes their sockets

    async def join(self, request: Awaitable[T]) -> T:
        """Forms the group, beside the request that has the server's ranks join it."""

        def connect() -> None:
            # The keys under which torch's own groups of that name look for each other.
            store = self._store
            for prefix in (self.name, f"{self.name}/", "cpu/"):
                store = PrefixStore(prefix, store)
            gloo: Any = ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=self.host)]
            options._timeout = timedelta(seconds=ANSWER_SECONDS)
            self._group = gloo(store, 0, self.size, options)

        return await _beside(request, connect)

    async def send(
        self, tensors: Iterable[torch.Tensor], request: Awaitable[T], seconds: float
    ) -> T:
        """Broadcasts each tensor's bytes, beside the request that has the server receive them."""

        def broadcast() -> None:
            group = self._group  # whoever drops it last waits for its broadcast
            for tensor in tensors:
                data = tensor.reshape(-1).view(torch.uint8)
                group.broadcast(data, 0, timedelta(seconds=seconds)).wait()

        return await _beside(request, broadcast)


async def _beside(request: Awaitable[T], work: Callable[[], None]) -> T:
    """The request's answer. The server's own account of a failure says more than Gloo's."""

    async def own_part() -> Any:
        try:
            await asyncio.to_thread(work)
        except RuntimeError as error:
            await asyncio.wait([answer], timeout=ANSWER_SECONDS)
            raise ServerRefused(f"the broadcast failed: {one_line(str(error), 300)}") from None

    answer = asyncio.ensure_future(request)
    try:
        await gather_or_cancel([answer, own_part()])
        return answer.result()
    finally:
        await asyncio.wait([answer])  # which may have to be seen through


def shares_loopback(url: str, engine: str) -> bool:
    """Whether the server itself listens here, and not on another host or in a container.

    From there it could not reach the group, and SGLang would try for half an hour.
    """
    with suppress(OSError, psutil.Error):
        address = urlsplit(url)
        host = socket.gethostbyname(address.hostname or "")
        socket.create_server((host, 0)).close()  # only an address of this host can be bound
        listening = (e for e in psutil.net_connections("tcp") if e.status == "LISTEN" and e.pid)
        owners = (psutil.Process(e.pid) for e in listening if e.laddr[1:2] == (address.port,))
        return any(engine in " ".join(each.cmdline()).lower() for each in owners)
    return False
