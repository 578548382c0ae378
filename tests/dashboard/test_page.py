"""The page in a real browser, and its server, on a real broker."""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.async_api import expect

from rollstream.cli.records import text_renderer
from rollstream.dashboard.curves import MAX_POINTS, Curve, Curves
from rollstream.dashboard.follower import LogFollower
from rollstream.dashboard.server import serve
from rollstream.log.retention import delete_below
from rollstream.log.topics import Topic
from rollstream.producers.gateway.keys import admin_key
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Drop, Erasure, Metric
from rollstream.schemas.rollouts import Reward, Sample, Segment
from rollstream.store.run_folder import RunFolder
from tests.support.browser import open_page
from tests.support.cli import in_background, wait_until
from tests.support.gateway import ADMIN, chat_for, gateway_on, user
from tests.support.kafka import open_log, records, running, send_raw
from tests.support.records import trajectory, weights

pytestmark = pytest.mark.integration

HOSTILE = '<img src=x onerror="window.hit=1"></pre><script>window.hit=1</script>\x1b[31m\u202e'
SPELLED = HOSTILE[:-6] + r"\x1b[31m\u202e"
expect.set_options(timeout=60_000)


@pytest.fixture
def recipe(make_recipe, chat_model):
    return make_recipe(model={"path": str(chat_model)})


@asynccontextmanager
async def page_of(*runs, host="127.0.0.1"):
    async with (
        serve([AttachedRun(*each) for each in runs], host, 0) as url,
        open_page(url) as page,
    ):
        yield page


def step(version, **values):
    return Metric(role="trainer", name="step", values={"version": version} | values)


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
    async with page_of((log, recipe)) as page:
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
    async with page_of((log, recipe)) as page:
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

        await page.evaluate("location.hash = 'late'")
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


async def test_a_rating_needs_the_admin_key(log, make_recipe, chat_model):
    settings = {"port": 0, "settle": 600, "admin_key": ADMIN}
    recipe = make_recipe(model={"path": str(chat_model)}, gateway=settings)
    async with gateway_on(recipe, log) as gateway, page_of((log, recipe)) as page:
        gateway.key = await gateway.new_key("agent")
        await gateway.say(user(HOSTILE))
        await expect(page.locator("#conversations pre").first).to_have_text(f"user: {SPELLED}")
        await page.click("text=Good")
        for key in (gateway.key, ADMIN):
            await expect(page.locator("#trouble")).to_contain_text("in the file admin.key")
            await expect(page.locator("[name=key]")).to_be_focused()
            await page.fill("[name=key]", key)
            await page.click("text=/^Use$/")
        await expect(page.locator("#conversations")).to_contain_text("rated 1")
        await page.click("text=Bad")
        await expect(page.locator("#conversations")).to_contain_text("rated -1")
    assert [e.reward for e in await records(log, Topic.TURNS) if e.type == "rating"] == [1, -1]


async def test_a_page_that_outlives_its_server_says_how_to_see_the_run(log, recipe):
    async with AsyncExitStack() as server:
        url = await server.enter_async_context(serve([AttachedRun(log, recipe)], "127.0.0.1", 0))
        async with open_page(url) as page:
            await expect(page.locator("#name")).to_have_text(log.name)
            await server.aclose()
            await expect(page.locator("#trouble")).to_contain_text(f"dashboard {log.name}")
            await expect(page.locator("#flow")).to_have_css("opacity", "0.45")


async def test_the_token_leaves_the_address_and_a_browser_without_it_sees_nothing(log, recipe):
    async with page_of((log, recipe)) as page:
        await expect(page.locator("#name")).to_have_text(log.name)
        assert "token" not in page.url
        await page.reload()
        await expect(page.locator("#name")).to_have_text(log.name)
        await page.evaluate("localStorage.clear()")
        await page.reload()
        await expect(page.locator("#trouble")).to_contain_text("with its token")
        assert log.name not in await page.content()


async def test_who_may_read(log, recipe, monkeypatch):
    async def status(route, method="GET", **headers):
        async with http.request(method, f"{base}{route}", headers=headers) as answer:
            return answer.status

    monkeypatch.delenv("ROLLSTREAM_ADMIN_KEY", raising=False)
    runs = [AttachedRun(log, recipe)]
    async with aiohttp.ClientSession() as http:
        async with serve(runs, "127.0.0.1", 0) as url:
            base, _, token = url.partition("?")
            for route in ("overview", "flow", "groups", "place", "group", "conversations"):
                for query in ("", "token=", "token=%C3%A9", token[:-1]):
                    assert await status(f"api/{route}?{query}", Authorization="Bearer ") == 401
            assert await status(f"api/groups?{token}") == 200
            assert await status(f"api/rate?{token}", "POST") == 401
            assert await status(f"api/groups?{token}", Host="rebound.invalid") == 403
            assert await status(f"api/groups?{token}&version={2**70}") == 400
            assert await status(f"api/group?{token}&name=none") == 404
            with pytest.raises(InputError, match="cannot listen"):
                await serve(runs, "127.0.0.1", urlsplit(url).port).__aenter__()
        with (folder := RunFolder(recipe.run.folder)).hold():
            folder.claim(recipe)
        key = admin_key(recipe)
        async with serve(runs, "127.0.0.1", 0) as url:
            base = url.partition("?")[0]
            assert await status(f"api/groups?{token}", Authorization="Bearer no") == 401
            assert await status("api/groups", Authorization=f"Bearer {key}") == 200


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


@pytest.mark.slow
async def test_a_real_run_while_it_is_up_and_afterwards(task):
    async def url_in(name):
        found = lambda: re.search(r"dashboard.* is at (\S+)", (task / name).read_text())  # noqa: E731
        return (await asyncio.to_thread(wait_until, found))[1]

    arguments = [
        "tiny.yaml",
        "run.dir=run",
        "train.steps=5000",
        "train.lr=1e-5",
        "dashboard.port=0",
    ]
    with in_background("up", *arguments, cwd=task) as up:
        async with open_page(await url_in("up.out")) as page:
            await expect(page.locator(".state.up")).to_have_count(5, timeout=120_000)
            await expect(page.locator(".slowest")).to_contain_text("the bottleneck")
            await expect(page.locator("#flow li").last).to_contain_text("steps/min")
            await expect(page.locator("figcaption")).to_contain_text(["Reward", "Loss", "Entropy"])
        with in_background("dashboard", "run", "--port", "0", cwd=task, output="own.out"):
            async with open_page(await url_in("own.out")) as page:
                up.terminate()
                await expect(page.locator(".state.down")).to_have_count(5)
                await page.select_option("[name=outcome]", "trained")
                await page.fill("[name=task]", "say six")
                await expect(page.locator("#groups tr").first).to_contain_text("say six")
                await page.locator("#groups a").first.click()
                await expect(page.locator("#prompt")).to_contain_text("<user>say six<end>")
                await expect(page.locator("#rollouts article")).to_have_count(8)
