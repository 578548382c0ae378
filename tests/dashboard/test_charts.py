"""The overview's charts, warnings and comparison, in a real browser."""

import re
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import expect

from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.monitor.groups import group_metric
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Segment
from tests.support.browser import open_browser
from tests.support.charts import ChartOnPage, evaluation, group, write_metrics, write_steps
from tests.support.dashboard import HOSTILE, SPELLED, page_of, step
from tests.support.gateway import chat_for
from tests.support.kafka import open_log
from tests.support.records import trajectory

pytestmark = [pytest.mark.integration, pytest.mark.asyncio(loop_scope="module")]

REWARDS = [0.1, 0.2, 0.15, 0.3, 0.45, 0.5, 0.61, 0.822, 0.7, 0.9]
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with open_browser() as opened:
        yield opened


@pytest.fixture
def new_run(make_recipe):
    @asynccontextmanager
    async def begin(**sections):
        async with open_log(recipe := make_recipe(**sections)) as log:
            await begin_run(log, recipe)
            yield log, recipe

    return begin


def titles_on(page):
    return page.locator("#curves figcaption")


async def test_the_cursor_reads_the_step_under_it_and_stays_there_as_the_run_goes_on(
    browser, new_run
):
    async with new_run() as (log, recipe), page_of((log, recipe), browser=browser) as page:
        await expect(page.locator("#no-curves")).to_be_visible()
        await write_steps(log, REWARDS[:6])
        for name in ("a", "b"):
            await log.write(Topic.DROPS, Drop(group=name, stage="masker", reason="stale"))
        await write_steps(log, REWARDS[6:], first=7)
        reward, loss, drops = (ChartOnPage(page, name) for name in ("reward", "loss", "drops/"))
        await reward.shows(10, "0.9")
        await expect(reward.node.locator(".x")).to_have_text(["0", "2", "4", "6", "8", "10"])
        ticks = ["0", "0.2", "0.4", "0.6", "0.8", "1.0"]
        await expect(reward.node.locator(".y")).to_have_text(ticks)

        await reward.hover(8)
        await drops.shows(8, "0")
        await reward.hover(7)
        await reward.shows(7, "0.61")
        await loss.shows(7, "0.007")
        await drops.shows(7, "2")

        await write_steps(log, [1.0] * 10, first=11)
        await expect(reward.plot).to_have_attribute("aria-valuemax", "20")
        await reward.shows(7, "0.61")
        await page.mouse.move(0, 0)
        await reward.shows(20, "1")


async def test_keyboard_zoom_smoothing_and_added_metrics_are_kept_in_the_address(browser, new_run):
    async with new_run() as (log, recipe), page_of((log, recipe), browser=browser) as page:
        await write_steps(log, REWARDS)
        await log.write(
            Topic.METRICS, step(11, loss=1, **{f"a,{HOSTILE}": 4, "clamped_share": 0.5})
        )
        reward = ChartOnPage(page, "reward")
        await expect(reward.plot).to_have_attribute("aria-valuemax", "11")
        for key, at in (("ArrowLeft", 9), ("Home", 1), ("ArrowLeft", 1), ("ArrowRight", 2)):
            await reward.plot.press(key)
            await reward.shows(at, str(REWARDS[at - 1]))
        await expect(reward.plot).to_have_attribute("aria-valuetext", re.compile("step 2.*0.2"))

        await page.get_by_label("Smoothing").fill("2")
        await expect(reward.notes).to_have_text("smoothed 0.167")  # (0.2 + 0.1 / 2) / 1.5
        await reward.shows(2, "0.2")
        await expect(reward.node.locator("polyline")).to_have_class(["faded", "smooth"])

        await page.mouse.move(*await reward.place_of(2))
        await page.mouse.down()
        await reward.hover(6)
        await page.mouse.up()
        await expect(ChartOnPage(page, "loss").node.locator(".x")).to_have_text(list("23456"))
        await expect(reward.node.locator(".y").last).to_have_text("0.5")
        await page.mouse.move(0, 0)

        picker = page.get_by_role("combobox", name="Add a metric")
        await picker.fill("ONERROR")
        await expect(page.locator("#metrics li")).to_have_text([f"a,{SPELLED}"])
        await picker.press("Enter")
        await picker.fill("clamp")
        await page.get_by_role("option", name="clamped_share").click()
        await reward.node.get_by_role("button", name="log").click()

        await page.reload()
        titles = ["clamped_share", f"a,{SPELLED}", "Reward", "Loss"]
        await expect(titles_on(page)).to_have_text(titles)
        await reward.shows(2, "0.2")
        await expect(reward.notes).to_have_text("smoothed 0.167")
        await expect(reward.node.locator(".x")).to_have_text(list("23456"))
        await expect(reward.node.locator(".y")).to_have_text(["0.1", "0.2", "0.5", "1"])
        assert await page.evaluate("window.hit ?? document.images.length") == 0

        await page.get_by_role("button", name="Remove clamped_share").click()
        await expect(titles_on(page)).to_have_text(titles[1:])
        for key, last in (("0", "11"), ("+", "7")):
            await reward.plot.press(key)
            await expect(reward.plot).to_have_attribute("aria-valuemax", last)
        await page.go_back()
        await expect(reward.plot).to_have_attribute("aria-valuemax", "11")


