"""Sending a run's metrics to TensorBoard, W&B and Prometheus."""

import asyncio
import time
from contextlib import ExitStack
from functools import partial

from rollstream.config.loading import override_recipe
from rollstream.consumers.sinks.forwarder import MetricsForwarder, SinkThread
from rollstream.consumers.sinks.sink import Sink, Source, open_sink
from rollstream.events import Notify
from rollstream.log.control import read_control, wait_for_stop
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Start
from rollstream.store.disk import make_private
from rollstream.store.locks import try_lock


def send_metrics(ref: RunRef, overrides: list[str], report: Notify) -> list[SinkThread]:
    """Sends what each sink lacks, and follows the run until it is over."""
    for override in overrides:
        if not override.startswith("sinks."):
            raise InputError(f"only keys of sinks can be set here, not {override.split('=')[0]!r}")
    return ref.ask(lambda run: _send(run, override_recipe(run.recipe, overrides), report))


async def _send(run: AttachedRun, recipe: Recipe, report: Notify) -> list[SinkThread]:
    if not (names := recipe.sinks.in_use):
        raise InputError(
            "no sink is set: add sinks.tensorboard=true, sinks.wandb.project=NAME or "
            "sinks.prometheus.port=PORT"
        )
    source = Source(recipe, await _id_of(run.log))
    stop = (await read_control(run.log))[1]
    if "prometheus" in names and _is_over(run, stop is not None):
        report("prometheus: the run is not going, so there is nothing to serve")
        names.remove("prometheus")
    make_private(source.folder)
    with ExitStack() as stack:
        stopped = asyncio.create_task(wait_for_stop(run.log))
        stack.callback(stopped.cancel)
        sinks = []
        for name in names:
            held = stack.enter_context(try_lock(source.folder / f".{name}.lock"))
            sinks.append(SinkThread(name, partial(open_sink, name, source) if held else _taken))
        forwarder = MetricsForwarder(run.log, sinks, report)
        await forwarder.run(lambda: _is_over(run, stopped.done() and bool(stopped.result())))
    return sinks


def _is_over(run: AttachedRun, has_stopped: bool) -> bool:
    # An `up` that is still there may write more, even after the stop.
    return run.is_over() or (has_stopped and not run.is_up())


def _taken() -> Sink:
    raise InputError("another process is sending this run's metrics to it")


async def _id_of(log: RunLog) -> str:
    if not (starts := await log.records(Topic.CONTROL, Start)):
        raise InputError(f"the run {log.name!r} has not logged its recipe yet")
    return f"{log.name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(starts[0].time))}"
