"""What a function's signature says about how it wants to be called."""

import inspect
from collections.abc import Iterable, Mapping
from inspect import Parameter
from typing import Any

from rollstream.schemas.user_functions import Function

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Parameters:
    def __init__(self, function: Function) -> None:
        self._signature = _signature(function)
        every = self._signature.parameters.values()
        self.named = {each.name: each for each in every if each.kind not in _VARIADIC}
        self.positional = [each.name for each in every if each.kind in _POSITIONAL]
        self.required = [name for name, each in self.named.items() if each.default is each.empty]
        self.rest = next((each.name for each in every if each.kind is each.VAR_KEYWORD), None)
        """The name of its `**kwargs`."""

    def take(self, count: int, keywords: Iterable[str] = (), *, only: bool = True) -> bool:
        """Whether so many positional arguments and these keywords fit, alone or among others."""
        bind = self._signature.bind if only else self._signature.bind_partial
        try:
            bind(*range(count), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True

    def accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if self.rest or name in self.named}


def _signature(function: Function) -> inspect.Signature:
    """Looks through a decorator only if that names no parameters of its own."""
    try:
        own = inspect.signature(function, follow_wrapped=False)
        passes_on = all(each.kind in _VARIADIC for each in own.parameters.values())
        return inspect.signature(function) if passes_on else own
    except ValueError:  # compiled functions may not tell
        return inspect.Signature([Parameter("arguments", Parameter.VAR_POSITIONAL)])
