"""What every call of the API does: it checks its arguments, logs notices and waits for its work."""

import inspect
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import TypeAdapter, ValidationError

from rollstream.concurrency import run_blocking
from rollstream.schemas.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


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
