"""How soon the dashboard opens on a long log, and its server's memory beside a tenth of that."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.async_api import async_playwright

from benchmarks.arguments import at_least
from benchmarks.harness import ROLLSTREAM, judge, machine
from benchmarks.shapes import Shape, random_batch
from rollstream.log.broker import writable_log
from rollstream.log.control import begin_run
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Metric, TrainerState, Weights
from rollstream.schemas.rollouts import Sample

SHAPE = Shape(system=100, question=50, reply=100, groups=1)
GROUPS_PER_STEP = 16


class Visit(NamedTuple):
    first_curve: float
    all_read: float
    reopened: float
    peak_mb: float


async def fill(log: RunLog, count: int) -> None:
    like, state = (
        random_batch(SHAPE, 50_000),
        TrainerState(offsets=[], read_to=[], floor=0, trained=[]),
    )

    async def write_group(name: str) -> None:
        own = [each.model_copy(update={"group": name}) for each in like]
        await asyncio.gather(*(log.write(Topic.TRAJECTORIES, each) for each in own))
        keep = [True] * (SHAPE.reply * len(own))
        sample = Sample(group=name, trajectories=own, advantages=[0.0] * len(own), keep=keep)
        await log.write(Topic.SAMPLES, sample)
        values = {"rollouts": len(own), "reward": 0.5}
        await log.write(Topic.METRICS, Metric(role="grouper", name="group", values=values))

    groups = [f"g{number}" for number in range(count // SHAPE.group_size)]
    for version, first in enumerate(range(0, len(groups), GROUPS_PER_STEP), 1):
        await asyncio.gather(*map(write_group, names := groups[first : first + GROUPS_PER_STEP]))
        values = {"version": version, "loss": 0.1, "seconds": 1, "tokens": 1000}
        stored = {"uri": "none", "checksum": "none", "spans": [], "trainer": state, "metrics": {}}
        await log.write(
            Topic.WEIGHTS,
            Weights(
                version=version, groups=names, recipe_offset=0, rollbacks=0, lr_share=1.0, **stored
            ),
        )
        await log.write(Topic.METRICS, Metric(role="trainer", name="step", values=values))


async def visit(log: RunLog, count: int) -> Visit:
    where = [log.name, "--bootstrap", log.cluster.bootstrap, "--port", "0"]
    server = await asyncio.create_subprocess_exec(*ROLLSTREAM, "dashboard", *where, stdout=-1)
    assert server.stdout is not None
    process, peak = psutil.Process(server.pid), 0
    try:
        url = (await server.stdout.readline()).decode().split()[-1]
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page, start = await browser.new_page(), time.perf_counter()
            await page.goto(url)
            await page.wait_for_selector("#curves polyline", state="attached")
            first_curve = time.perf_counter() - start
            await page.get_by_role("link", name="Rollouts").click()
            while await page.inner_text("#count") != f"{count:,}":
                peak = max(peak, process.memory_info().rss)
                await asyncio.sleep(0.05)
            all_read, start = time.perf_counter() - start, time.perf_counter()
            await page.reload()
            await page.wait_for_selector("#groups a")
            reopened = time.perf_counter() - start
            return Visit(
                first_curve, all_read, reopened, max(peak, process.memory_info().rss) / 1e6
            )
    finally:
        server.terminate()
        await server.wait()


async def measure(count: int) -> Visit:
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Recipe(run={"name": "long", "dir": Path(scratch)}, model={"path": scratch})
        async with writable_log(recipe, Path(scratch), print) as (log, _):
            await begin_run(log, recipe)
            await fill(log, count)
            os.sync()
            found = await visit(log, count)
    figures = ", ".join(f"{name} {value:.2f}" for name, value in found._asdict().items())
    print(f"{count:,} trajectories: {figures}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=at_least(80), default=100_000)
    tenth = parser.parse_args().trajectories // 80 * 8
    print(machine())
    small, large = asyncio.run(measure(tenth)), asyncio.run(measure(10 * tenth))
    verdicts = [
        judge("seconds to the first curve", [large.first_curve], 2, at_most=True),
        judge("memory for 10 times the log", [large.peak_mb / small.peak_mb], 1.25, at_most=True),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
