"""Finding and reading rollouts, in a real browser."""

import re
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import expect

from rollstream.cli.records import text_renderer
from rollstream.log.retention import delete_below
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.runs.drop_reasons import MEANINGS
from rollstream.runs.explain import explain_group
from rollstream.runs.group_search import PAGE
from rollstream.schemas.records import Drop, Erasure
from rollstream.schemas.rollouts import Expiry, Reward, Sample, Segment
from tests.support.browser import open_browser
from tests.support.dashboard import HOSTILE, SPELLED, page_of
from tests.support.gateway import chat_for
from tests.support.kafka import open_log, send_raw
from tests.support.records import trajectory, weights
from tests.support.rollout_logs import Script, ticket

pytestmark = [pytest.mark.integration, pytest.mark.asyncio(loop_scope="module")]

PAIR = [("no", 0), ("yes", 1)]


@pytest.fixture
def recipe(make_recipe, chat_model):
    return make_recipe(model={"path": str(chat_model)})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with open_browser() as opened:
        yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def log(recipe):
    async with open_log(recipe) as opened:
        yield opened


@pytest.fixture
def script(log, recipe, chat_model):
    return Script.for_log(log, recipe, chat_for(chat_model).encode)


@pytest.fixture
def rollouts(browser, script, log, recipe):
    """Writes the script to the log, and opens the tab."""

    @asynccontextmanager
    async def open_tab(at=""):
        await script.write(log)
        async with page_of((log, recipe), at=f"tab=rollouts&{at}", browser=browser) as page:
            yield page

    return open_tab


async def write_run(log, chat_model):
    """A group with hostile text and a branch that was trained, and one that was dropped."""
    text, call = (chat_for(chat_model).encode(each) for each in (HOSTILE, "<tool_call>"))
    segments = [
        Segment(tokens=text),
        Segment(tokens=text, logprobs=[-1.0] * len(text), version=0),
        Segment(tokens=call, logprobs=[-1.0] * len(call), version=1, parent=0),
    ]
    pair = [trajectory(HOSTILE, n, float(n), segments=segments) for n in range(2)]
    count = 2 * pair[0].sampled_count
    marks = {"keep": [False] + [True] * (count - 1), "scored_logprobs": [-2.0] * count}
    sample = Sample(group=HOSTILE, trajectories=pair, advantages=[-1, 1], scored_version=1, **marks)
    await send_raw(log, Topic.TRAJECTORIES, b"garbage")
    await log.write(Topic.TRAJECTORIES, Reward(group="late", rollout="late-0", reward=7))
    for each in (*pair, *pair, trajectory("late", reward=None, version=3)):
        await log.write(Topic.TRAJECTORIES, each)
    await log.write(Topic.SAMPLES, sample)
    await log.write(Topic.WEIGHTS, weights(2, [HOSTILE]))
    await log.write(Topic.DROPS, Drop(group="late", stage="masker", reason="stale", detail=HOSTILE))


async def test_a_constrained_reply_is_one_block_under_its_role(log, rollouts, chat_model):
    encode = chat_for(chat_model).encode

    def free(text):
        return Segment(
            tokens=encode(text), logprobs=[-1.0] * len(encode(text)), version=0, role="critic"
        )

    def forced(text):
        return Segment(tokens=encode(text), forced=True)

    segments = [Segment(tokens=encode("ok?")), forced('{"a":'), free("1"), forced(',"b":')]
    segments += [free("2"), forced("}"), Segment(tokens=encode("why?")), free("So.")]
    await log.write(Topic.TRAJECTORIES, trajectory("game", segments=segments))
    async with rollouts() as page:
        await page.get_by_role("link", name="game").click()
        await expect(page.locator(".reply pre")).to_have_text(['{"a":1,"b":2}', "So."])
        await expect(page.locator(".reply .faint")).to_have_text(['{"a":', ',"b":', "}"])
        labels = [
            "2\u20136. reply · critic · version 0",
            "7. context",
            "8. reply · critic · version 0",
        ]
        await expect(page.locator("#rollouts summary")).to_have_text(labels)