async def test_a_finger_reads_a_step_and_two_zoom(browser, new_run):
    async with new_run() as run, page_of(run, browser=browser, **PHONE) as page:
        await write_steps(run[0], REWARDS)
        reward, device = ChartOnPage(page, "reward"), await page.context.new_cdp_session(page)

        async def touch(*moments):
            for number, steps in enumerate([*moments, []]):
                places = enumerate([await reward.place_of(each) for each in steps])
                points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in places]
                kind = "touchStart" if not number else "touchMove" if steps else "touchEnd"
                await device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

        await reward.shows(10, "0.9")
        await page.touchscreen.tap(*await reward.place_of(7))
        await reward.shows(7, "0.61")
        await touch([8], [6], [4])
        await reward.shows(4, "0.3")
        await touch([3, 7], [2, 8], [0, 10])
        await expect(reward.node.locator(".x")).to_have_text(list("34567"))
        assert await page.evaluate("document.documentElement.scrollWidth") == 390


async def test_a_long_run_keeps_its_spike_and_each_steps_own_value(browser, new_run):
    losses = {n: 50 if n == 1777 else n * 7919 % 1000 / 1000 for n in range(1, 3001)}
    async with new_run() as (log, recipe):
        await write_metrics(log, (step(n, loss=loss) for n, loss in losses.items()))
        async with page_of((log, recipe), browser=browser, at="step=1775") as page:
            loss = ChartOnPage(page, "loss")
            await expect(loss.plot).to_have_attribute("aria-valuemax", "3000")
            assert await loss.node.locator("polyline").evaluate("e => e.points.length") < 1000
            await expect(loss.node.locator(".y").last).to_have_text("50")
            for at in range(1775, 1785):
                await loss.shows(at, f"{losses[at]:g}")
                await loss.plot.press("ArrowRight")


async def test_evaluations_have_intervals_sets_and_a_best_and_a_resume_replaces_them(
    browser, new_run, make_recipe
):
    async with new_run(train={"steps": 60}) as (log, recipe):
        for version, mean, uri in ((0, 0.3, None), (4, 0.7, "kept"), (8, 0.5, None)):
            sets = {"easy": mean + 0.2, "hard": mean - 0.2}
            await log.write(Topic.CONTROL, evaluation(version, uri=uri, reward=mean, **sets))
        async with page_of((log, recipe), browser=browser) as page:
            chart = ChartOnPage(page, "eval/reward")
            await expect(chart.labels).to_have_text(["all rows", "easy", "hard"])
            await expect(chart.node.locator(".interval")).to_have_count(9)
            await expect(chart.node.locator(".best")).to_have_attribute("data-step", "4")
            await chart.hover(5)
            await chart.shows(4, "0.7", "0.9", "0.5")
            notes = ["best · 95%: 0.6 to 0.8", "95%: 0.8 to 1", "95%: 0.4 to 0.6"]
            await expect(chart.notes).to_have_text(notes)
            await page.mouse.move(0, 0)
            await expect(page.locator("#about")).to_contain_text(f"{recipe.algorithm} on")

            await begin_run(log, make_recipe(train={"steps": 24}, algorithm="dapo"))
            await log.write(Topic.CONTROL, evaluation(0, "second", reward=0.9))
            await log.write(Topic.CONTROL, evaluation(8, "second", uri="kept", reward=0.8))
            await chart.shows(8, "0.8")
            await expect(chart.node.locator(".interval")).to_have_count(2)
            await expect(chart.node.locator(".best")).to_have_attribute("data-step", "0")
            await expect(page.locator("#about")).to_contain_text("dapo on")


