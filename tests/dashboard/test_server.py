"""Who may read the page, and what it shows as a run comes and goes."""

import asyncio
import re
import shlex
import signal
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
from playwright.async_api import expect

from rollstream.dashboard.server import serve, serve_in_background
from rollstream.dashboard.site import Site
from rollstream.log.broker import writable_log
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.producers.gateway.keys import admin_key
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runtime.state_writer import StateWriter
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Stop
from rollstream.store.run_folder import RunFolder
from tests.support.browser import open_page
from tests.support.cli import alive, in_background
from tests.support.dashboard import page_of, step
from tests.support.kafka import open_log
from tests.support.pages_of_runs import (
    ENDLESS,
    HIDE,
    QUICK,
    eventually,
    pid_of,
    screenshot,
    url_in,
)
from tests.support.records import weights

pytestmark = pytest.mark.integration


@pytest.fixture
def recipe(make_recipe, chat_model):
    return make_recipe(model={"path": str(chat_model)})


async def test_a_page_that_outlives_its_server_says_how_to_see_the_run(log, recipe):
    await StateWriter(recipe).beat(log, (), stopping=False)
    async with AsyncExitStack() as server:
        url = await server.enter_async_context(serve([AttachedRun(log, recipe)], "127.0.0.1", 0))
        async with open_page(url) as page:
            await expect(page.locator("#run-state")).to_have_text("Starting")
            await server.aclose()
            command = f"rollstream dashboard {log.name} --bootstrap {log.cluster.bootstrap}"
            await expect(page.locator("#trouble")).to_contain_text(command)
            await expect(page.locator("#flow")).to_have_css("opacity", "0.45")
            await screenshot(page, "no-answer")


async def test_a_hidden_page_draws_the_end_before_its_server_goes(log, recipe):
    async with AsyncExitStack() as server:
        site = await server.enter_async_context(Site.open("127.0.0.1", 0))
        await server.enter_async_context(site.showing(AttachedRun(log, recipe)))
        with pytest.raises(StopIteration):  # with no page open, it does not wait at all
            site.finish(None).send(None)
        async with open_page(site.url) as page:
            await expect(page.locator("#run-state")).to_have_text("Stopped")
            await eventually(lambda: len(site._pages))
            await page.evaluate(HIDE)
            await log.write(Topic.METRICS, step(1, loss=0.625))
            await log.write(Topic.WEIGHTS, weights(1))
            await log.write(Topic.CONTROL, Stop(outcome="done", message="trained to version 1"))
            await site.finish(None)
            assert not site._pages
            await server.aclose()
            await expect(page.locator("#run-state")).to_have_text("Done")
            await expect(page.locator("#verdict")).to_have_text("trained to version 1")
            await expect(page.locator("#charts-section")).to_contain_text("0.625")
            await expect(page.locator("#trouble")).to_contain_text("shows the run as it ended")
            await expect(page.locator("#flow")).to_have_css("opacity", "1")


async def test_a_failure_that_is_not_on_the_log_reaches_the_page(log, recipe):
    async with (
        Site.open("127.0.0.1", 0) as site,
        site.showing(AttachedRun(log, recipe)),
        open_page(site.url) as page,
    ):
        await eventually(lambda: len(site._pages))
        await site.finish("gave up after the broker failed")
        await expect(page.locator("#run-state")).to_have_text("Failed")
        await expect(page.locator("#verdict")).to_have_text("gave up after the broker failed")


async def test_any_number_of_runs_are_served_and_a_resume_is_followed(log, recipe, make_recipe):
    async def models():
        async with http.get(url.replace("/?", "/api/overview?")) as answer:
            return [(each["name"], each["algorithm"]) for each in await answer.json()]

    names = [f"{log.name}-{number}" for number in range(3)]
    await begin_run(log, recipe)
    for name in names:
        async with open_log(other := make_recipe(run={"name": name})) as opened:
            await begin_run(opened, other)
    ref = RunRef(log.name, log.cluster.bootstrap)
    for compare, words in (([log.name], "another run"), (names * 2, "twice"), (["no"], "no run")):
        with pytest.raises(InputError, match=words):
            await serve_in_background(ref, compare, "127.0.0.1", 0).__aenter__()
    async with (
        serve_in_background(ref, names, "127.0.0.1", 0) as url,
        aiohttp.ClientSession() as http,
        asyncio.timeout(60),
    ):
        assert await models() == [(name, "grpo") for name in (log.name, *names)]
        await begin_run(log, recipe.model_copy(update={"algorithm": "rloo"}))
        while (found := await models())[0][1] == "grpo":
            await asyncio.sleep(0.1)
        assert found == [(log.name, "rloo"), *((name, "grpo") for name in names)]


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
            for route in (
                "socket",
                "overview",
                "flow",
                "groups",
                "place",
                "group",
                "conversations",
            ):
                for query in ("", "token=", "token=%C3%A9", token[:-1]):
                    assert await status(f"api/{route}?{query}", Authorization="Bearer ") == 401
            assert await status(f"api/groups?{token}") == 200
            assert await status("socket/guessed") == 401
            assert await status(f"api/rate?{token}", "POST") == 401
            assert await status(f"api/groups?{token}", Host="rebound.invalid") == 403
            assert await status(f"api/groups?{token}&from_version={2**70}") == 400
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