async def test_rollouts_are_found_coloured_and_shown_as_text(log, rollouts, chat_model):
    await write_run(log, chat_model)
    async with rollouts() as page:
        links = page.locator("#groups a")
        await expect(page.locator("#count")).to_have_text("3")
        await expect(links).to_have_text(["late", SPELLED])
        for name, value, found in (
            ("from_version", "3", ["late"]),
            ("min_reward", "6.5", ["late"]),
            ("max_reward", "0", [SPELLED]),
            ("search", "LATE", ["late"]),
            ("search", "' OR 1 --", []),
        ):
            await page.fill(f"[name={name}]", value)
            await expect(links).to_have_text(found)
            await page.fill(f"[name={name}]", "")
            await expect(links).to_have_count(2)
        await page.select_option("[name=outcome]", "trained")
        await expect(links).to_have_text([SPELLED])

        await links.click()
        await expect(page.locator("#rollouts h3")).to_have_text(["Reward 0", "Reward 1"])
        await expect(page.locator("#prompt pre")).to_have_text(SPELLED)
        await expect(page.locator(".reply pre").first).to_have_text(SPELLED)
        label = "3. tool call · version 1 · a branch after 1"
        await expect(page.locator(".reply summary").last).to_have_text(label)
        masked = page.locator(".masked")
        await expect(masked).to_have_attribute("title", "log-prob -1, log-ratio -1, masked")
        colours = {}
        for colouring in ("ratio", "version", "mask"):
            await page.select_option("#colour", colouring)
            script = "all => all.map(each => each.style.background)"
            colours[colouring] = set(await page.locator(".reply span").evaluate_all(script))
        assert [len(each - {""}) for each in colours.values()] == [1, 2, 2]

        await page.evaluate("location.hash = 'tab=rollouts&group=late'")
        await expect(page.locator("#group-drops pre")).to_have_text(SPELLED)
        await expect(page.locator("#rollouts h3")).to_have_text(["Reward 7"])
        await page.select_option("#colour", "ratio")
        await expect(page.locator("#legend")).to_contain_text("has no log-ratios")
        assert await page.evaluate("window.hit ?? document.images.length") == 0

        render = text_renderer(str(chat_model))
        shown = "".join([render(entry) async for entry in log.scan(Topic.TRAJECTORIES)])
        assert SPELLED in shown and not re.search("[\x1b\u202e]", shown)

        ends = await log.ends(Topic.TRAJECTORIES)
        await delete_below(log, {Topic.TRAJECTORIES: ends})
        await log.write(Topic.CONTROL, Erasure(below={"trajectories": list(ends.values())}))
        await expect(page.locator("#rollouts h3")).to_have_count(0)
        await page.select_option("[name=outcome]", "")
        await expect(links).to_have_text(["late"])  # its drop is still on the log
        await expect(page.locator("#count")).to_have_text("0")


def names(page):
    return page.locator("#groups a")


async def test_reward_error_finds_the_groups_and_shows_their_error(script, rollouts):
    error = f"ValueError: {HOSTILE}"
    failed = [await script.group(f"sum {n}", [error, error]) for n in range(7)]
    await script.group("fine", PAIR, trained=True)
    partly = await script.group("partly", [*PAIR, "KeyError: 'answer'"], 1, trained=True)
    script.put(Topic.TASKS, ticket(20, {"prompt": "nobody came"}, version=4))
    await script.send(Expiry(group="ticket-20"))
    async with rollouts() as page:
        await page.select_option("[name=outcome]", label="reward_error (8)")
        await expect(names(page)).to_have_text([partly, *reversed(failed)])
        errors = ["KeyError: 'answer'", *[f"ValueError: {SPELLED}"] * 7]
        await expect(page.locator("#groups .error")).to_have_text(errors)

        await page.get_by_role("link", name=failed[3]).click()
        await expect(page.locator("#rollouts h3")).to_have_text(["Failed: reward_error"] * 2)
        await expect(page.locator("#rollouts pre")).to_have_text(errors[1:3])
        await expect(page.locator("#group-drops")).to_contain_text(MEANINGS["reward_error"])
        await expect(page.locator("#group-task pre")).to_have_text("prompt: sum 3")

        await page.get_by_role("link", name=partly).click()
        headings = ["Reward 0", "Reward 1", "Failed: reward_error"]
        await expect(page.locator("#rollouts h3")).to_have_text(headings)
        await expect(page.locator("#group-outcome")).to_have_text("trained in 2")
        await expect(page.locator(".failed pre")).to_have_text(errors[0])

        await page.select_option("[name=outcome]", "expired")
        await page.get_by_role("link", name="ticket-20").click()
        await expect(page.locator("#group-drops")).to_contain_text("rollout.deadline")
        await expect(page.locator("#group-task pre")).to_have_text("prompt: nobody came")
        assert await page.evaluate("window.hit ?? document.images.length") == 0


async def test_an_all_masked_group_has_the_advantages_and_masks_of_explain(
    script, rollouts, log, recipe, chat_model
):
    name = await script.group("hi", [("no", 0), ("yes", 1), ("so", 0.25)], masked=True)
    async with rollouts(f"group={name}") as page:
        life = await explain_group(AttachedRun(log, recipe), name)
        (printed,) = map(text_renderer(str(chat_model)), life.last_stage)
        await expect(page.locator("#group-outcome")).to_have_text("all_masked")
        await expect(page.locator("#group-drops")).to_contain_text(life.summary[1])
        shown = await page.locator("#rollouts").inner_text()
        on_page, in_terminal = (
            [round(float(each), 2) for each in re.findall(r"advantage ([-+.\d]+)", text)]
            for text in (shown, printed)
        )
        assert on_page == in_terminal == [-0.8, 1.12, -0.32]
        struck = "all => all.map(one => [...one.querySelectorAll('.masked')].map(e => e.innerText))"
        masked = await page.locator("#rollouts article").evaluate_all(struck)
        assert list(map("".join, masked)) == re.findall(": ⟦(.*)⟧", printed) == ["no", "yes", "so"]
        count = sum(map(len, masked))
        assert f"{count} of {count} tokens" in printed
        await expect(page.locator("#group-about")).to_contain_text(
            f"{count} of {count} tokens masked"
        )
        await expect(page.locator("#group")).not_to_contain_text("did not score")


