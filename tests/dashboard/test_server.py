"""Who may read the page, and what it shows as a run comes and goes."""

import asyncio
import re
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import aiohttp
import pytest
from playwright.async_api import expect

from rollstream.dashboard.server import serve
from rollstream.producers.gateway.keys import admin_key
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import InputError
from rollstream.store.run_folder import RunFolder
from tests.support.browser import open_page
from tests.support.cli import in_background, wait_until
from tests.support.dashboard import page_of

pytestmark = pytest.mark.integration


@pytest.fixture
def recipe(make_recipe, chat_model):
    return make_recipe(model={"path": str(chat_model)})


async def test_a_page_that_outlives_its_server_says_how_to_see_the_run(log, recipe):
    async with AsyncExitStack() as server:
        url = await server.enter_async_context(serve([AttachedRun(log, recipe)], "127.0.0.1", 0))
        async with open_page(url) as page:
            await expect(page.locator("#name")).to_have_text(log.name)
            await server.aclose()
            await expect(page.locator("#trouble")).to_contain_text(f"dashboard {log.name}")
            await expect(page.locator("#flow")).to_have_css("opacity", "0.45")


async def test_the_token_leaves_the_address_and_a_browser_without_it_sees_nothing(log, recipe):
    async with page_of((log, recipe)) as page:
        await expect(page.locator("#name")).to_have_text(log.name)
        assert "token" not in page.url
        await page.reload()
        await expect(page.locator("#name")).to_have_text(log.name)
        await page.evaluate("localStorage.clear()")
        await page.reload()
        await expect(page.locator("#trouble")).to_contain_text("with its token")
        assert log.name not in await page.content()


async def test_who_may_read(log, recipe, monkeypatch):
    async def status(route, method="GET", **headers):
        async with http.request(method, f"{base}{route}", headers=headers) as answer:
            return answer.status

    monkeypatch.delenv("ROLLSTREAM_ADMIN_KEY", raising=False)
    runs = [AttachedRun(log, recipe)]
    async with aiohttp.ClientSession() as http:
        async with serve(runs, "127.0.0.1", 0) as url:
            base, _, token = url.partition("?")
            for route in ("overview", "flow", "groups", "place", "group", "conversations"):
                for query in ("", "token=", "token=%C3%A9", token[:-1]):
                    assert await status(f"api/{route}?{query}", Authorization="Bearer ") == 401
            assert await status(f"api/groups?{token}") == 200
            assert await status(f"api/rate?{token}", "POST") == 401
            assert await status(f"api/groups?{token}", Host="rebound.invalid") == 403
            assert await status(f"api/groups?{token}&version={2**70}") == 400
            assert await status(f"api/group?{token}&name=none") == 404
            with pytest.raises(InputError, match="cannot listen"):
                await serve(runs, "127.0.0.1", urlsplit(url).port).__aenter__()
        with (folder := RunFolder(recipe.run.folder)).hold():
            folder.claim(recipe)
        key = admin_key(recipe)
        async with serve(runs, "127.0.0.1", 0) as url:
            base = url.partition("?")[0]
            assert await status(f"api/groups?{token}", Authorization="Bearer no") == 401
            assert await status("api/groups", Authorization=f"Bearer {key}") == 200


@pytest.mark.slow
async def test_a_real_run_while_it_is_up_and_afterwards(task):
    async def url_in(name):
        found = lambda: re.search(r"dashboard.* is at (\S+)", (task / name).read_text())  # noqa: E731
        return (await asyncio.to_thread(wait_until, found))[1]

    arguments = [
        "tiny.yaml",
        "run.dir=run",
        "train.steps=5000",
        "train.lr=1e-5",
        "dashboard.port=0",
    ]
    with in_background("up", *arguments, cwd=task) as up:
        async with open_page(await url_in("up.out")) as page:
            await expect(page.locator(".state.up")).to_have_count(5, timeout=120_000)
            await expect(page.locator(".slowest")).to_contain_text("the bottleneck")
            await expect(page.locator("#flow li").last).to_contain_text("steps/min")
            await expect(page.locator("figcaption")).to_contain_text(["Reward", "Loss", "Entropy"])
        with in_background("dashboard", "run", "--port", "0", cwd=task, output="own.out"):
            async with open_page(await url_in("own.out")) as page:
                up.terminate()
                await expect(page.locator(".state.down")).to_have_count(5)
                await page.get_by_role("link", name="Rollouts").click()
                await page.select_option("[name=outcome]", "trained")
                await page.fill("[name=task]", "say six")
                await expect(page.locator("#groups tr").first).to_contain_text("say six")
                await page.locator("#groups a").first.click()
                await expect(page.locator("#prompt")).to_contain_text("<user>say six<end>")
                await expect(page.locator("#rollouts article")).to_have_count(8)
