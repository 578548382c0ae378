"""OAUTHBEARER tokens from the user's function, each used for half of its life."""

import asyncio
import base64
import inspect
import json
import re
import threading
import time
from functools import cache
from typing import Self

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from rollstream.schemas.user_functions import Contract, describe, load_function

_CONTRACT = Contract("token function", "kafka.token_function", ())
_CALL_SECONDS = 10
_RETRY_SECONDS = 1


class NoToken(KafkaConnectionError):  # type: ignore[misc]
    """aiokafka tries again after a connection error. Any other would end its background tasks."""


class OAuthTokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        self.name = name
        self._function = load_function(name, _CONTRACT)
        self._token, self._problem = "", ""
        self._renew_at = self._expires_at = 0.0
        # Faust connects from a second thread, and the function may block or hold a loop's objects.
        self._loop = asyncio.new_event_loop()
        self._turn = asyncio.Lock()
        threading.Thread(target=self._loop.run_forever, name="kafka-tokens", daemon=True).start()

    @classmethod
    @cache
    def of(cls, name: str) -> Self:
        """One for all clients of a process."""
        return cls(name)

    async def token(self) -> str:
        """aiokafka calls this for each new connection."""
        call = asyncio.run_coroutine_threadsafe(self._renew_if_due(), self._loop)
        try:
            problem = await asyncio.wait_for(asyncio.wrap_future(call), _CALL_SECONDS)
        except TimeoutError:
            problem = f"did not return within {_CALL_SECONDS} s"
        # While the provider is down, the last token serves to its end.
        if problem and time.time() >= self._expires_at:
            raise NoToken(f"the token function {self.name} {problem}")
        return self._token

    async def _renew_if_due(self) -> str:
        """Says what went wrong, but quotes nothing: an exception may hold a client's secret."""
        async with self._turn:
            if time.time() >= self._renew_at:
                try:
                    result = self._function()
                    result = await result if inspect.isawaitable(result) else result
                    self._problem = self._keep(result)
                except (Exception, SystemExit) as error:
                    self._problem = f"raised {describe(error, quoting=False)}"
                if self._problem:
                    self._renew_at = time.time() + _RETRY_SECONDS
            return self._problem

    def _keep(self, result: object) -> str:
        match result:
            case str():
                token, seconds = result.strip(), _seconds_left(result)
            case (str() as text, int() | float() as lifetime):
                token, seconds = text.strip(), lifetime
            case _:
                return f"returned a {type(result).__name__}, not a token or (token, seconds)"
        if not re.fullmatch(r"[!-~]+", token):
            return "returned a token that is empty, or has spaces or other than ASCII characters"
        self._token, now = token, time.time()
        self._renew_at, self._expires_at = now + seconds / 2, now + seconds
        return ""


def _seconds_left(token: str) -> float:
    """A JWT states its end. Any other token serves one connection."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return float(claims["exp"]) - time.time()
    except (ValueError, LookupError, TypeError):
        return 0
