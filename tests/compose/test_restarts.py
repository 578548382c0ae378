"""What a container decides as it starts, and what its probe sees."""

import os
import subprocess
import tempfile
import time

import pytest

from rollstream.log.attempts import Attempts
from rollstream.log.control import begin_run, read_control
from rollstream.log.topics import Topic
from rollstream.processes.exits import FAILURE_FILE_VARIABLE, exit_code_of, report_bug
from rollstream.roles import SAVE_SECONDS
from rollstream.runtime.compose import run
from rollstream.runtime.compose.current import make_current
from rollstream.schemas.errors import BadRecord, InputError
from rollstream.schemas.records import Crash, Stop
from rollstream.store.run_folder import RunFolder
from tests.support.compose.model import copy_checkout, expand
from tests.support.compose.stack import grace_seconds


@pytest.fixture(autouse=True)
def health_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_CURRENT_RUN", str(tmp_path / "current"))
    monkeypatch.setenv("ROLLSTREAM_HEALTH_FILE", str(tmp_path / "healthy"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    make_current(RunFolder(tmp_path / "run"))
    return tmp_path / "healthy"


def test_a_step_a_steady_time_or_an_up_ends_a_row_of_crashes(health_file, tmp_path):
    assert [run._count_crashes(version, True) for version in (0, 0, 0, 1, 1)] == [0, 1, 2, 1, 2]
    health_file.touch()
    assert run._count_crashes(1, True) == 3
    os.utime(health_file, (time.time() + 700,) * 2)
    assert run._count_crashes(1, may_idle=False) == 4  # or a long step could crash for ever
    assert run._count_crashes(1, True) == 1
    time.sleep(0.02)  # a tick of the file system's clock
    make_current(RunFolder(tmp_path / "run"))
    assert run._count_crashes(1, True) == 0


async def test_finding_the_item_that_caused_them_ends_a_row_of_crashes(log, make_recipe):
    await begin_run(log, recipe := make_recipe(run={"restarts": 1}))
    for group in "abc":
        assert await run._reason_to_stay_down("masker", recipe) is None
        await Attempts(recipe, log, "masker").blame(group, group, BadRecord("crashed", "killed"))


async def test_a_crash_loop_fails_the_run(log, make_recipe):
    await begin_run(log, recipe := make_recipe(run={"restarts": 1}))
    first, second, third = [await run._reason_to_stay_down("masker", recipe) for _ in range(3)]
    assert (first, second) == (None, None) and "masker failed 2 times" in third.message
    assert (await read_control(log))[1].outcome == "failed"


async def test_each_crash_is_logged_with_what_its_process_left(log, make_recipe, monkeypatch):
    def fail(error):
        raise error

    await begin_run(log, recipe := make_recipe(run={"restarts": 3}))
    monkeypatch.setenv("HF_TOKEN", "hush-hush")
    monkeypatch.setenv(FAILURE_FILE_VARIABLE, str(run._failure_file()))
    await run._reason_to_stay_down("masker", recipe)
    for error in (None, KeyboardInterrupt(), InputError("no widget"), KeyError("hush-hush")):
        try:
            exit_code_of(lambda error=error: error and fail(error))
        except KeyError:
            report_bug()
        stop = await run._reason_to_stay_down("masker", recipe)
    killed, stopped, refused, bug = await log.records(Topic.CONTROL, Crash)
    assert "was killed" in killed.cause and "stopped by a signal" in stopped.cause
    assert (refused.cause, refused.trace) == ("masker: no widget", "")
    assert "in fail" in bug.trace and bug.trace.endswith("KeyError: '[secret]'")
    assert "failed 4 times in a row: the masker process exited with 1: KeyError" in stop.message


@pytest.mark.integration
def test_the_trainer_has_time_to_save_at_a_stop(tmp_path):
    trainer = expand(copy_checkout(tmp_path / "checkout"))["services"]["trainer"]
    assert grace_seconds(trainer) > SAVE_SECONDS


async def test_only_an_online_gateway_comes_back_after_a_failure(log, make_recipe):
    await begin_run(log, recipe := make_recipe(gateway={}, data={}))
    await log.write(Topic.CONTROL, Stop(outcome="failed", message="not finite"))
    assert await run._reason_to_stay_down("gateway", recipe) is None
    assert (await run._reason_to_stay_down("trainer", recipe)).message == "not finite"


async def test_a_role_is_healthy_once_ready_and_while_it_beats(log, health_file, tmp_path):
    trainer = expand(copy_checkout(tmp_path / "checkout"))["services"]["trainer"]

    def healthy():
        return subprocess.run(trainer["healthcheck"]["test"][1], shell=True).returncode == 0

    await log.report("trainer", "heartbeat")
    assert not healthy()
    await log.report("trainer", "ready")
    assert healthy()
    os.utime(health_file, (time.time() - 20,) * 2)
    assert not healthy()
    await log.report("trainer", "heartbeat")
    assert healthy()
