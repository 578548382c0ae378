"""Passing a request on to the gateway that reads its partition, and that one's answer back."""

import aiohttp
from aiohttp import web

from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.peers import MISDIRECTED, TOKEN_HEADER, PeerGateway
from rollstream.producers.gateway.transport import GATEWAY, read_body

GATEWAY_HEADER = "x-rollstream-gateway"
RELAY_HEADER = "x-rollstream-relay"
"""The partition that a request is sent for, and how often it has been passed on."""

# Those of one connection. The body is passed on decoded.
_NOT_PASSED = {
    *("host", "connection", "keep-alive", "upgrade", "te", "expect", "accept-encoding"),
    *("content-length", "content-encoding", "transfer-encoding", TOKEN_HEADER, RELAY_HEADER),
}


async def relay(
    request: web.Request, peer: PeerGateway, partition: int, hops: int
) -> web.StreamResponse | None:
    """The peer's answer, or None if it never took the request.

    If the client hangs up, this is cancelled, and so hangs up on the peer.
    """
    body = await read_body(request)
    if not peer.reachable:
        return None
    headers = [
        # The client library cannot send a byte that is not UTF-8.
        (name, value.encode(errors="replace").decode())
        for name, value in request.headers.items()
        if name.lower() not in _NOT_PASSED
    ]
    headers.append((RELAY_HEADER, f"{partition} {hops}"))
    try:
        async with peer.post(request.rel_url.raw_path, body, headers) as answer:
            return None if answer.status == MISDIRECTED else await _pass_back(request, answer)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        return None
    except aiohttp.ClientError as error:
        # Its turn may be recorded, so only the client's own retry shows that the reply was lost.
        problem = "the gateway that serves this conversation went away: try again"
        raise ApiError(503, problem, code="gateway_unavailable") from error


async def _pass_back(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    given = {name.lower(): value for name, value in answer.headers.items()}
    headers = {name: value for name, value in given.items() if name not in _NOT_PASSED}
    if GATEWAY_HEADER in headers:  # a worker compares it with what /health says here
        headers[GATEWAY_HEADER] = request.app[GATEWAY].turn_log.writer
    if answer.content_length is not None:
        return web.Response(body=await answer.read(), status=answer.status, headers=headers)
    response = web.StreamResponse(status=answer.status, headers=headers)
    try:
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError):
        if request.transport:  # a stream that ended in order would pass for a whole reply
            request.transport.abort()
    return response
