"""Reaching a Kafka cluster, within a time limit."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.recipe_kafka import KafkaSettings

OUTAGE_SECONDS = 120
SESSION_SECONDS = 10
_CLOSE_SECONDS = 3


@dataclass(frozen=True)
class Cluster:
    bootstrap: str
    timeout: float = 15

    @classmethod
    def of(cls, settings: KafkaSettings, bootstrap: str) -> Self:
        return cls(bootstrap, settings.timeout)

    def patient(self) -> Self:
        """For a cluster that has answered once: from then on, silence is an outage to ride out."""
        return replace(self, timeout=max(self.timeout, OUTAGE_SECONDS))

    @asynccontextmanager
    async def producer(self, **options: Any) -> AsyncIterator[AIOKafkaProducer]:
        # The default batch of 16 kB would hold one trajectory a request.
        options |= {"enable_idempotence": True, "max_batch_size": 900_000}
        async with self._client(AIOKafkaProducer, "stop", options) as producer:
            yield producer

    @asynccontextmanager
    async def consumer(self, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
        defaults = {
            "enable_auto_commit": False,
            "isolation_level": "read_committed",
            # The default skips ahead silently when records have been deleted.
            "auto_offset_reset": "none",
        }
        async with self._client(AIOKafkaConsumer, "stop", defaults | options) as consumer:
            yield consumer

    @asynccontextmanager
    async def admin(self) -> AsyncIterator[AIOKafkaAdminClient]:
        async with self._client(AIOKafkaAdminClient, "close", {}) as admin:
            yield admin

    @asynccontextmanager
    async def bounded(self, doing: str) -> AsyncIterator[None]:
        """Rides out a short outage, and names the broker when it lasts or Kafka refuses."""
        try:
            async with asyncio.timeout(max(self.timeout, OUTAGE_SECONDS)):
                yield
        except (TimeoutError, KafkaError) as error:
            cause = str(error) or "no answer"
            raise RollstreamError(f"cannot {doing} on {self.bootstrap}: {cause}") from error

    @asynccontextmanager
    async def _client(
        self, kind: Callable[..., Any], stop: str, options: dict[str, Any]
    ) -> AsyncIterator[Any]:
        async def close(client: Any) -> None:
            # In a task of its own: without its broker, a client may hang or raise CancelledError.
            closing = asyncio.create_task(getattr(client, stop)())
            await asyncio.wait([closing], timeout=_CLOSE_SECONDS)
            closing.cancel()

        client = None
        try:
            try:
                async with asyncio.timeout(self.timeout):
                    while True:
                        client = kind(bootstrap_servers=self.bootstrap.split(","), **options)
                        with suppress(KafkaError, OSError):
                            await client.start()
                            break
                        await close(client)
                        await asyncio.sleep(0.1)
            except TimeoutError:
                raise RollstreamError(
                    f"no Kafka broker answered at {self.bootstrap} within {self.timeout:g} s"
                ) from None
            yield client
        finally:
            if client is not None:
                await close(client)
