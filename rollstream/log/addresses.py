"""Where other hosts reach this one."""

import os
import socket
from contextlib import suppress

import psutil

from rollstream.log.ports import free_ports
from rollstream.schemas.errors import InputError

ADDRESS_VARIABLE = "ROLLSTREAM_HOST_ADDRESS"


def own_address(bootstrap: str) -> str:
    """The IPv4 address on the way to the broker, which every host of a run can reach."""
    if given := os.environ.get(ADDRESS_VARIABLE, "").strip():
        try:
            free_ports(1, address := socket.gethostbyname(given))
        except (OSError, UnicodeError) as error:
            raise InputError(f"{ADDRESS_VARIABLE} ({given}) is not this host's: {error}") from None
        return address
    for broker in bootstrap.split(","):
        host, _, port = broker.rpartition(":")
        with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
            probe.connect((host, int(port)))  # picks a route, and sends nothing
            return str(probe.getsockname()[0])
    raise InputError(f"no IPv4 route leads to {bootstrap}: set {ADDRESS_VARIABLE}")


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in [a.address for a in own]), None)
