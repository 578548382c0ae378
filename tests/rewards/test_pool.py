import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from rollstream.producers.rewards.interface import RewardFailed
from rollstream.schemas.errors import InputError

pytestmark = pytest.mark.integration

EXECUTE = """
import asyncio, os, pathlib, signal, sys, time
{kind} reward(task, transcript):
    exec(task.get("code", ""))
    {wait}(task.get("seconds", 0))
    return os.getpid()
"""
SYNC = EXECUTE.format(kind="def", wait="time.sleep")
ASYNC = EXECUTE.format(kind="async def", wait="await asyncio.sleep")


async def pids(calls):
    return {int(score.total) for score in await asyncio.gather(*calls)}


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_burst_of_fast_calls_needs_no_crowd_of_children(start, capfd):
    score = await start(SYNC, workers=32)
    code = "print('noise'); assert not {'numpy', 'pydantic'} & sys.modules.keys()"
    pid, *others = await pids(score(code=code) for _ in range(32))
    assert len(others) <= 1  # none, unless the machine stalls
    assert os.getpgid(pid) == os.getpgrp()
    assert "judge" not in sys.modules
    output = capfd.readouterr()
    assert (output.out, output.err.count("noise")) == ("", 32)


async def test_slow_calls_get_more_children_and_queueing_is_not_timed(start):
    score = await start(SYNC, workers=2, timeout=1)
    assert len(await pids(score(seconds=0.1) for _ in range(26))) == 2


async def test_async_calls_run_at_once_in_one_child(start):
    code = """
        import asyncio, os
        everyone = asyncio.Barrier(100)
        async def reward(task, transcript):
            await everyone.wait()
            return os.getpid()
    """
    score = await start(code, workers=1)
    assert len(await pids(score() for _ in range(100))) == 1


@pytest.mark.parametrize("source", [SYNC, ASYNC], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("code", "reason", "message"),
    [
        ("os._exit(7)", "reward_error", "ended its process (exit code 7)"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "reward_error", "ended its process (signal 9"),
        ("time.sleep(1000)", "reward_timeout", "ran longer"),
    ],
)
async def test_only_the_guilty_call_fails(start, source, code, reason, message):
    score = await start(source, timeout=2 if reason == "reward_timeout" else 60)
    [first] = await pids([score()])
    before, guilty, after = await asyncio.gather(
        score(seconds=0.05), score(code=code), score(), return_exceptions=True
    )
    assert guilty.reason == reason
    assert message in str(guilty)
    assert before.total and after.total
    await until(lambda: gone(first))


@pytest.mark.parametrize("source", [SYNC, ASYNC], ids=["sync", "async"])
async def test_a_cancelled_call_does_not_answer_the_next(start, source, tmp_path):
    score = await start(source, workers=1)
    code = f"pathlib.Path('{tmp_path}/running').touch(); time.sleep(0.1); 1 / 0"
    calls = [asyncio.create_task(score(code=code)) for _ in range(2)]
    await until((tmp_path / "running").exists)
    for call in calls:
        call.cancel()
    assert (await score()).total


@pytest.mark.parametrize("source", [SYNC, ASYNC], ids=["sync", "async"])
async def test_closing_ends_children_and_calls(start, source, tmp_path):
    score = await start(source, workers=1, timeout=1000)
    [pid] = await pids([score()])
    code = f"pathlib.Path('{tmp_path}/running').touch()"
    calls = [asyncio.create_task(score(code=code, seconds=1000)) for _ in range(2)]
    await until((tmp_path / "running").exists)
    await score.function.calls.close()
    await until(lambda: all(call.cancelled() for call in calls))
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    ("code", "message"),
    [("def reward(:", r"judge\.py:1: .*syntax"), ("import os; os._exit(4)", "exit code 4")],
)
async def test_a_failed_import_is_bad_input(start, code, message):
    with pytest.raises(InputError, match=message):
        await start(code)


async def test_a_file_that_breaks_during_the_run(start, tmp_path):
    score = await start(SYNC)
    (tmp_path / "judge.py").write_text("def reward(:")
    with pytest.raises(RewardFailed, match="ended its process"):
        await score(code="os._exit(1)")
    with pytest.raises(RewardFailed, match=r"could not be started again: .*syntax error"):
        await score()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the function must let threads run")
async def test_a_child_stuck_in_c_dies_with_its_parent(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, re\nprint(os.getpid())\nre.match('(a+)+b', 'a' * 99)"
    )
    script = (
        "import asyncio, os\n"
        "from rollstream.producers.rewards.runners import RewardFunction, RewardSettings\n"
        f"name, env = '{tmp_path}/stuck.py:f', dict(os.environ)\n"
        "asyncio.run(RewardFunction(name, RewardSettings(), None, env).calls.start())"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        child = int(parent.stderr.readline())
        parent.kill()
    await until(lambda: gone(child))


async def test_an_answer_over_the_limit_costs_only_its_call(start, monkeypatch):
    monkeypatch.setattr("rollstream.producers.user_code.process.MAX_MESSAGE_BYTES", 1_000_000)
    score = await start("def reward(task, transcript): return {'x' * task['length']: 1}")
    with pytest.raises(RewardFailed, match="gave over 1 MB"):
        await score(length=2_000_000)
    assert (await score(length=1)).parts == {"x": 1}
