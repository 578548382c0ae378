"""The page's section by task, in a real browser."""

import pytest
from playwright.async_api import expect

from rollstream.log.retention import delete_below
from rollstream.log.topics import Topic
from rollstream.schemas.records import Erasure
from tests.support.dashboard import HOSTILE, SPELLED, page_of
from tests.support.gateway import chat_for
from tests.support.rollout_logs import Script

pytestmark = pytest.mark.integration

WRONG, MIXED, RIGHT = [("no", 0)] * 2, [("no", 0), ("yes", 1)], [("yes", 1)] * 2


async def test_tasks_are_counted_found_and_followed_to_their_groups(log, make_recipe, chat_model):
    recipe = make_recipe(model={"path": str(chat_model)})
    script, groups = Script.for_log(log, recipe, chat_for(chat_model).encode), []
    for version, learnt in enumerate([WRONG, MIXED, RIGHT]):
        groups.append(await script.group(HOSTILE, learnt, version, source="a:1", dataset="a"))
        await script.group('Say "É"', WRONG, version, source="a:2", dataset="a")
        await script.group("easy", [*RIGHT, "KeyError"], version, source="b:1", dataset="b")
    await script.group("harder", WRONG, 2, source="b:2", dataset="b")
    await script.write(log)
    async with page_of((log, recipe), at="tab=tasks") as page:
        titles, counts = page.locator("#tasks a"), page.locator("#task-counts strong:visible")
        await expect(counts).to_have_text(["2", "1", "1"])
        await expect(titles).to_have_text(['Say "É"', "harder", SPELLED, "easy"])
        figures = page.locator("#tasks tr").last.locator(".number")
        await expect(figures).to_have_text(["100%", "0", "1", "3", "3"])
        rates = "0% at version 0, 50% at version 1, 100% at version 2"
        await expect(page.locator(".sparkline").nth(2)).to_have_attribute("aria-label", rates)

        await page.get_by_role("button", name="Never solved").click()
        await expect(titles).to_have_text(['Say "É"', "harder"])
        await page.fill("[name=task_search]", '"é"')
        await page.reload()
        await expect(titles).to_have_text(['Say "É"'])
        await page.fill("[name=task_search]", "")
        await page.get_by_role("button", name="Never solved").click()
        await page.select_option("[name=task_set]", "a")
        for _ in range(2):
            await page.get_by_role("button", name="Change").click()
        await expect(titles).to_have_text([SPELLED, 'Say "É"'])

        await titles.first.click()
        await expect(page.locator("#task-text")).to_have_text(f"prompt: {SPELLED}")
        headings = [f"Version {version} {version} of 2 passed" for version in range(3)]
        await expect(page.locator("#task-replies h3")).to_have_text(headings)
        await expect(page.locator("#task-replies pre")).to_have_text(["no", "yes", "no", "yes"])
        await script.group(HOSTILE, [(HOSTILE, 0), "boom"], 3, source="a:1", dataset="a")
        await script.write(log)
        await expect(page.locator("#task-replies article").last.locator("pre")).to_have_text(
            [SPELLED, "boom"]
        )
        assert await page.evaluate("window.hit ?? document.images.length") == 0

        await page.get_by_role("link", name=groups[1]).click()
        await expect(page.locator("#rollouts h3")).to_have_text(["Reward 0", "Reward 1"])
        await page.get_by_role("link", name="This task over time").click()
        await expect(page.locator("#task-replies article")).to_have_count(4)

        cut = {topic: await log.ends(topic) for topic in (Topic.TASKS, Topic.TRAJECTORIES)}
        await delete_below(log, cut)
        below = {topic.value: list(ends.values()) for topic, ends in cut.items()}
        await log.write(Topic.CONTROL, Erasure(below=below))
        await expect(page.locator("#task-about")).to_contain_text("has no task")
        assert "onerror" not in await page.content()