async def test_reload_back_and_a_shared_address_keep_the_filters_and_colouring(script, rollouts):
    first, second = [await script.group("add", PAIR, n, trained=True) for n in (1, 2)]
    await script.group("add", PAIR, 0, trained=True)
    await script.group("add", [("no", 0)] * 2, 1)
    await script.group("other", PAIR, 1, trained=True)
    fields = {"[name=search]": "ADD", "[name=from_version]": "1", "[name=max_reward]": "0.5"}
    menus = {"[name=outcome]": "trained", "#colour": "mask"}

    async def expect_all(page):
        await expect(names(page)).to_have_text([first, second])
        await expect(page.locator("#group-name")).to_have_text(second)
        for field, value in (fields | menus).items():
            await expect(page.locator(field)).to_have_value(value)
        await expect(page.locator("#legend")).to_contain_text("Green is kept")
        green = re.compile(r"rgba\(34, 195, 88")
        await expect(page.locator(".reply span").first).to_have_css("background-color", green)

    async with rollouts() as page:
        for field, value in fields.items():
            await page.fill(field, value)
        await page.select_option("[name=outcome]", "trained")
        await page.get_by_role("button", name="Version").click()
        await expect(names(page)).to_have_text([first, second])
        await names(page).last.click()
        await page.select_option("#colour", "mask")
        await expect_all(page)
        await page.reload()
        await expect_all(page)

        await page.select_option("[name=outcome]", "no_signal")
        await page.select_option("#colour", "version")
        await page.get_by_role("link", name="Overview").click()
        for _ in range(3):
            await page.go_back()
        await expect_all(page)

        token = await page.evaluate("localStorage.token")
        assert token not in page.url
        links = []
        page.on("dialog", lambda asked: links.append(asked.default_value) or asked.dismiss())
        await page.get_by_role("button", name="Share this view").click()
        other = await page.context.browser.new_page()
        await other.goto(links[0])
        await expect_all(other)
        await other.context.close()


async def test_a_task_with_quotes_a_backslash_or_an_accent_is_found_and_readable(script, rollouts):
    prompts = ['Say "yes"', "What is \\frac{1}{2}?", "Émile's\nsecond line"]
    rows = [{"prompt": [{"role": "user", "content": each}], "answer": 4} for each in prompts]
    groups = [await script.group("hi", PAIR, row=row) for row in rows]
    async with rollouts() as page:
        await expect(page.locator("#groups .rest")).to_have_text(prompts[::-1])
        for search, number in (
            ('say "YES"', 0),
            ("is \\frac", 1),
            ("éMILE", 2),
            ('"', 0),
            ("É", 2),
        ):
            await page.fill("[name=search]", search)
            await expect(names(page)).to_have_text([groups[number]])
        await names(page).click()
        await expect(page.locator("#group-task pre")).to_be_visible()
        text = "prompt:\n  user: Émile's\nsecond line\nanswer: 4"
        assert await page.inner_text("#group-task pre") == text
        await page.fill("[name=search]", '\\"')
        await expect(page.locator("#groups")).to_have_text("No group fits.")


async def test_the_worst_rollouts_are_sorted_first_within_a_range_of_versions(script, rollouts):
    rewards = [(0, -9), (1, -3), (-2, -1), (1, 0), (0, -8)]
    groups = [
        await script.group("hi", [("so", high), ("no", low)], version)
        for version, (high, low) in enumerate(rewards)
    ]
    later = [await script.group("hi", PAIR, 5) for _ in range(PAGE)]
    async with rollouts() as page:
        await expect(names(page)).to_have_text(later[::-1])
        await page.get_by_role("button", name="Next").click()
        await expect(names(page)).to_have_text(groups[::-1])
        await expect(page.locator("#group-list .pager")).to_contain_text("31\u201335 of 35 groups")

        await page.get_by_role("button", name="Worst").click()
        await expect(names(page).first).to_have_text(groups[0])
        await page.get_by_label("From version").fill("1")
        await page.get_by_label("To version").fill("3")
        await expect(names(page)).to_have_text(groups[1:4])
        await names(page).first.click()
        await expect(page.locator("#rollouts h3")).to_have_text(["Reward -3", "Reward 1"])
        for order in ((2, 1, 3), (3, 1, 2)):
            await page.get_by_role("button", name="Reward").click()
            await expect(names(page)).to_have_text([groups[each] for each in order])
        await expect(page.locator("#group-list [aria-sort=descending]")).to_have_text("Reward")
        await page.get_by_label("To version").fill("0")
        await expect(page.locator("#groups")).to_have_text("no version is at least 1 and at most 0")
