"""Reading and comparing held-out rows, in a real browser."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from rollstream.log.topics import Topic
from rollstream.runs import held_out
from rollstream.runs.attach import attach
from rollstream.schemas.held_out import HeldOutReply, HeldOutRow, TextMessage
from rollstream.schemas.records import Task
from tests.support.browser import poll_often
from tests.support.cli import rollstream
from tests.support.dashboard import HOSTILE, SPELLED, page_of
from tests.support.held_out import log_evaluation, measures_of
from tests.support.kafka import open_log

pytestmark = pytest.mark.integration

ROWS, HARD_FROM = 24, 20


@pytest.fixture
def recipe(make_recipe):
    data = {"train": "train.jsonl", "eval": "eval.jsonl"}
    return make_recipe(data=data, reward={"function": "reward.py:reward"})


@pytest.fixture
async def log(recipe):
    async with open_log(recipe) as opened:
        yield opened


def row(number, version, reward):
    """A reward of None is a failed rollout."""
    set_name = "easy" if number < HARD_FROM else "hard"
    task = Task(row={"answer": number}, source=f"{set_name}.jsonl:{number}", dataset=set_name)
    prompt = [TextMessage(role="user", content=f'question {number} "É"')]
    if reward is None:
        failed = HeldOutReply(messages=[], failure="reward_error", error=HOSTILE)
        own = {"replies": [failed], "left_out": "reward_error"}
    else:
        said = [TextMessage(role="assistant", content=f"reply {number} of version {version}")]
        reply = HeldOutReply(messages=said, reward=reward, reward_parts={"format": 0.5})
        own = {"replies": [reply], "figures": {"reward": reward}, "passed": reward >= 1}
    return HeldOutRow(row=number, task=task, prompt=prompt, **own)


async def evaluate(log, version, rewards, setup="one"):
    """Logs an evaluation. `rewards` has those of the rows that do not get 1."""
    rows = [row(number, version, rewards.get(number, 1)) for number in range(ROWS)]
    await log_evaluation(log, version, rows, setup)


def numbers(*rows):
    return [re.compile(f"^Row {number} ") for number in rows]


async def test_rows_are_read_worst_first_searched_and_paged(log, recipe):
    async with page_of((log, recipe), at="tab=held_out") as page:
        await poll_often(page)
        await expect(page.locator("#tab-overview")).to_be_visible()
        await expect(page.get_by_role("link", name="Held-out", exact=True)).to_be_hidden()

        await evaluate(log, 0, {3: 0.5, 21: 0.25, 7: None})
        cards, headings = page.locator("#held-out-rows article"), page.locator("#held-out-rows h3")
        await expect(headings).to_have_text(numbers(7, 21, 3, 0, 1, 2, 4, 5, 6, 8))
        await expect(cards.first.locator(".error")).to_have_text(f"reward_error: {SPELLED}")
        for text in ('question 3 "É"', "reply 3 of version 0", "reward 0.5", "format 0.5"):
            await expect(cards.nth(2)).to_contain_text(text)
        await expect(page.locator("#held-out-figures")).to_contain_text("Left out: 1 reward_error")
        await expect(page.locator("#held-out-figures tr").last).to_contain_text(f"{0.8125:.3f} (")
        assert await page.evaluate("window.hit ?? document.images.length") == 0

        await page.get_by_role("button", name="Next").click()
        await expect(headings).to_have_text(numbers(*range(9, 19)))
        await evaluate(log, 5, {})
        await expect(page.locator("[name=eval_version]")).to_contain_text("newest (5)")
        await expect(page.locator("#held-out-pages")).to_contain_text("11 to 20 of 24")
        await expect(cards.first).to_contain_text("reply 9 of version 0")

        await page.select_option("[name=eval_set]", "hard")
        await expect(headings).to_have_text(numbers(21, 20, 22, 23))
        await page.fill("[name=eval_search]", '22 "é')
        await expect(headings).to_have_text(numbers(22))
        await page.reload()
        await expect(page.locator("[name=eval_set]")).to_have_value("hard")
        await expect(headings).to_have_text(numbers(22))
        await page.select_option("[name=eval_only]", "not_passed")
        await expect(page.locator("#held-out-rows")).to_have_text("No row fits.")
        await page.go_back()
        await expect(headings).to_have_text(numbers(22))


async def test_two_versions_are_compared_row_by_row(log, recipe):
    await evaluate(log, 1, {}, setup="earlier")
    await log.write(Topic.CONTROL, measures_of([1, 0]).evaluation(2, "without rows"))
    await evaluate(log, 0, dict.fromkeys(range(12), 0) | {13: 0.5})
    await evaluate(log, 4, {})
    await evaluate(log, 8, {22: 0, 13: 0.25})
    async with page_of((log, recipe), at="tab=held_out") as page:
        headings, verdict = (
            page.locator("#held-out-rows h3"),
            page.locator("#tab-held_out .verdict"),
        )
        await expect(verdict).to_have_text("Version 8 is better than version 0 on 24 held-out rows")
        change = (await held_out.compare(log, 0, 8))["all"]["difference"]
        interval = "{mean:+.3f} ({low:+.3f} to {high:+.3f})".format(**change)
        whole = page.locator("#held-out-figures tbody tr").first.locator("td")
        means = [re.compile(r"^0\.479 "), re.compile(r"^0\.927 ")]
        await expect(whole).to_have_text(["all", interval, "12", "1", "0", "1", "10", *means])
        await expect(headings.first).to_contain_text("Row 22 broken hard")
        before, after = (page.locator(f".sides .{side} pre").first for side in ("before", "after"))
        await expect(before).to_have_text("reply 22 of version 0")
        await expect(after).to_have_text("reply 22 of version 8")
        left, right = await before.bounding_box(), await after.bounding_box()
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

        await expect(page.locator("[name=eval_version]")).to_contain_text("4, best")
        await page.fill("[name=eval_search]", "question 2")
        await expect(headings).to_have_text(numbers(22, 2, 20, 21, 23))
        await page.fill("[name=eval_search]", "")
        await page.select_option("[name=eval_change]", label="worse (1)")
        await expect(headings).to_have_text(numbers(13))
        await page.select_option("[name=eval_change]", "broken")
        await page.select_option("[name=eval_before]", "4")
        await expect(headings).to_have_text(numbers(22, 13))
        await page.get_by_role("link", name="hard").click()
        await page.reload()
        await expect(headings).to_have_text(numbers(22))
        await expect(verdict).to_contain_text("not clearly different from version 4 on 4 held-out")

        for version, cause in (("1", "measured on other rows"), ("2", "the run did not log")):
            await page.select_option("[name=eval_before]", version)
            await expect(page.locator("#held-out-rows")).to_contain_text(cause)
            await expect(page.locator("#trouble, #held-out-figures table")).to_be_hidden()


@pytest.mark.slow
async def test_a_new_evaluation_does_not_replace_the_rows_that_are_being_read(log, recipe):
    for version in (0, 1):
        await evaluate(log, version, {})
    async with page_of((log, recipe), at="tab=held_out") as page:
        await poll_often(page)
        last = page.locator(".sides .after pre").last
        await last.scroll_into_view_if_needed()
        await evaluate(log, 2, {})
        for _ in range(3):
            await page.wait_for_event("requestfinished", lambda r: "held_out_versions" in r.url)
        await expect(last).to_have_text("reply 9 of version 1")
        await page.evaluate("scrollTo(0, 0)")
        await expect(last).to_have_text("reply 9 of version 2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "figure", "replies"),
    [("grpo", "reward", []), ("sft", "loss", ["123"]), ("dpo", "loss", ["123", "abc"])],
)
async def test_a_real_runs_rows_are_shown(task, on_cluster, algorithm, figure, replies):
    rows = [{"prompt": f"say {n}", "chosen": "123", "rejected": "abc"} for n in range(24)]
    for name, own in (("tasks", rows[:20]), ("held", rows[20:])):
        (task / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in own))
    keys = [f"algorithm={algorithm}", "data.eval=held.jsonl", "train.steps=2", *on_cluster]
    if replies:
        keys += ["reward=null", "rollout=null", "rejection_sampling=null"]
    await asyncio.to_thread(rollstream, "up", "tiny.yaml", *keys, cwd=task)
    async with attach(str(task / "run"), None) as run, page_of((run.log, run.recipe)) as page:
        await page.get_by_role("link", name="Held-out", exact=True).click()
        pair = await held_out.compare(run.log, 0, 2)
        figures = page.locator("#held-out-figures")
        await expect(figures).to_contain_text(f"Change in {figure}")
        await expect(figures).to_contain_text(f"{pair['all']['difference']['mean']:+.3f}")
        first, card = pair["rows"][0], page.locator("#held-out-rows article").first
        sides = [first["before"], first["after"]]
        sampled = [each["replies"][0]["messages"][0]["content"] for each in sides]
        texts = [f"say {20 + first['row']}", *(replies or filter(None, sampled))]
        await expect(card.locator(".message pre")).to_have_text(texts)
        shown = await card.locator(".figures").all_inner_texts()
        values = [float(re.search(rf"{figure} ([-.\de]+)", each)[1]) for each in shown]
        assert values == pytest.approx([each["figures"][figure] for each in sides], rel=0.05)

        await page.select_option("[name=eval_view]", "rows")
        worst = (await held_out.rows(run.log, 2))["rows"]
        headings = page.locator("#held-out-rows h3")
        await expect(figures).to_contain_text("Version 2")
        await expect(headings).to_have_text(numbers(*(each["row"] for each in worst)))
