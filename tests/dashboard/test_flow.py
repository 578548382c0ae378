"""The run's state: on the page, in `status` and in Python."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import time

import pytest
from playwright.async_api import expect

import rollstream as api
from rollstream.dashboard.flow import flow_of
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.roles import process_counts
from rollstream.runs.attach import AttachedRun, attach
from rollstream.runs.status import read_status
from rollstream.runtime.state_writer import StateWriter
from rollstream.schemas.records import Metric
from rollstream.store.run_folder import RunFolder
from tests.support.browser import open_page
from tests.support.cli import COMMAND, in_background, rollstream, sabotage
from tests.support.dashboard import HOSTILE, SPELLED, page_of
from tests.support.pages_of_runs import (
    ENDLESS,
    QUICK,
    eventually,
    pid_of,
    printed,
    screenshot,
    url_in,
)
from tests.support.records import weights

pytestmark = pytest.mark.integration

TASKS = {"data": {"train": "tasks"}, "reward": {"function": "reward.py:reward"}}
TRACE = f'Traceback (most recent call last):\n  File "loss.py", line 3\nKeyError: {HOSTILE}'
# The trainer fails once the file `break` is there.
BREAKS = """
import rollstream.trainer.loop as loop

async def breaking(*arguments, _run=loop.run_trainer):
    import asyncio, os
    running = asyncio.ensure_future(_run(*arguments))
    while not (running.done() or os.path.exists("break")):
        await asyncio.sleep(0.1)
    if not running.done():
        raise KeyError("no widget for " + os.environ["HF_TOKEN"])
    return running.result()

