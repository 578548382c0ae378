"""`rollstream sinks`: sends a run's metrics to TensorBoard, W&B and Prometheus."""

import asyncio
import os
import time
from contextlib import ExitStack
from functools import partial

from rollstream.config.loading import override_recipe
from rollstream.consumers.sinks.forwarder import MetricsForwarder, SinkThread
from rollstream.consumers.sinks.sink import Points, Sink, Source, open_sink
from rollstream.log.control import read_control, wait_for_stop
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.processes.exits import report
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.processes.library_logs import keep_warnings
from rollstream.runs.attach import AttachedRun, attach
from rollstream.runtime.sinks_process import SOME_FAILED
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.records import Start
from rollstream.store.disk import make_private
from rollstream.store.locks import try_lock
from rollstream.terminal import say


def command(run: str, bootstrap: str | None, overrides: list[str]) -> None:
    for override in overrides:
        if not override.startswith("sinks."):
            raise InputError(f"only keys of sinks can be set here, not {override.split('=')[0]!r}")
    keep_warnings()
    outlets = run_until_interrupted(_send(run, bootstrap, overrides))
    for outlet in outlets:
        if not outlet.failure:
            say(f"{outlet.name}: sent {outlet.sent:,} new steps and evaluations")
    if failed := ", ".join(outlet.name for outlet in outlets if outlet.failure):
        # A library that hangs would hang again in its exit handlers.
        os._exit(report(RollstreamError(f"{SOME_FAILED} to {failed}")))


async def _send(run: str, bootstrap: str | None, overrides: list[str]) -> list[SinkThread]:
    async with attach(run, bootstrap) as attached:
        log, recipe = attached.log, override_recipe(attached.recipe, overrides)
        if not (names := recipe.sinks.in_use):
            raise InputError(
                "no sink is set: add sinks.tensorboard=true, sinks.wandb.project=NAME or "
                "sinks.prometheus.port=PORT"
            )
        source = Source(recipe, await _id_of(log))
        stop = (await read_control(log))[1]
        if "prometheus" in names and _is_over(attached, stop is not None):
            say("prometheus: the run is not going, so there is nothing to serve")
            names.remove("prometheus")
        make_private(source.folder)
        with ExitStack() as stack:
            stopped = asyncio.create_task(wait_for_stop(log))
            stack.callback(stopped.cancel)
            outlets = []
            for name in names:
                held = stack.enter_context(try_lock(source.folder / f".{name}.lock"))
                outlets.append(
                    SinkThread(name, partial(open_sink, name, source) if held else _taken)
                )
            relay = MetricsForwarder(log, Points(with_rewards=not recipe.offline), outlets, say)
            await relay.run(lambda: _is_over(attached, stopped.done() and bool(stopped.result())))
        return outlets


def _is_over(attached: AttachedRun, has_stopped: bool) -> bool:
    """An `up` that is still there may write more, even after the stop."""
    return attached.is_over() or (has_stopped and not attached.is_up())


def _taken() -> Sink:
    raise InputError("another process is sending this run's metrics to it")


async def _id_of(log: RunLog) -> str:
    starts = [e.record async for e in log.scan(Topic.CONTROL) if isinstance(e.record, Start)]
    if not starts:
        raise InputError(f"the run {log.name!r} has not logged its recipe yet")
    return f"{log.name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(starts[0].time))}"
