"""Picking a port for a server that will listen on it seconds later, and keeping others off it."""

import errno
import os
import random
import socket
import sys
from collections import deque

from rollstream.schemas.errors import RollstreamError

LOOPBACK = "127.0.0.1"

# Below the ports that the system hands out by default. Ray's workers end at 19999, and PyTorch's,
# SGLang's and Kubernetes' own begin at 29400.
_PORTS = range(20_000, 29_400)
_MAX_RESERVED = 128
_reserved: deque[int] = deque()


def free_ports(count: int, host: str = LOOPBACK, family: int = socket.AF_INET) -> list[int]:
    """Picks free ports. On Linux this process keeps the latest reserved, also over a restart.

    A reservation is a bound socket that does not listen. The system gives its port to no connection
    and no other picker, and a server that sets SO_REUSEADDR, as all do, can take it.
    """
    found: list[int] = []
    # Not from a seeded generator, or runs that start together would pick alike.
    for port in random.SystemRandom().sample(_PORTS, min(count + 200, len(_PORTS))):
        with socket.socket(family) as reservation:
            try:
                reservation.bind((host, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            if sys.platform == "linux":  # elsewhere it would keep the server off too
                reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                _reserved.append(reservation.detach())
        if len(_reserved) > _MAX_RESERVED:
            os.close(_reserved.popleft())
        found.append(port)
        if len(found) == count:
            return found
    raise RollstreamError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free on {host}")
