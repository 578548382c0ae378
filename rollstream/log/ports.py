"""Picking a port for a server that will listen on it seconds later."""

import errno
import random
import socket
from contextlib import ExitStack

from rollstream.schemas.errors import RollstreamError

LOOPBACK = "127.0.0.1"

# Below the ports that the system hands out, any of which another program may get meanwhile. Ray's
# workers end at 19999, and PyTorch's, SGLang's and Kubernetes' own begin at 29400.
_PORTS = range(20_000, 29_400)


def free_ports(count: int, host: str = LOOPBACK, family: int = socket.AF_INET) -> list[int]:
    found: list[int] = []
    with ExitStack() as held:
        # Not from a seeded generator, or runs that start together would pick alike.
        for port in random.SystemRandom().sample(_PORTS, min(count + 200, len(_PORTS))):
            try:
                held.enter_context(socket.create_server((host, port), family=family))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            found.append(port)
            if len(found) == count:
                return found
    raise RollstreamError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free on {host}")
