"""Runs whose numbers are written straight to a log, and reading their charts in a browser."""

import asyncio

from playwright.async_api import expect

from rollstream.log.topics import Topic
from rollstream.schemas.records import Estimate, Evaluation, Metric
from tests.support.dashboard import step


def group(reward, rollouts=8, **parts):
    values = {f"reward/{name}": value for name, value in parts.items()}
    values |= {"rollouts": rollouts, "reward": reward}
    return Metric(role="grouper", name="group", values=values)


def evaluation(version, setup="first", uri=None, **means):
    """Each interval reaches 0.1 to each side. A name other than `reward` is a set's."""
    named = {name if name == "reward" else f"reward/{name}": mean for name, mean in means.items()}
    metrics = {name: Estimate(mean=m, low=m - 0.1, high=m + 0.1) for name, m in named.items()}
    sets = dict.fromkeys(means.keys() - {"reward"}, 10)
    return Evaluation(version=version, metrics=metrics, rows=20, sets=sets, setup=setup, uri=uri)


async def write_metrics(log, metrics):
    await asyncio.gather(*(log.write(Topic.METRICS, each) for each in metrics))


async def write_steps(log, rewards, first=1):
    """One group and one step for each reward. The loss is a thousandth of the step."""
    pairs = ((group(each), step(n, loss=n / 1000)) for n, each in enumerate(rewards, first))
    await write_metrics(log, (metric for pair in pairs for metric in pair))


class ChartOnPage:
    def __init__(self, page, name):
        self.page, self.node = page, page.locator(f'[data-chart="{name}"]')
        self.plot, self.step = self.node.locator(".plot"), self.node.locator(".at")
        self.labels, self.values = self.node.locator(".label"), self.node.locator("data")
        self.notes = self.node.locator(".legend small")

    async def shows(self, step, *values):
        await expect(self.step).to_have_text(f"step {step:,}")
        await expect(self.values).to_have_text(list(values))

    async def place_of(self, step):
        """Where a step lies on the screen, going by the labelled ticks as a reader would."""
        await self.page.locator("#flow li").first.wait_for()  # or it would push the charts down
        await self.plot.scroll_into_view_if_needed()
        box = await self.plot.bounding_box()
        script = """plot => [...plot.querySelectorAll('.x')].map(label =>
            [label.textContent, label.previousSibling.x1.baseVal.value])"""
        (low, left), *_, (high, right) = await self.plot.evaluate(script)
        low, high = (float(each.replace(",", "").replace("k", "e3")) for each in (low, high))
        x = left + (step - low) / (high - low) * (right - left)
        return box["x"] + x, box["y"] + box["height"] / 2

    async def hover(self, step):
        await self.page.mouse.move(*await self.place_of(step))

    async def colours(self):
        """Of its lines, in the legend's order, which is checked to have the same."""
        script = "all => all.map(each => getComputedStyle(each).color)"
        lines = (await self.node.locator(".line").evaluate_all(script))[::-1]
        assert lines == await self.node.locator(".swatch").evaluate_all(script)
        return lines
