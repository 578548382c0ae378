"""The page against a cluster's broker that asks for a login over TLS."""

import asyncio
import shlex
import uuid

import pytest
from playwright.async_api import expect

from tests.support.browser import open_page
from tests.support.cli import in_background
from tests.support.pages_of_runs import ENDLESS, QUICK, printed, screenshot, url_in
from tests.support.secure_broker import USER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EVERYTHING = ["Read", "Write", "Create", "Delete", "Alter", "Describe", "DescribeConfigs"]


async def test_a_page_follows_a_run_through_a_stop_and_a_resume_with_other_settings(
    broker, task, secrets
):
    name, keys = f"page-{uuid.uuid4().hex[:8]}", broker.settings("SASL", sasl="SCRAM-SHA-512")
    keys |= {"username": USER}
    rights = [(EVERYTHING, kind, f"{name}*") for kind in ("topic", "group", "transactional-id")]
    await broker.allow([*rights, (["Describe", "DescribeConfigs"], "cluster", "kafka-cluster")])
    arguments = ["up", "tiny.yaml", f"run.name={name}", "run.dir=run", *QUICK, *ENDLESS]
    arguments += [f"kafka.{key}={value}" for key, value in keys.items()]
    (elsewhere := task / "elsewhere").mkdir()
    login = {f"ROLLSTREAM_KAFKA_{k.upper()}": keys[k] for k in ("ca_file", "sasl", "username")}
    by_name = ["dashboard", name, "--bootstrap", broker.address["SASL"], "--port", "0"]

    with in_background(*arguments, cwd=task) as up:
        await url_in(task / "up.out")
        with in_background(*by_name, cwd=elsewhere, env=login) as dashboard:
            async with open_page(await url_in(elsewhere / "up.out")) as page:
                await printed(task / "up.out", "step +2/")
                await expect(page.locator(".state.up")).to_have_count(5, timeout=60_000)
                await expect(page.locator("#eta")).to_contain_text("left", timeout=60_000)
                up.terminate()
                await asyncio.to_thread(up.wait, 120)
                page.set_default_timeout(60_000)
                await page.locator("#run-state", has_text="Stopped").wait_for()
                steps = int((await page.locator("#version").inner_text()).split()[1]) + 2

                with in_background(*arguments, f"train.steps={steps}", cwd=task) as again:
                    assert await asyncio.to_thread(again.wait, 300) == 0
                await page.locator("#version", has_text=f"Version {steps} of {steps}").wait_for()
                await page.locator("#run-state", has_text="Done").wait_for()
                await page.locator("figure", has_text="Reward").first.wait_for()
                await screenshot(page, "cluster-done")
                await page.get_by_role("link", name="Rollouts").click()
                await page.locator("#groups a").first.click()
                await page.locator("#tab-rollouts", has_text="<user>say").wait_for()

                dashboard.terminate()
                await page.locator("#trouble", has_text="rollstream dashboard").wait_for()
                banner = await page.locator("#trouble").inner_text()
    assert shlex.split(banner.partition("again: rollstream ")[2]) == by_name[:4]
