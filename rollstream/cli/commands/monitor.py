"""`rollstream dashboard` and `sinks`: a run's curves, on our own page or in other tools."""

import logging
import os

from rollstream.dashboard.server import keep_serving
from rollstream.processes.exits import report
from rollstream.processes.exposure import close_output
from rollstream.processes.log_files import keep_warnings
from rollstream.producers.gateway.keys import ADMIN_KEY_FILE, ADMIN_KEY_VARIABLE
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.sinks import send_metrics
from rollstream.runtime.sinks_process import SOME_FAILED
from rollstream.schemas.errors import RollstreamError
from rollstream.terminal import say


def dashboard(
    ref: RunRef, others: list[str], compare: list[str], host: str, port: int | None
) -> None:
    def announce(run: AttachedRun, url: str) -> None:
        close_output()  # it gets the token
        say(f"the dashboard of {run.log.name} is at {url}")
        if run.recipe.online:
            file = run.recipe.run.folder / ADMIN_KEY_FILE
            say(f"rating needs the key in {ADMIN_KEY_VARIABLE}, or if that is unset in {file}")

    ref.wait(keep_serving(ref, [*others, *compare], host, port, announce))


def sinks(ref: RunRef, overrides: list[str]) -> None:
    logging.disable(logging.NOTSET)  # unlike other commands, this one shows libraries' warnings
    keep_warnings()
    threads = send_metrics(ref, overrides, say)
    for sink in threads:
        if not sink.failure:
            say(f"{sink.name}: sent {sink.sent:,} new steps and evaluations")
    if failed := ", ".join(sink.name for sink in threads if sink.failure):
        # A library that hangs would hang again in its exit handlers.
        os._exit(report(RollstreamError(f"{SOME_FAILED} to {failed}")))
