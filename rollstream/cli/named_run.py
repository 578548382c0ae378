"""The RUN that a command was given."""

import logging

from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import RunRef
from rollstream.terminal import note


def named_run(run: str, bootstrap: str | None) -> RunRef:
    """Its notices go to standard error, and a signal lets a question clean up."""
    logging.disable()  # a Kafka client logs each retry, and a lasting failure has our own message
    return RunRef(run, bootstrap, note, run_until_interrupted)