async def test_all_of_seven_reward_parts_are_drawn_in_their_own_colours(browser, new_run):
    parts = {name: number / 10 for number, name in enumerate([SPELLED, *"abcdef"], 1)}
    async with new_run() as (log, recipe), page_of((log, recipe), browser=browser) as page:
        await write_metrics(log, [group(2.8, **parts), step(1)])
        chart = ChartOnPage(page, "reward/")
        await chart.shows(1, *map(str, parts.values()))
        await expect(chart.labels).to_have_text(list(parts))
        assert len(set(await chart.colours())) == 7


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
async def test_an_offline_run_shows_only_what_applies(browser, new_run, algorithm):
    pairs = {"accuracy": 0.75, "margin": 0.5, "chosen_reward": 0.2, "rejected_reward": -0.3}
    async with new_run(algorithm=algorithm, data={"train": "rows.jsonl"}) as (log, recipe):
        await log.write(Topic.TRAJECTORIES, trajectory())
        own = pairs if algorithm == "dpo" else {}
        await write_metrics(log, [group(0), step(1, loss=0.6, grad_norm=2, **own)])
        async with page_of((log, recipe), browser=browser) as page:
            titles = ["Accuracy", "Margin", "Implicit rewards"] if own else []
            await expect(titles_on(page)).to_have_text(["Loss", *titles, "Gradient norm"])
            await ChartOnPage(page, "loss").shows(1, "0.6")
            if own:
                await ChartOnPage(page, "margin").shows(1, "0.5")
                await ChartOnPage(page, "chosen_reward").shows(1, "0.2", "-0.3")


async def test_cut_replies_with_a_format_reward_are_warned_of_with_a_sample(
    browser, new_run, chat_model
):
    encode = chat_for(chat_model).encode

    def rollout(name, number):
        is_cut, reply = name != "g0" or number > 0, encode(f"{HOSTILE} {name} {number}")
        segments = [Segment(tokens=encode(f"Why {name}?"))]
        segments += [Segment(tokens=reply, logprobs=[-1.0] * len(reply), version=0)]
        reward, finish = (0.1 + number / 100, "length") if is_cut else (1.1, "stop")
        return trajectory(name, number, reward, segments=segments, finish=finish)

    async with new_run(model={"path": str(chat_model)}) as (log, recipe):
        for name in (f"g{number}" for number in range(25)):
            pair = [rollout(name, number) for number in range(2)]
            spans = {each.rollout: await log.write(Topic.TRAJECTORIES, each) for each in pair}
            await log.write(Topic.METRICS, group_metric(name, pair, spans, recipe))
        async with page_of((log, recipe), browser=browser) as page:
            warning = page.locator("#warnings .warning")
            await expect(warning).to_contain_text("98% of the replies are cut")
            await expect(warning).to_contain_text("Raise rollout.max_new_tokens")
            await expect(warning.locator("pre")).to_have_text(["Why g24?", f"{SPELLED} g24 1"])
            await warning.get_by_role("link", name="g24").click()
            await expect(page.locator("#tab-rollouts")).to_contain_text("Why g24?")


async def test_compared_runs_each_have_one_colour_and_their_settings_in_a_table(
    browser, new_run, make_recipe
):
    name = make_recipe().run.name
    async with AsyncExitStack() as stack:
        runs = []
        for number in range(1, 4):
            own = {"run": {"name": f"{name}-{number}"}, "train": {"lr": number / 100}}
            runs.append(await stack.enter_async_context(new_run(**own)))
            # The first run lacks a part, so that the others' places in that chart differ.
            parts = {"style": number / 100} if number > 1 else {}
            await write_metrics(runs[-1][0], [group(number / 10, format=0.1, **parts), step(1)])
        page = await stack.enter_async_context(page_of(*runs, browser=browser))
        titles = ["Reward", "Reward parts: format", "Reward parts: style"]
        reward, style = ChartOnPage(page, "reward"), ChartOnPage(page, "reward/style")
        await reward.shows(1, "0.1", "0.2", "0.3")
        await expect(titles_on(page)).to_have_text(titles)
        names = [log.name for log, _ in runs]
        await expect(reward.labels).to_have_text(names)
        await expect(style.labels).to_have_text(names[1:])
        assert len(set(colours := await reward.colours())) == 3
        assert await style.colours() == colours[1:]

        table = page.locator("#comparison")
        await expect(table.locator("tbody th")).to_have_text(names)
        await expect(table.locator(".setting")).to_have_text(["train.lr", "0.01", "0.02", "0.03"])
        await expect(table.locator("td:nth-last-child(2)")).to_have_text(
            ["0.100", "0.200", "0.300"]
        )


async def test_two_runs_of_one_name_are_told_apart(browser, new_run, make_recipe, tmp_path):
    twins = [make_recipe(run={"dir": tmp_path / each / "run"}) for each in ("monday", "tuesday")]
    async with new_run() as (log, _):
        await write_steps(log, [0.5])
        async with page_of(*((log, each) for each in twins), browser=browser) as page:
            await expect(ChartOnPage(page, "reward").labels).to_have_text(
                ["monday/run", "tuesday/run"]
            )
