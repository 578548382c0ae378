"""Finding and reading rollouts, in a real browser."""

import re

import pytest
from playwright.async_api import expect

from rollstream.cli.records import text_renderer
from rollstream.log.retention import delete_below
from rollstream.log.topics import Topic
from rollstream.schemas.records import Drop, Erasure
from rollstream.schemas.rollouts import Reward, Sample, Segment
from tests.support.dashboard import HOSTILE, SPELLED, page_of
from tests.support.gateway import chat_for
from tests.support.kafka import send_raw
from tests.support.records import trajectory, weights

pytestmark = pytest.mark.integration


@pytest.fixture
def recipe(make_recipe, chat_model):
    return make_recipe(model={"path": str(chat_model)})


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


async def test_a_constrained_reply_is_one_block_under_its_role(log, recipe, chat_model):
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
    async with page_of((log, recipe), at="tab=rollouts") as page:
        await page.get_by_role("link", name="game").click()
        await expect(page.locator(".reply pre")).to_have_text(['{"a":1,"b":2}', "So."])
        await expect(page.locator(".reply .faint")).to_have_text(['{"a":', ',"b":', "}"])
        labels = [
            "2\u20136. reply · critic · version 0",
            "7. context",
            "8. reply · critic · version 0",
        ]
        await expect(page.locator("#rollouts summary")).to_have_text(labels)


async def test_rollouts_are_found_coloured_and_shown_as_text(log, recipe, chat_model):
    await write_run(log, chat_model)
    async with page_of((log, recipe), at="tab=rollouts") as page:
        links = page.locator("#groups a")
        await expect(page.locator("#count")).to_have_text("3")
        await expect(links).to_have_text(["late", SPELLED])
        for name, value, found in (
            ("version", "3", ["late"]),
            ("min_reward", "6.5", ["late"]),
            ("max_reward", "0", [SPELLED]),
            ("task", "ONERROR", [SPELLED]),
            ("task", "' OR 1 --", []),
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
        await expect(page.locator("#group-about")).to_contain_text(f"stale · {SPELLED}")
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
        await expect(page.locator("#rollouts h3, #groups a")).to_have_count(0)
