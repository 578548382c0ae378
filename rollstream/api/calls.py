"""What every call of the API does: it checks its arguments, logs notices and waits for its work."""

import inspect
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import TypeAdapter, ValidationError

from rollstream.concurrency import run_blocking
from rollstream.config.loading import Overrides
from rollstream.schemas.errors import InputError, RollstreamError

P = ParamSpec("P")
T = TypeVar("T")
StrPath = str | os.PathLike[str]


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Converts each argument to its annotated type, or raises an InputError that names it."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if (kind := signature.parameters[name].annotation) is not signature.empty:
                try:
                    bound.arguments[name] = TypeAdapter(kind).validate_python(value)
                except ValidationError as error:
                    rule = error.errors()[0]["msg"].partition(", unable to ")[0]
                    raise InputError(f"{name}: {rule} (got {value!r:.100})") from None
        return function(*bound.args, **bound.kwargs)

    return call


def log_notice(line: str) -> None:
    level = logging.WARNING if line.startswith("warning: ") else logging.INFO
    logging.getLogger("rollstream").log(level, "%s", line)


@contextmanager
def without_kafka_logs() -> Iterator[None]:
    """A client logs each retry. With no handler at all, Python would print those."""
    logger, handler = logging.getLogger("aiokafka"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def wait(work: Coroutine[Any, Any, T]) -> T:
    with without_kafka_logs():
        return run_blocking(work)


def in_own_process(name: str, *words: str) -> str:
    """Runs a command that would change this process, in one of its own. Returns its last line.

    Training sets the environment and torch's threads, and users' code and sinks do anything.
    """
    command = [sys.executable, "-P", "-m", "rollstream", name, *words]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    notices, *errors = re.split(r"^(?:rollstream.*: )?error: ", done.stderr, flags=re.MULTILINE)
    if done.returncode:
        kind = InputError if done.returncode == InputError.exit_code else RollstreamError
        failure = f"`rollstream {name}` exited with {done.returncode}: {notices[-2000:]}"
        raise kind((errors[-1] if errors else failure).strip())
    for line in notices.splitlines():
        log_notice(line)
    return done.stdout.rstrip().rpartition("\n")[2]


def as_words(overrides: Overrides, prefix: str = "") -> list[str]:
    """Overrides as the command line has them."""
    if not isinstance(overrides, Mapping):
        return list(overrides)
    words = []
    for key, value in overrides.items():
        if isinstance(value, Mapping) and value:
            words += as_words(value, f"{prefix}{key}.")
        elif isinstance(value, str | os.PathLike):
            words.append(f"{prefix}{key}={os.fspath(value)}")
        else:
            try:
                words.append(f"{prefix}{key}={json.dumps(value)}")
            except TypeError:
                raise InputError(f"{prefix}{key}: give it as a YAML file would") from None
    return words
