"""The page beside the terminal, TensorBoard and Python, at every step of a real run."""

import asyncio

import numpy as np
import pytest
from playwright.async_api import expect

import rollstream
from rollstream.runs.attach import attach
from tests.support.charts import ChartOnPage
from tests.support.dashboard import page_of
from tests.support.monitor import as_printed, watched_run
from tests.support.sink_readers import tensorboard_curves

pytestmark = pytest.mark.slow

# By its name in Python: the chart that draws it, its label there, and its tag in TensorBoard.
METRICS = {
    "reward": ("reward", "reward", "rollout/reward"),
    "reward/digits": ("reward/", "digits", "rollout/reward/digits"),
    "reward/letters": ("reward/", "letters", "rollout/reward/letters"),
    "rollout/entropy": ("rollout/entropy", "rollout/entropy", "rollout/entropy"),
    "drops/no_signal": ("drops/", "no_signal", "drops/no_signal"),
    "loss": ("loss", "loss", "train/loss"),
    "tokens_per_second": ("tokens_per_second", "tokens_per_second", "train/tokens_per_second"),
    "eval/reward": ("eval/reward", "eval/reward", "eval/reward"),
}


async def read_page(page):
    """What a reader finds under the cursor at each step: `{name: {step: value}}`."""
    found = {name: {} for name in METRICS}
    await expect(ChartOnPage(page, "reward").step).to_have_text("step 8")
    await expect(page.locator("#chart-state")).to_be_empty()
    for step in range(9):
        await ChartOnPage(page, "reward" if step else "eval/reward").hover(step)
        for name, (chart, label, _) in METRICS.items():
            chart = ChartOnPage(page, chart)
            await expect(chart.step).to_have_text(f"step {step}")
            row = chart.node.locator("li", has=page.get_by_text(label, exact=True))
            if await row.locator("data").count() and "at step" not in await row.inner_text():
                found[name][step] = value = float(await row.locator("data").get_attribute("value"))
                shown = (await row.locator("data").inner_text()).replace(",", "")
                assert float(shown) == pytest.approx(value, rel=1e-4)
    return found


async def test_the_page_has_every_other_readers_number_at_every_step(
    tmp_path, tiny_model, on_cluster
):
    run = await asyncio.to_thread(watched_run, tmp_path, tiny_model, *on_cluster)
    rows = await asyncio.to_thread(rollstream.open_run(run.path).metrics)
    async with attach(str(run.path), None) as opened, page_of((opened.log, opened.recipe)) as page:
        on_page = await read_page(page)

    board = tensorboard_curves(run.path)
    for name, (*_, tag) in METRICS.items():
        assert on_page[name] == {row["version"]: row[name] for row in rows if name in row} != {}
        assert [(step, np.float32(value)) for step, value in on_page[name].items()] == board[tag]
    assert list(run.lines) == list(on_page["reward"]) == [*range(1, 9)]
    for step, line in run.lines.items():
        for name in line.keys() & METRICS:
            assert as_printed(on_page[name][step], line[name]) == line[name]
