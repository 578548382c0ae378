"""Reading and rating conversations, in a real browser."""

import pytest
from playwright.async_api import expect

from rollstream.log.topics import Topic
from tests.support.dashboard import HOSTILE, SPELLED, page_of
from tests.support.gateway import ADMIN, gateway_on, user
from tests.support.kafka import records

pytestmark = pytest.mark.integration


async def test_a_rating_needs_the_admin_key(log, make_recipe, chat_model):
    settings = {"port": 0, "settle": 600, "admin_key": ADMIN}
    recipe = make_recipe(model={"path": str(chat_model)}, gateway=settings)
    opened = page_of((log, recipe), at="tab=conversations")
    async with gateway_on(recipe, log) as gateway, opened as page:
        gateway.key = await gateway.new_key("agent")
        await gateway.say(user(HOSTILE))
        await expect(page.locator("#conversations pre").first).to_have_text(f"user: {SPELLED}")
        await page.click("text=Good")
        for key in (gateway.key, ADMIN):
            await expect(page.locator("#trouble")).to_contain_text("in the file admin.key")
            await expect(page.locator("[name=key]")).to_be_focused()
            await page.fill("[name=key]", key)
            await page.click("text=/^Use$/")
        await expect(page.locator("#conversations")).to_contain_text("rated 1")
        await page.click("text=Bad")
        await expect(page.locator("#conversations")).to_contain_text("rated -1")
    assert [e.reward for e in await records(log, Topic.TURNS) if e.type == "rating"] == [1, -1]
