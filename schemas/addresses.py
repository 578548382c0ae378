"""What a host's name or address means."""

import ipaddress

RENDEZVOUS_VARIABLE = "ROLLSTREAM_RENDEZVOUS"
"""The file through which the trainer's ranks find each other, if all are on one machine."""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on that host, which may mean any."""
    return http_url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
