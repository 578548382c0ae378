"""Headless Chromium, which reaches loopback only."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

QUIET = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@asynccontextmanager
async def open_page(url, **options):
    """Fails if a script raises, or if the page asks any other server for anything."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        page, faults = await browser.new_page(**options), []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error))
        own = url.partition("?")[0]
        page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        try:
            await page.goto(url)
            yield page
        finally:
            await browser.close()
        assert faults == []