loop.run_trainer = breaking
"""


async def beat(log, recipe, up, down=(), stopping=False, ready=True):
    for role in process_counts(recipe).keys() - down:
        values = {"ready": float(ready)}
        metric = Metric(role=role, name="heartbeat", values=values, process=f"other:{role}")
        await log.write(Topic.METRICS, metric)
    await up.beat(log, down, stopping=stopping)


async def commit(log, versions, seconds=60):
    for version in versions:
        timed = {"time": time.time() - seconds * (versions[-1] - version)}
        timed["metrics"] = {"seconds": seconds, "waited_seconds": seconds / 2}
        await log.write(Topic.WEIGHTS, weights(version).model_copy(update=timed))


async def test_the_page_and_status_follow_a_run_through_crashes_and_a_resume(log, make_recipe):
    async def shows(state, trainer, words):
        await page.evaluate("import('./page/shared.js').then((shared) => shared.refreshAll())")
        await expect(page.locator("#run-state")).to_have_text(state.capitalize())
        await expect(page.locator("#flow li .state").last).to_contain_text(trainer)
        await expect(page.locator("#verdict")).to_contain_text(words)
        status = await read_status(AttachedRun(log, recipe))
        assert (status["state"], status["roles"]["trainer"]["state"]) == (state, trainer)
        assert words in status["bottleneck"]
        await screenshot(page, state)
        return status

    await begin_run(log, recipe := make_recipe(train={"steps": 60}, **TASKS))
    up = StateWriter(recipe)
    async with page_of((log, recipe)) as page:
        await shows("stopped", "down", "command goes on from here")
        await beat(log, recipe, up, ready=False)
        await shows("starting", "starting", "which are starting")

        await commit(log, range(1, 21))
        await beat(log, recipe, up)
        status = await shows("running", "up", "bottleneck")
        await expect(page.locator("#version")).to_have_text("Version 20 of 60")
        assert status["eta_seconds"] == pytest.approx(40 * 60, abs=60)
        await expect(page.locator("#eta")).to_have_text(re.compile(r"\b(39|40) min"))

        await beat(log, recipe, up, down={"trainer"})
        status = await shows("waiting", "down", "which is down: it gives no heartbeat")
        assert status["eta_seconds"] is None
        await expect(page.locator("#flow li.down")).not_to_contain_text("steps/min")

        await beat(log, recipe, up, stopping=True)
        await shows("stopping", "up", "saves a checkpoint")

        up.crashed("masker", "the masker process was killed by SIGKILL", "")
        up.crashed("trainer", cause := "the trainer process exited with 1: KeyError", TRACE)
        await up.fail(log, f"gave up after the trainer failed 6 times in a row: {cause}")
        status = await shows("failed", "down", "gave up after the trainer failed 6 times")
        assert [each["role"] for each in status["crashes"]] == ["masker", "trainer"]
        assert status["roles"]["masker"]["state"] == "stopped"
        await expect(page.locator("#crashes li b")).to_have_text(["trainer", "masker"])
        await expect(page.locator("#crashes time").first).to_contain_text(time.strftime("%Y"))
        await expect(page.locator("#crashes pre")).to_be_visible()
        await expect(page.locator("#crashes pre")).to_contain_text(f"KeyError: {SPELLED}")
        assert await page.evaluate("window.hit ?? document.images.length") == 0

        await begin_run(log, make_recipe(train={"steps": 24}, **TASKS))
        await beat(log, recipe, up)
        status = await shows("running", "up", "bottleneck")
        assert (status["steps"], status["cause"], status["crashes"]) == (24, None, [])
        await expect(page.locator("#version")).to_have_text("Version 20 of 24")
        await expect(page.locator("#crashes")).to_be_hidden()

        for role in process_counts(recipe):
            up.exited(role, [f"other:{role}"])
        up.leave()
        await up.flush(log)
        await shows("stopped", "down", "no role is running")


async def test_the_banners_command_names_the_run_from_any_folder(log, make_recipe, tmp_path):
    async def command(*named):
        async with attach(*named) as run:
            return shlex.split((await flow_of(run))["command"])[2:]

    await begin_run(log, recipe := make_recipe(run={"dir": tmp_path / "my run"}))
    with (folder := RunFolder(recipe.run.folder)).hold():
        folder.claim(recipe)
    bootstrap = recipe.kafka.bootstrap
    assert await command(os.path.relpath(folder.path), None) == [str(tmp_path / "my run")]
    assert await command(log.name, bootstrap) == [log.name, "--bootstrap", bootstrap]


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_a_trainer_that_is_paused_killed_and_given_up_on_and_then_resumed(task):
    run, said = task / "run", task / "up.out"
    arguments = ["up", "tiny.yaml", "run.dir=run", *QUICK, *ENDLESS, "run.restarts=1"]
    env = sabotage(task, "trainer", BREAKS) | {"HF_TOKEN": "hush-hush"}

    async def status():
        found = await asyncio.to_thread(rollstream, "status", "run", "--json", cwd=task)
        return json.loads(found.stdout)

    with in_background(*arguments, cwd=task, env=env) as up:
        async with open_page(await url_in(said)) as page:
            await printed(said, "step +2/")
            os.kill(trainer := pid_of(run, "trainer"), signal.SIGSTOP)
            await expect(page.locator("#flow li.down h3")).to_have_text("trainer")
            await expect(page.locator("#verdict")).to_contain_text("it gives no heartbeat")
            assert (await status())["roles"]["trainer"]["state"] == "down"
            await screenshot(page, "real-paused")

            (task / "break").touch()
            os.kill(trainer, signal.SIGKILL)
            assert await asyncio.to_thread(up.wait, 240) == 1
            await expect(page.locator("#run-state")).to_have_text("Failed")
            await expect(page.locator("#verdict")).to_contain_text("trainer failed 2 times")
            await expect(page.locator("#crashes li")).to_contain_text(["KeyError", "SIGKILL"])
            await screenshot(page, "real-failed")

    with in_background("dashboard", "run", "--port", "0", cwd=task, output="own.out"):
        async with open_page(await url_in(task / "own.out")) as page:
            await expect(page.locator("#run-state")).to_have_text("Failed")
            await expect(page.locator("#crashes pre")).to_contain_text("in breaking")
            await expect(page.locator("#flow li.down h3")).to_have_text("trainer")
            found = await status()
            assert found == await asyncio.to_thread(lambda: api.open_run(run).status()) | {
                "log_bytes": found["log_bytes"]
            }
            assert "no widget for [secret]" in found["cause"]
            text = await asyncio.to_thread(
                subprocess.check_output, [*COMMAND, "status", run], text=True
            )
            assert "2 crashes" in text and "in breaking" in text
            stored = [run / "logs/up.log", *run.glob("kafka/data/*/*.log")]
            assert not any(b"hush-hush" in file.read_bytes() for file in stored)
            assert "error: gave up after the trainer" in stored[0].read_text()

            steps = found["version"] + 2
            with in_background(*arguments, f"train.steps={steps}", cwd=task) as up:
                await eventually(lambda: up.poll() == 0)
            await expect(page.locator("#run-state")).to_have_text("Done")
            await expect(page.locator("#version")).to_have_text(f"Version {steps} of {steps}")
            await expect(page.locator("#crashes")).to_be_hidden()
            await expect(page.locator("#trouble")).to_be_hidden()
    kept = re.findall(r" step +(\d+)/", (run / "logs/up.log").read_text())
    assert (kept[:2], kept[-1]) == (["1", "2"], str(steps))
