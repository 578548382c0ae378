"""Checking what a caller passes, as the command line's parser checks what a user types."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from pydantic import TypeAdapter, ValidationError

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
