"""Opens the client that a block of the recipe describes."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from rollstream.producers.chat_clients.endpoint import Endpoint, as_received, http_session
from rollstream.producers.chat_clients.interface import (
    ChatClient,
    ChatFailed,
    Completion,
    CompletionRequest,
)
from rollstream.producers.user_code.forks import ForkedFunction
from rollstream.producers.user_code.process import ChildFailed
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.environments import ChatModelSettings
from rollstream.schemas.user_functions import Contract


class ChatClients:
    """Opens each block's client at its first use. Blocks that name one local model share it."""

    def __init__(self, recipe: Recipe, stack: AsyncExitStack) -> None:
        self._recipe, self._stack = recipe, stack
        self._opened: dict[tuple[str, str], Any] = {}

    async def get(self, block: str) -> ChatClient:
        settings = self._recipe.chat_models[block]
        name = ("path", settings.path) if settings.path else ("block", block)
        if name not in self._opened:
            opening = open_chat_client(self._recipe, block)
            self._opened[name] = await self._stack.enter_async_context(opening)
        client = self._opened[name]
        return cast(ChatClient, replace(client, settings=settings) if settings.path else client)


@asynccontextmanager
async def open_chat_client(recipe: Recipe, block: str) -> AsyncIterator[ChatClient]:
    """Opens the client of a block such as `user`. Raises InputError for what can never work."""
    settings = recipe.chat_models[block]
    if settings.script:
        contract = Contract("script", f"{block}.script", ("task", "messages"))
        async with ForkedFunction(settings.script, contract, recipe, settings.timeout) as function:
            yield Script(function)
    elif settings.url:
        key = _key(settings, block)
        parameters: dict[str, object] = {"model": settings.model, "max_tokens": settings.max_tokens}
        if settings.temperature is not None:
            parameters["temperature"] = settings.temperature
        async with http_session(trust_env=True) as http:
            yield Endpoint(http, settings.url, key, parameters, settings.timeout)
    else:
        from rollstream.producers.chat_clients.local import open_local  # needs torch

        async with open_local(recipe, settings) as client:
            yield client


@dataclass(frozen=True)
class Script:
    """A function of the user's in the place of a model."""

    function: ForkedFunction

    async def answer(self, request: CompletionRequest) -> Completion:
        try:
            said = await self.function.call(dict(request.subject), request.messages)
            return Completion(as_received({"content": said} if isinstance(said, str) else said))
        except ChildFailed as error:
            raise ChatFailed(str(error)) from None
        except ValueError as error:
            raise ChatFailed(f"returned {error}") from None


def _key(settings: ChatModelSettings, block: str) -> str | None:
    if settings.key_env is None:
        return None
    if not (key := os.environ.get(settings.key_env, "").strip()):
        raise InputError(f"{block}.key_env names the variable {settings.key_env}, which is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the variable {settings.key_env} holds characters that no key has")
    return key
