import asyncio
import sys
from contextlib import asynccontextmanager

import pytest

from rollstream.processes.children import Children
from rollstream.runtime.shutdown import SAVING, wait_for_save
from rollstream.runtime.supervisor import Supervisor, Unit
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe.run import RunSettings
from rollstream.schemas.records import Metric

pytestmark = pytest.mark.integration

CRASH = "import sys; print('error: out of widgets'); sys.exit({})"
WAIT = "import time; time.sleep(100)"
STEP = Metric(role="trainer", name="step")


@asynccontextmanager
async def supervised(folder, *programs, **settings):
    async with Children.open(grace=0) as children:

        def launch():
            return [
                children.start("masker", [sys.executable, "-Sc", code], log=folder / f"{n}.log")
                for n, code in enumerate(programs)
            ]

        unit, said = Unit("masker", children, launch), []
        unit.start()
        yield Supervisor([unit], RunSettings(name="t", **settings), said.append, list), unit, said


async def crash(supervisor, unit):
    await supervisor.restart(unit, await supervisor.wait_for_exit(unit))


def from_member(unit, name):
    return Metric(role=unit.role, name=name, process=next(iter(unit.silence)))


async def test_it_backs_off_and_gives_up_with_the_cause(tmp_path):
    async with supervised(tmp_path, CRASH.format(1), restarts=2) as (supervisor, unit, said):
        with pytest.raises(
            RollstreamError, match="failed 3 times in a row: masker: out of widgets"
        ):
            while True:
                supervisor.hear(STEP)  # others make progress, but this one never gets ready
                await crash(supervisor, unit)
    assert [line.rpartition("; ")[2] for line in said] == ["restarting it", "restarting it in 1 s"]


async def test_a_step_while_it_is_ready_forgives_its_crashes(tmp_path):
    async with supervised(tmp_path, CRASH.format(1), restarts=1) as (supervisor, unit, said):
        for _ in range(4):
            supervisor.hear(from_member(unit, "ready"))
            supervisor.hear(STEP)
            await crash(supervisor, unit)
    assert len(said) == 4


async def test_bad_input_is_not_tried_again(tmp_path):
    async with supervised(tmp_path, CRASH.format(2)) as (supervisor, unit, _):
        with pytest.raises(InputError, match="out of widgets"):
            await crash(supervisor, unit)


async def test_ranks_end_and_start_together(tmp_path):
    async with supervised(tmp_path, WAIT, WAIT) as (supervisor, unit, _):
        old = unit.members
        old[1].process.kill()
        await crash(supervisor, unit)
        assert [member.process.poll() for member in old + unit.members] == [-9, -9, None, None]
        assert supervisor.pids() == {"masker": [member.process.pid for member in unit.members]}


async def test_silence_is_a_hang(tmp_path):
    async with supervised(tmp_path, WAIT, hang_timeout=10) as (supervisor, unit, said):
        for _ in range(3):
            supervisor.pass_time(8)
            supervisor.hear(from_member(unit, "heartbeat"))
        await asyncio.sleep(0.1)
        assert unit.members[0].process.poll() is None
        supervisor.pass_time(11)
        await crash(supervisor, unit)
    assert said == ["the masker process gave no heartbeat for 10 s; restarting it"]


async def test_a_java_trace_is_told_by_its_cause(tmp_path):
    trace = r"print('Caused by: a taken port\n\tat a.b\n\t... 18 more'); raise SystemExit(1)"
    async with supervised(tmp_path, trace, restarts=0) as (supervisor, unit, _):
        with pytest.raises(RollstreamError, match="exited with 1: Caused by: a taken port"):
            await crash(supervisor, unit)


async def test_a_unit_is_down_while_it_is_silent_and_until_its_restart(tmp_path):
    async with supervised(tmp_path, WAIT) as (supervisor, unit, _):
        supervisor.pass_time(20)
        assert supervisor.down_roles() == set()  # an import may hold its heartbeats up
        supervisor.hear(from_member(unit, "ready"))
        supervisor.pass_time(20)
        assert supervisor.down_roles() == {"masker"}
        supervisor.hear(from_member(unit, "heartbeat"))
        assert supervisor.down_roles() == set()
        unit.members[0].process.kill()
        await supervisor.wait_for_exit(unit)
        assert supervisor.down_roles() == {"masker"}


async def test_a_unit_keeps_the_traceback_that_it_ended_with(tmp_path):
    async with supervised(tmp_path, "print('a reply', flush=True); {}[7]") as (supervisor, unit, _):
        await supervisor.wait_for_exit(unit)
    assert unit.trace.startswith("Traceback") and unit.trace.endswith("KeyError: 7")


async def test_a_signal_is_named_though_a_stand_in_reports_it_as_a_code():
    async with Children.open(grace=0) as children:
        children.start("trainer", ["sh", "-c", "exit 137"], launch="remote")
        assert "killed by SIGKILL" in str((await children.first_exit()).failure())


async def test_a_stand_in_is_stopped_through_its_input_and_waited_for():
    async with Children.open(grace=0) as children:
        saves = ["sh", "-c", "cat >/dev/null; sleep 0.2; exit 7"]
        ranks, said = [children.start("trainer", saves, feed=b"", launch="remote")], []
        ranks[0].ask_to_stop()
        await wait_for_save(ranks, said.append, quiet_seconds=0)
        assert (ranks[0].process.poll(), said) == (7, [SAVING])
