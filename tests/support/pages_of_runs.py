"""Following a real `up` in a browser."""

import asyncio
import json
import os
import re
from pathlib import Path

from tests.support.cli import wait_until

# Never solved and never short of groups, so that it runs until it is told to stop.
ENDLESS = ["train.lr=1e-5", "advantage.drop_no_signal=false", "train.steps=100000"]
QUICK = ["masker.score=false", "dashboard.port=0"]
HIDE = """() => {
  Object.defineProperty(document, "hidden", { get: () => true });
  window.setTimeout = window.requestAnimationFrame = () => 0;
}"""
"""Hides the tab, and stops its timers, which a browser may hold back for a minute."""


async def eventually(condition, seconds=240):
    return await asyncio.to_thread(wait_until, condition, seconds)


async def printed(file, pattern):
    def search():
        found = re.search(pattern, text := file.read_text())
        assert found or not re.search(r"^(error: |Traceback)", text, re.MULTILINE), text
        return found

    return await eventually(search)


async def url_in(file):
    return (await printed(file, r"dashboard.* is at (\S+)"))[1]


def pid_of(folder, role):
    return next(iter(json.loads((folder / "run.json").read_text())["pids"].get(role, [])), None)


async def screenshot(page, name):
    """Saves one if ROLLSTREAM_SCREENSHOTS names a folder."""
    if folder := os.environ.get("ROLLSTREAM_SCREENSHOTS"):
        await page.screenshot(path=Path(folder, f"{name}.png"))
