"""The host by which a child process calls one function of the user's.

Child processes import this, so it stays clear of pydantic and NumPy.
"""

import asyncio
import pkgutil
from pathlib import Path
from typing import Any

from rollstream.producers.user_code.functions import (
    Loaded,
    Outcome,
    awaited,
    is_async,
    raised,
    returned,
)
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import Contract, load_function

FUNCTION_HOST = Path(__file__)


class FunctionHost:
    def __init__(self, settings: dict[str, Any], ask: object) -> None:
        name, loader = settings["name"], settings.get("loader")
        if loader:
            loaded: Loaded = pkgutil.resolve_name(loader)(name)
        else:
            loaded = Loaded(load_function(name, Contract(*settings["contract"])))
        self._function, self._timeout = loaded.function, settings.get("timeout")
        self.traits = {"async": is_async(self._function), "foreign": loaded.foreign}

    def result(self, *arguments: object) -> object:
        # A plain decorator can hide that a function is async.
        result = awaited(self._function(*arguments))
        return result.tolist() if hasattr(result, "tolist") else result

    def outcome(self, *arguments: object) -> Outcome:
        try:
            return returned(awaited(self._function(*arguments)))
        except BaseException as error:
            return raised(error)

    async def async_outcome(self, *arguments: object) -> Outcome:
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                outcome = returned(await self._function(*arguments))
        except BaseException as error:
            outcome = raised(error)
        return {"timed_out": True} if limit.expired() else outcome


load = FunctionHost


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else raised(error)["error"]
