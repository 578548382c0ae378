"""The session for calls to models over HTTP."""

import aiohttp


def http_session(*, trust_env: bool = False) -> aiohttp.ClientSession:
    """With no cap on connections, so that slow replies keep no other request waiting."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), trust_env=trust_env)