@pytest.mark.slow
async def test_a_real_run_while_it_is_up_and_afterwards(task):
    arguments = [
        "tiny.yaml",
        "run.dir=run",
        "train.steps=5000",
        "train.lr=1e-5",
        "dashboard.port=0",
    ]
    with in_background("up", *arguments, cwd=task) as up:
        async with open_page(await url_in(task / "up.out")) as page:
            await expect(page.locator(".state.up")).to_have_count(5, timeout=120_000)
            await expect(page.locator(".slowest")).to_contain_text("the bottleneck")
            await expect(page.locator("#flow li").last).to_contain_text("steps/min")
            await expect(page.locator("figcaption")).to_contain_text(["Reward", "Loss", "Entropy"])
        with in_background("dashboard", "run", "--port", "0", cwd=task, output="own.out"):
            async with open_page(await url_in(task / "own.out")) as page:
                up.terminate()
                await expect(page.locator(".state.down")).to_have_count(5)
                await page.get_by_role("link", name="Rollouts").click()
                await page.select_option("[name=outcome]", "trained")
                await page.fill("[name=search]", "say six")
                await expect(page.locator("#groups tr").first).to_contain_text("say six")
                await page.locator("#groups a").first.click()
                await expect(page.locator("#prompt")).to_contain_text("<user>say six<end>")
                await expect(page.locator("#rollouts article")).to_have_count(8)


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_page_of_up_shows_a_stop_and_then_the_end_though_it_is_hidden(task):
    said = task / "up.out"
    arguments = ["up", "tiny.yaml", "run.dir=my run", *QUICK, *ENDLESS]
    arguments.append("train.checkpoint_every=1000")
    with in_background(*arguments, cwd=task) as up:
        async with open_page(await url_in(said)) as page:
            await expect(page.locator("#eta")).to_contain_text("left", timeout=240_000)
            await screenshot(page, "real-running")
            up.send_signal(signal.SIGINT)
            assert await asyncio.to_thread(up.wait, 120) == 130
            last = int(re.findall(r"step +(\d+)/", said.read_text())[-1])
            await expect(page.locator("#run-state")).to_have_text("Stopped")
            await expect(page.locator("#version")).to_have_text(f"Version {last} of 100000")
            await screenshot(page, "real-stopped")
    assert f"saved a checkpoint of version {last}" in said.read_text()

    with in_background(*arguments, f"train.steps={last + 6}", cwd=task) as up:
        url = await url_in(said)
        trainer = psutil.Process(await eventually(lambda: pid_of(task / "my run", "trainer")))
        trainer.suspend()  # or the run might end before the browser has started
        async with open_page(url) as page:
            await expect(page.locator("#version")).to_have_text(f"Version {last} of {last + 6}")
            await page.evaluate(HIDE)
            trainer.resume()
            assert await asyncio.to_thread(up.wait, 240) == 0
            await expect(page.locator("#run-state")).to_have_text("Done")
            await expect(page.locator("#version")).to_have_text(f"Version {last + 6} of {last + 6}")
            reward = re.findall(r"step .* reward (\S+)", said.read_text())[-1]
            shown = await page.locator("figure", has_text="Reward").first.inner_text()
            assert f"step {last + 6}" in shown
            assert float(shown.split()[-1]) == pytest.approx(float(reward), abs=0.0051)
            banner = await page.locator("#trouble").inner_text()
            await screenshot(page, "real-done")

    kept = (task / "my run/logs/up.log").read_text()
    assert re.findall(r" step +(\d+)/", kept) == [str(n + 1) for n in range(last + 6)]
    assert "stopped by a signal" in kept and f"saved a checkpoint of version {last}" in kept
    files = [file for file in (task / "my run").rglob("*") if file.is_file()]
    assert not any(url.rpartition("=")[2].encode() in file.read_bytes() for file in files)

    (elsewhere := task / "elsewhere").mkdir()
    command = shlex.split(banner.partition("again: rollstream ")[2])
    with in_background(*command, "--port", "0", cwd=elsewhere):
        async with open_page(await url_in(elsewhere / "up.out")) as page:
            await expect(page.locator("#run-state")).to_have_text("Done")


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_a_finished_run_that_is_compared_keeps_its_curves_but_not_its_broker(
    make_recipe, tmp_path
):
    async def write(number, version):
        own = {"name": f"run-{number}", "dir": tmp_path / str(number)}
        recipe = make_recipe(run=own, kafka={"bootstrap": None})
        with (folder := RunFolder(recipe.run.folder)).hold():
            folder.claim(recipe)
            async with writable_log(recipe, folder.kafka, print) as (log, _):
                await begin_run(log, recipe)
                await log.write(Topic.METRICS, step(version, loss=number + version / 8))
                await asyncio.sleep(1)
        return str(folder.path)

    def brokers():
        running = alive(psutil.Process().children(recursive=True))
        return [each for each in running if each.cwd().startswith(str(tmp_path))]

    first, *others = await asyncio.gather(*(write(number, 1) for number in range(3)))
    async with (
        serve_in_background(RunRef(first), others, "127.0.0.1", 0) as url,
        open_page(url) as page,
    ):
        await eventually(lambda: len(brokers()) == 1)
        await page.reload()
        for value in ("0.125", "1.125", "2.125"):
            await expect(page.locator("#charts-section")).to_contain_text(re.compile(value[:3]))
        await write(2, 4)  # as a resume would
        await expect(page.locator("#charts-section")).to_contain_text("2.5", timeout=120_000)
        await eventually(lambda: len(brokers()) == 1)
