"""The page under Compose, in a browser on the stack's host."""

import asyncio
import os
import shlex
import signal
import subprocess

import pytest
from playwright.async_api import expect

from tests.support.browser import open_page
from tests.support.cli import write_task
from tests.support.compose.stack import Stack
from tests.support.pages_of_runs import ENDLESS, screenshot
from tests.support.programs import program
from tests.support.tiny import write_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROLES = ["dispatcher", "rollout", "grouper", "masker", "trainer"]


@pytest.fixture
def stack(network, tmp_path, monkeypatch):
    stack = Stack(network, tmp_path)
    (model := stack.checkout / "mine/model").mkdir(parents=True)
    write_task(model.parent, write_tiny_model(model).name)
    subprocess.run(["chmod", "-R", "a+rX", stack.checkout], check=True)
    inside = [program("ip"), "netns", "exec", stack.host.namespace, program("chromium")]
    (browser := tmp_path / "chromium").write_text(f'#!/bin/sh\nexec {shlex.join(inside)} "$@"\n')
    browser.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return stack


async def test_the_page_shows_crashes_a_failure_and_a_resume_with_other_settings(stack):
    async def up(*more):
        arguments = ["gateway=null", "masker.score=false", "run.restarts=1", *ENDLESS, *more]
        assert await asyncio.to_thread(stack.up, RECIPE="mine/tiny.yaml", ARGS=" ".join(arguments))

    async def until(condition):
        await asyncio.to_thread(stack.wait_until, condition, 400)

    await up()
    await until(lambda: "its key" in stack["dashboard"].logs)
    key = stack.exec("cli", "cat", "/data/current/admin.key").strip()
    async with open_page("http://127.0.0.1:8500/") as page:
        await page.fill("#key input", key)
        await page.press("#key input", "Enter")
        await until(lambda: "2/100000" in stack["cli"].logs)
        await expect(page.locator(".state.up")).to_have_count(5, timeout=60_000)
        await page.locator("figure", has_text="Reward").first.wait_for()
        await screenshot(page, "compose-running")

        stack["trainer"].signal(signal.SIGSTOP)
        await page.locator("#flow li.down h3", has_text="trainer").wait_for()
        await page.locator("#verdict", has_text="docker compose logs trainer").wait_for()

        # Its next process finds no weights.
        weights = stack.checkout / "mine/model/model.safetensors"
        weights.rename(hidden := weights.with_name("hidden"))
        stack["trainer"].signal(signal.SIGKILL)
        await until(lambda: all(stack[name].at_rest for name in ROLES))
        await page.locator("#run-state", has_text="Failed").wait_for()
        await expect(page.locator("#verdict")).to_contain_text("trainer failed 2 times in a row")
        await expect(page.locator("#crashes li")).to_contain_text(["mine/model", "was killed"])
        await screenshot(page, "compose-failed")
        assert "2 crashes" in stack.exec("cli", "rollstream", "status", "tiny")

        hidden.rename(weights)
        steps = int((await page.locator("#version").inner_text()).split()[1]) + 2
        await up(f"train.steps={steps}")
        await until(lambda: all(stack[name].at_rest for name in ROLES))
        await page.locator("#version", has_text=f"Version {steps} of {steps}").wait_for()
        await page.locator("#run-state", has_text="Done").wait_for()
        await expect(page.locator("#crashes")).to_be_hidden()
    assert "2/100000" in (stack.volumes / "data/runs/tiny/logs/up.log").read_text()
