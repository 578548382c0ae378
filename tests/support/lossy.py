"""A proxy on loopback that loses chosen replies after the gateway has sent them whole."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web


@asynccontextmanager
async def lossy_proxy(url, losses):
    """`losses` has, by a request's number from 0: "reset", "502", "hang" or "truncate"."""
    numbers = iter(range(10**6))

    async def relay(request):
        loss = losses.get(next(numbers))
        headers = {k: v for k, v in request.headers.items() if k.lower() != "host"}
        async with http.post(url + request.path, data=await request.read(), headers=headers) as up:
            body = await up.read()
        response = web.Response(body=body, status=up.status, content_type=up.content_type)
        if loss == "502":
            return web.Response(status=502, headers={"retry-after-ms": "1"})
        if loss == "hang":
            await asyncio.Event().wait()
        if loss == "truncate":
            response = web.StreamResponse(headers={"content-type": up.content_type})
            await response.prepare(request)
            await response.write(body[: len(body) // 2])
        if loss:
            request.transport.close()
        return response

    app = web.Application()
    app.router.add_post("/{path:.*}", relay)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with aiohttp.ClientSession() as http:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
