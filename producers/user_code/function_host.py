"""The host for a function of the user's whose result is any JSON, and not just a reward."""

import asyncio
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rollstream.producers.user_code.functions import raised
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import Contract, load_function

FUNCTION_HOST = Path(__file__)


def load(settings: list[Any]) -> Callable[[object], object]:
    function = load_function(settings[0], Contract(*settings[1]))

    def call(*arguments: object) -> object:
        result = function(*arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        return result.tolist() if hasattr(result, "tolist") else result

    return lambda ask: SimpleNamespace(call=call)


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else raised(error)["error"]
