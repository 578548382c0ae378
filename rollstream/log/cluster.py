"""Reaching a Kafka cluster, within a time limit."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import (
    ClusterAuthorizationFailedError,
    GroupAuthorizationFailedError,
    KafkaConnectionError,
    KafkaError,
    TopicAuthorizationFailedError,
    TransactionalIdAuthorizationFailed,
)
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Schema

from rollstream.concurrency import timeout_while_running
from rollstream.log.login import find_password
from rollstream.log.refusals import find_refusal
from rollstream.log.security import Security
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe.services import KafkaSettings

OUTAGE_SECONDS = 120
SESSION_SECONDS = 10
METADATA_SECONDS = 5
"""For members of a group. A leader that began while the broker was away may know of no topic, and
hands out no partition until it next asks."""
_CLOSE_SECONDS = 3
_DENIED = (
    ClusterAuthorizationFailedError,
    GroupAuthorizationFailedError,
    TopicAuthorizationFailedError,
    TransactionalIdAuthorizationFailed,
)

# aiokafka logs each failed try, with the broker's words. `_connect` names the cause once.
_starting = ContextVar("starting", default=False)
logging.getLogger("aiokafka").addFilter(
    lambda record: not (_starting.get() and record.funcName == "bootstrap")
)
# It would say so at each connection to a run's own broker.
logging.getLogger("aiokafka.conn").addFilter(lambda record: "in the clear" not in str(record.msg))


class Unreachable(RollstreamError):
    """No broker has answered, not even with a refusal."""


@dataclass(frozen=True)
class Cluster:
    bootstrap: str
    timeout: float = 15
    security: Security = field(default_factory=Security)
    answered: bool = False

    @classmethod
    def of(cls, settings: KafkaSettings, bootstrap: str, run_folder: Path | None = None) -> Self:
        """A run's own broker with its generated login, or any other with the settings' security."""
        if password := find_password(bootstrap, run_folder):
            return cls(bootstrap, settings.timeout, Security.generated(password))
        security = Security.of(settings) if settings.bootstrap else Security()
        return cls(bootstrap, settings.timeout, security)

    def patient(self) -> Self:
        """A copy that waits out an outage, for a cluster that has answered once."""
        return replace(self, timeout=max(self.timeout, OUTAGE_SECONDS), answered=True)

    def producer(self, **options: Any) -> AbstractAsyncContextManager[AIOKafkaProducer]:
        # The default batch of 16 kB would hold one trajectory a request.
        options |= {"enable_idempotence": True, "max_batch_size": 900_000}
        return self._client(AIOKafkaProducer, options)

    def consumer(self, **options: Any) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
        defaults = {
            "enable_auto_commit": False,
            "isolation_level": "read_committed",
            # The default skips ahead silently when records have been deleted.
            "auto_offset_reset": "none",
        }
        return self._client(AIOKafkaConsumer, defaults | options)

    @asynccontextmanager
    async def admin(self) -> AsyncIterator[AIOKafkaAdminClient]:
        async with self._client(AIOKafkaAdminClient, {}) as admin:
            if self.security.mechanism:
                _repeat_after_hang_up(admin._client)
            yield admin

    @asynccontextmanager
    async def bounded(self, doing: str) -> AsyncIterator[None]:
        """Rides out a short outage, and names the broker when it lasts or Kafka refuses."""
        try:
            async with timeout_while_running(max(self.timeout, OUTAGE_SECONDS)):
                yield
        except (TimeoutError, KafkaError) as error:
            cause = str(error) or "no answer"
            if self.security.is_configured and not isinstance(error, _DENIED):
                cause = await find_refusal(self.bootstrap, self.security) or cause
            raise RollstreamError(f"cannot {doing} on {self.bootstrap}: {cause}") from error

    @asynccontextmanager
    async def _client(self, kind: type, options: dict[str, Any]) -> AsyncIterator[Any]:
        try:
            client = await self._connect(kind, options)
            try:
                yield client
            finally:
                await _close(client)
        except _DENIED as error:
            raise InputError(
                f"Kafka at {self.bootstrap} denies access to {_denied_resource(error, options)}: "
                "`rollstream check` lists the rights that a run needs"
            ) from None

    async def _connect(self, kind: type, options: dict[str, Any]) -> Any:
        settings = {"bootstrap_servers": self.bootstrap.split(","), **self.security.options()}
        refusal = None
        # aiokafka takes a rejected token for an accepted one, and starts a client that is useless.
        ask_first = self.security.tokens is not None
        try:
            async with asyncio.timeout(self.timeout):
                while True:
                    if ask_first:
                        refusal = await find_refusal(self.bootstrap, self.security)
                    if refusal is None:
                        client = kind(**settings, **options)
                        if await _start(client):
                            return client
                    elif not (self.answered and self.security.is_configured):
                        raise InputError(refusal)
                    ask_first = True
                    await asyncio.sleep(1 if refusal else 0.1)
        except TimeoutError:
            if refusal:
                raise RollstreamError(refusal) from None
            raise Unreachable(
                f"no Kafka broker answered at {self.bootstrap} within {self.timeout:g} s"
            ) from None


def _denied_resource(error: KafkaError, options: dict[str, Any]) -> str:
    if isinstance(error, TransactionalIdAuthorizationFailed):
        return f"the transactional id {options.get('transactional_id')}"
    if isinstance(error, GroupAuthorizationFailedError):
        return f"the group {options.get('group_id')}"
    if isinstance(error, TopicAuthorizationFailedError):
        return f"the topic {error.args[0]}" if error.args else "a topic"
    return "the cluster"


def request_type(key: int, version: int, fields: Schema, answer: Schema) -> Callable[..., Any]:
    """A request of Kafka's protocol that aiokafka lacks. Call it with the values of `fields`."""
    api = {"API_KEY": key, "API_VERSION": version}
    response = type("Response", (Response,), api | {"SCHEMA": answer})
    struct = type("Struct", (RequestStruct,), api | {"SCHEMA": fields, "RESPONSE_TYPE": response})

    class Builder(Request[struct]):  # type: ignore[misc]
        API_KEY = key

        def __init__(self, *values: object) -> None:
            self._values = values

        def build(self, kind: Callable[..., Any]) -> Any:
            return kind(*self._values)

    return Builder


def _repeat_after_hang_up(client: Any) -> None:
    """Makes an admin client repeat a request when the broker hangs up to end a SASL session."""
    send = client.send

    async def send_again(*arguments: Any, **options: Any) -> Any:
        try:
            return await send(*arguments, **options)
        except KafkaConnectionError:
            return await send(*arguments, **options)

    client.send = send_again


async def _start(client: Any) -> bool:
    before = _starting.set(True)
    try:
        await client.start()
    except BaseException as error:
        await _close(client)
        if isinstance(error, _DENIED) or not isinstance(error, KafkaError | OSError):
            raise
        return False
    finally:
        _starting.reset(before)
    return True


async def _close(client: Any) -> None:
    close = client.close if isinstance(client, AIOKafkaAdminClient) else client.stop
    # In a task of its own: without its broker, a client may hang or raise CancelledError.
    closing = asyncio.create_task(close())
    await asyncio.wait([closing], timeout=_CLOSE_SECONDS)
    closing.cancel()
