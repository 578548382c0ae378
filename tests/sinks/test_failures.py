"""Whatever happens to a sink, or to their process, is one warning."""

import asyncio
import signal
import threading
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from rollstream.consumers.sinks.forwarder import HANG_SECONDS, MetricsForwarder, SinkThread
from rollstream.consumers.sinks.sink import Source, open_sink
from rollstream.monitor.points import Point
from rollstream.runtime.sinks_process import sinks_beside
from tests.support.cli import alive, rollstream, wait_until
from tests.support.sink_readers import tensorboard_curves, wandb_curves


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


def warnings_in(lines):
    return [line for line in lines if "warning: " in line]


def sinks_process(run):
    def matching():  # for a moment, a process that has just started has no command line
        return [p for p in alive(psutil.Process().children()) if str(run.path) in p.cmdline()]

    (found,) = wait_until(matching, 10)
    return found


@pytest.mark.parametrize(
    ("limit", "why"), [("HANG_SECONDS", "has not answered"), ("LEAVE_SECONDS", "did not finish")]
)
async def test_a_sink_that_hangs_holds_up_no_other(run, monkeypatch, limit, why):
    import_module("rollstream.consumers.sinks.to_tensorboard")  # or that would pass for a hang

    monkeypatch.setattr(f"rollstream.consumers.sinks.forwarder.{limit}", 1)
    source, release, said = Source(run.set_sinks(tensorboard=True), "id"), threading.Event(), []
    threads = [
        SinkThread("stuck", release.wait),
        SinkThread("tensorboard", partial(open_sink, "tensorboard", source)),
    ]
    forwarder = MetricsForwarder(run.log, threads, said.append)
    task = asyncio.create_task(forwarder.run(lambda: False))
    await run.write("step", version=1, loss=4)
    await until(lambda: threads[1].sent and (limit == "LEAVE_SECONDS" or warnings_in(said)))
    await run.write("step", version=2, loss=3)
    task.cancel()
    await task
    release.set()
    (warning,) = warnings_in(said)
    assert f"the stuck sink is off: it {why}" in warning
    assert tensorboard_curves(run.path) == {
        "train/loss": [(1, 4), (2, 3)],
        "train/dropped": [(1, 0), (2, 0)],
    }


async def test_a_long_backlog_is_not_taken_for_a_hang(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("rollstream.consumers.sinks.forwarder.time", clock)

    def send(points):
        clock.now += 0.01 * len(points)
        thread.give_up_if_stuck(HANG_SECONDS)

    thread = SinkThread("slow", lambda: Mock(resume_at=0, send=send))
    thread.offer([Point("step", n, {}, 0, n) for n in range(20_000)])
    thread.close()
    await until(lambda: not thread.is_working)
    assert (thread.failure, thread.sent) == (None, 20_000)


async def test_a_run_without_sinks_starts_no_process(run):
    before = psutil.Process().children()
    async with sinks_beside(run.set_sinks(), run.folder, print):
        assert psutil.Process().children() == before


async def test_the_failure_of_the_only_sink_is_one_warning(run):
    (run.path / "sinks").mkdir()
    (run.path / "sinks/tensorboard").write_text("a file where the folder should be")
    said = []
    async with sinks_beside(run.set_sinks(tensorboard=True), run.folder, said.append):
        process = sinks_process(run)
        await until(lambda: not alive([process]))
    (warning,) = said
    assert "the tensorboard sink is off: NotADirectoryError" in warning


@pytest.mark.parametrize(
    ("fate", "why"),
    [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "did not finish in time")],
)
async def test_a_process_that_dies_or_freezes_is_one_warning(run, monkeypatch, fate, why):
    monkeypatch.setattr("rollstream.runtime.sinks_process._STOP_SECONDS", 0.2)
    said = []
    async with sinks_beside(run.set_sinks(tensorboard=True), run.folder, said.append):
        (process := sinks_process(run)).send_signal(fate)
        await until(lambda: said or process.status() == psutil.STATUS_STOPPED)
    (warning,) = said
    assert why in warning
    assert f"`rollstream sinks {run.path}` sends the rest" in warning
    assert not alive([process])


@pytest.mark.slow
def test_up_sends_every_step_and_goes_on_without_a_sink_that_fails(task):
    sinks = ["sinks.tensorboard=true", "sinks.wandb.project=test", "sinks.wandb.mode=offline"]
    sinks += ["sinks.prometheus.port=9464"]
    (task / "sitecustomize.py").write_text("import sys; sys.modules['prometheus_client'] = None")
    env = {f"WANDB_{kind}_DIR": str(task / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")}
    words = ["up", "tiny.yaml", "train.steps=4", "data.eval=tasks.jsonl", *sinks]
    said = rollstream(*words, cwd=task, env=env | {"PYTHONPATH": str(task)}).stdout
    (warning,) = [line for line in warnings_in(said.splitlines()) if "sink" in line]
    assert "rollstream[prometheus]" in warning
    for curves in (tensorboard_curves(task / "runs/tiny"), wandb_curves(task / "runs/tiny")):
        assert [version for version, _ in curves["train/loss"]] == [1, 2, 3, 4]
        assert curves["eval/reward"][-1][0] == 4
        assert f"step 1/4  reward {curves['rollout/reward'][0][1]:.2f}" in said
    again = rollstream("sinks", "runs/tiny", cwd=task, env=env).stdout
    assert "tensorboard: sent 0 new" in again
    assert "wandb: sent 0 new" in again
