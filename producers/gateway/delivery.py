"""What the log learns about a request, to tell a lost reply from a deliberate repeat."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.errors import LogDown
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.transport import count_in
from rollstream.producers.recorder.prompts import Prompt, text_digest
from rollstream.schemas.conversations import IDEMPOTENCY_HEADER, RETRY_HEADER, Attempt


def attempt_of(
    desk: GatewayContext, exchange: Exchange, prompt: Prompt, id: str, headers: Mapping[str, str]
) -> Attempt:
    """Streaming and the length are no part of a request: clients change both when they retry."""
    ask, key = exchange.ask, headers.get(IDEMPOTENCY_HEADER)
    settings = (ask.role, ask.n, ask.seed, ask.temperature, ask.schema, ask.tool_choice, ask.stop)
    return Attempt(
        id=id,
        request=text_digest(ascii((key, settings)) + prompt.text),
        began=exchange.began,
        retries=count_in(headers, RETRY_HEADER),
        keyed=bool(key),
        gateway_began=desk.began,
    )


@contextmanager
def delivering(desk: GatewayContext, exchange: Exchange) -> Iterator[None]:
    """Encloses all up to the reply's last byte. If that fails, the log is told."""
    try:
        yield
    except BaseException:
        desk.in_background(_mark_failed(desk, exchange))
        raise


async def _mark_failed(desk: GatewayContext, exchange: Exchange) -> None:
    if exchange.recording:
        await asyncio.wait([exchange.recording])
    with suppress(LogDown):
        await desk.journal.sync()
        if conversation := exchange.conversation:
            await desk.clerk.mark(conversation, "undelivered", attempt=exchange.attempt)
