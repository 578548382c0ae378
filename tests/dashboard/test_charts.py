"""The curves, in a real browser."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.async_api import expect

from rollstream.dashboard.curves import MAX_POINTS, Curve, Curves
from rollstream.dashboard.follower import LogFollower
from rollstream.log.topics import Topic
from rollstream.schemas.records import Drop, Metric
from tests.support.cli import wait_until
from tests.support.dashboard import page_of, step
from tests.support.kafka import open_log, running
from tests.support.records import trajectory, weights

pytestmark = pytest.mark.integration


@pytest.fixture
def recipe(make_recipe, chat_model):
    return make_recipe(model={"path": str(chat_model)})


async def test_a_group_that_was_trained_is_not_counted_among_the_drops(log, recipe):
    await log.write(Topic.WEIGHTS, weights(1, ["trained"]))
    for group, reason in (("trained", "expired"), ("dropped", "stale")):
        await log.write(Topic.DROPS, Drop(group=group, stage="grouper", reason=reason))
    following = LogFollower(log)
    async with running(following.run()):
        await asyncio.to_thread(wait_until, lambda: following.caught_up)
    assert following.curves.points() == {"drops/stale": [(0, 1)]}


def test_odd_records_spoil_no_other_curve():
    curves = Curves()
    parts = {f"reward/{number}": 1 for number in range(256)}
    curves.add_metric(Metric(role="grouper", name="group", values=parts | {"reward": 1}))
    curves.add_trajectory(trajectory(version=10**9))
    curves.add_drop(Drop(group="g", stage="masker", reason="stale"))
    curves.add_metric(step(1e18))
    assert {"reward", "drops/stale", "entropy"} & curves.points().keys() == {
        "reward",
        "drops/stale",
    }


async def test_two_runs_are_laid_over_each_other_and_followed(log, recipe, make_recipe):
    other = make_recipe(run={"name": f"{log.name}-b"})
    async with open_log(other) as second, page_of((log, recipe), (second, other)) as page:
        await expect(page.locator("#curves")).to_have_text("Nothing has been measured yet.")
        for rollouts, reward in ((3, 1), (1, 0)):
            values = {"rollouts": rollouts, "reward": reward}
            await log.write(Topic.METRICS, Metric(role="grouper", name="group", values=values))
        await log.write(Topic.METRICS, step(1, loss=0.5, lag_max=0, logprob_gap_mean=0.4))
        await second.write(Topic.METRICS, step(1, loss=0.25))
        legends = [f"{log.name} 0.75 at 0", f"{log.name} 0.5 at 1", f"{second.name} 0.25 at 1"]
        await expect(page.locator(".legend span")).to_contain_text(legends)
        await expect(page.locator("polyline.other")).to_have_count(1)
        await expect(page.locator("polyline.other")).to_have_css("stroke-width", "7px")  # a dot
        await expect(page.locator("#warnings")).to_contain_text("Sampler and trainer disagree")


@given(st.integers(1, 5000), st.integers(1, 10**6))
def test_a_curve_stays_small_and_keeps_its_total(count, stride):
    curve = Curve()
    for number in range(count):
        curve.add(number * stride, 2.0)
    assert 0 < len(curve.means()) <= MAX_POINTS
    assert {value for _, value in curve.means()} == {2.0}
    rates = curve.rates((count - 1) * stride)
    width = rates[1][0] if len(rates) > 1 else 1
    assert len(rates) <= 2 * MAX_POINTS
    assert sum(value for _, value in rates) * width == pytest.approx(2 * count)
