"""How soon the dashboard opens on many trajectories and on many steps, and its server's memory."""

import argparse
import asyncio
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.async_api import Page, async_playwright

from benchmarks.arguments import at_least
from benchmarks.harness import ROLLSTREAM, judge, machine
from benchmarks.shapes import Shape, random_batch
from rollstream.log.broker import writable_log
from rollstream.log.control import begin_run
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.monitor.groups import group_metric
from rollstream.monitor.steps import report_step
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Metric, TrainerState, Weights
from rollstream.schemas.rollouts import Sample

SHAPE = Shape(system=100, question=50, reply=100, groups=1)
GROUPS_PER_STEP = 16
STEP_METRICS = ["loss", "grad_norm", "lr", "lag_mean", "masked_share", "logprob_gap_mean", "tokens"]
STEP_METRICS += [f"other_{number}" for number in range(17)]


class Visit(NamedTuple):
    first_curve: float
    all_read: float
    reopened: float
    peak_mb: float


async def fill_with_trajectories(log: RunLog, recipe: Recipe, count: int) -> None:
    like, state = (
        random_batch(SHAPE, 50_000),
        TrainerState(offsets=[], read_to=[], floor=0, trained=[]),
    )

    async def write_group(name: str) -> None:
        own = [each.model_copy(update={"group": name}) for each in like]
        spans = await asyncio.gather(*(log.write(Topic.TRAJECTORIES, each) for each in own))
        keep = [True] * (SHAPE.reply * len(own))
        sample = Sample(group=name, trajectories=own, advantages=[0.0] * len(own), keep=keep)
        await log.write(Topic.SAMPLES, sample)
        places = {each.rollout: span for each, span in zip(own, spans, strict=True)}
        await log.write(Topic.METRICS, group_metric(name, own, places, recipe))

    groups = [f"g{number}" for number in range(count // SHAPE.group_size)]
    for version, first in enumerate(range(0, len(groups), GROUPS_PER_STEP), 1):
        await asyncio.gather(*map(write_group, names := groups[first : first + GROUPS_PER_STEP]))
        metrics = {"loss": 0.1, "seconds": 1, "tokens": 1000}
        stored = {"uri": "none", "checksum": "none", "spans": [], "trainer": state}
        event = Weights(
            version=version,
            groups=names,
            metrics=metrics,
            recipe_offset=0,
            rollbacks=0,
            lr_share=1.0,
            **stored,
        )
        await log.write(Topic.WEIGHTS, event)
        await report_step(log, event)


async def fill_with_steps(log: RunLog, _: Recipe, count: int) -> None:
    noise = random.Random(0).random
    for first in range(1, count + 1, 500):
        metrics = []
        for version in range(first, min(first + 500, count + 1)):
            group = {"rollouts": 8, "reward": noise()}
            step = {name: noise() for name in STEP_METRICS} | {"version": version, "seconds": 1}
            metrics.append(Metric(role="grouper", name="group", values=group))
            metrics.append(Metric(role="trainer", name="step", values=step))
        await asyncio.gather(*(log.write(Topic.METRICS, each) for each in metrics))


async def all_trajectories(page: Page, count: int) -> None:
    await page.get_by_role("link", name="Rollouts").click()
    await page.wait_for_selector(f'#count:text-is("{count:,}")')
    await page.wait_for_selector("#groups a")


async def all_steps(page: Page, count: int) -> None:
    await page.wait_for_selector(f'[data-chart="reward"] .at:text-is("step {count:,}")')


@asynccontextmanager
async def page_of(log: RunLog) -> AsyncIterator[tuple[Page, str, psutil.Process]]:
    """An empty page, the dashboard's address, and its server."""
    where = [log.name, "--bootstrap", log.cluster.bootstrap, "--port", "0"]
    server = await asyncio.create_subprocess_exec(*ROLLSTREAM, "dashboard", *where, stdout=-1)
    assert server.stdout is not None
    try:
        url = (await server.stdout.readline()).decode().split()[-1]
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = await browser.new_page()
            page.set_default_timeout(0)
            yield page, url, psutil.Process(server.pid)
    finally:
        server.terminate()
        await server.wait()


async def visit(log: RunLog, see_all: Callable[[Page], Awaitable[None]]) -> Visit:
    async with page_of(log) as (page, url, server):
        start = time.perf_counter()
        await page.goto(url)
        await page.wait_for_selector("#curves polyline", state="attached")
        first_curve, peak = time.perf_counter() - start, 0
        seeing = asyncio.ensure_future(see_all(page))
        while not (await asyncio.wait([seeing], timeout=0.05))[0]:
            peak = max(peak, server.memory_info().rss)
        await seeing
        all_read, start = time.perf_counter() - start, time.perf_counter()
        await page.reload()
        await see_all(page)
        reopened = time.perf_counter() - start
        return Visit(first_curve, all_read, reopened, max(peak, server.memory_info().rss) / 1e6)


KINDS = {
    "trajectories": (fill_with_trajectories, all_trajectories),
    "steps": (fill_with_steps, all_steps),
}


async def measure(kind: str, count: int) -> Visit:
    fill, see_all = KINDS[kind]
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Recipe(run={"name": "long", "dir": Path(scratch)}, model={"path": scratch})
        async with writable_log(recipe, Path(scratch), print) as (log, _):
            await begin_run(log, recipe)
            await fill(log, recipe, count)
            os.sync()
            found = await visit(log, lambda page: see_all(page, count))
    figures = ", ".join(f"{name} {value:.2f}" for name, value in found._asdict().items())
    print(f"{count:,} {kind}: {figures}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for kind in KINDS:
        parser.add_argument(f"--{kind}", type=at_least(80), default=100_000)
    counts, verdicts = vars(parser.parse_args()), []
    print(machine())
    for kind, count in counts.items():
        tenth = count // 80 * 8
        small, large = asyncio.run(measure(kind, tenth)), asyncio.run(measure(kind, 10 * tenth))
        growth = large.peak_mb / small.peak_mb
        verdicts += [
            judge(f"{kind}: seconds to the first curve", [large.first_curve], 2, at_most=True),
            judge(f"{kind}: memory for 10 times the log", [growth], 1.25, at_most=True),
        ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
