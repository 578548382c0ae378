"""The proxy before the Kafka UI, against a server that allows every origin as that does."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rollstream.runtime.compose.ui_proxy import MAX_BODY_BYTES, open_proxy


@pytest.fixture
async def ui():
    seen, more = [], asyncio.Event()

    async def answer(request):
        seen.append((request.method, request.raw_path, await request.text(), request.cookies))
        allow = {"Access-Control-Allow-Origin": request.headers.get("Origin", "*")}
        if request.path == "/login":
            session = {"Location": "/", "Set-Cookie": "SESSION=mine"}
            return web.Response(status=302, headers=allow | session)
        await (response := web.StreamResponse(headers=allow)).prepare(request)
        await response.write(b"first\n")
        if request.path == "/messages":
            await more.wait()
        await response.write(b"last\n")
        return response

    (app := web.Application()).router.add_route("*", "/{path:.*}", answer)
    async with (
        Server(app) as server,
        open_proxy(f"http://localhost:{server.port}", "127.0.0.1", 0) as port,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as browser,
    ):
        yield browser, f"http://127.0.0.1:{port}", seen, more


async def test_its_own_page_logs_in_and_nobody_else_gets_that_session(ui):
    browser, origin, seen, _ = ui
    own = {"Origin": origin, "Sec-Fetch-Site": "same-origin"}
    login = await browser.post("/login", data={"password": "a"}, headers=own, allow_redirects=False)
    assert (login.status, login.cookies["SESSION"].value) == (302, "mine")
    assert "Access-Control-Allow-Origin" not in login.headers
    await browser.get("/api?q=a%26b%20c", headers={"Cookie": "SESSION=mine"})
    await browser.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert seen == [
        ("POST", "/login", "password=a", {}),
        ("GET", "/api?q=a%26b%20c", "", {"SESSION": "mine"}),
        ("GET", "/", "", {}),
    ]


async def test_other_origins_and_large_bodies_never_reach_it(ui):
    browser, _, seen, _ = ui
    for headers in (
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
        {"Host": "example.com:8080", "Origin": "http://example.com:8080"},
    ):
        for method in ("GET", "POST", "OPTIONS"):
            assert (await browser.request(method, "/api", headers=headers)).status == 403
    assert (await browser.post("/api", data="a" * (MAX_BODY_BYTES + 1))).status == 413
    assert seen == []


async def test_messages_arrive_as_they_are_sent(ui):
    browser, _, _, more = ui
    async with asyncio.timeout(30), browser.get("/messages") as stream:
        assert await stream.content.readline() == b"first\n"
        more.set()
        assert await stream.content.read() == b"last\n"
