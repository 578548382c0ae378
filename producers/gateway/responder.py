"""Sends the policy's replies to the client, and tells the log if they did not arrive."""

import asyncio
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from aiohttp import web

from rollstream.producers.gateway.chat_request import ChatReply
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.dialects.interface import Dialect, Event
from rollstream.producers.gateway.errors import LogDown, as_api_error
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.sampler import OnPieces, Sampler
from rollstream.producers.gateway.transport import (
    GATEWAY,
    STREAM_HEADERS,
    count_in,
    encode_event,
    json_response,
    notice_headers,
)
from rollstream.producers.recorder.prompts import Prompt, text_digest
from rollstream.schemas.conversations import IDEMPOTENCY_HEADER, RETRY_HEADER, Attempt
from rollstream.schemas.errors import InputError
from rollstream.text.reply_parser import Piece


class Responder:
    def __init__(
        self,
        dialect: Dialect,
        http_request: web.Request,
        prompts: Sequence[tuple[Exchange, Prompt]],
    ) -> None:
        """Only a request to Completions has several prompts."""
        self._http_request, self._gateway = http_request, http_request.app[GATEWAY]
        self._exchanges = [exchange for exchange, _ in prompts]
        self._request = self._exchanges[0].request
        self._samplers = []
        id = dialect.id_prefix + secrets.token_hex(16)
        for number, (exchange, prompt) in enumerate(prompts):
            own = f"{id}-{number}" if number else id
            self._samplers.append(Sampler(self._gateway, exchange, prompt, own))
            exchange.attempt = attempt_of(
                self._gateway, exchange, prompt, own, http_request.headers
            )
        self._writer = dialect.writer(
            self._request, id, sum(len(each.tokens) for _, each in prompts)
        )

    async def send(self) -> web.StreamResponse:
        return await (self._stream() if self._request.stream else self._whole())

    async def _whole(self) -> web.StreamResponse:
        with self._delivering():
            body = self._writer.whole(await self._replies(lambda *_: None))
            response = json_response(
                body, headers=notice_headers(self._http_request, self._request)
            )
        with suppress(ConnectionError), self._delivering():
            await response.prepare(self._http_request)
            await response.write_eof()
        return response

    async def _stream(self) -> web.StreamResponse:
        """The headers wait for the first token, so that a refusal still has its own status."""
        sampled: asyncio.Queue[tuple[int, list[Piece]] | None] = asyncio.Queue()
        sampling = asyncio.create_task(self._replies(lambda *new: sampled.put_nowait(new)))
        sampling.add_done_callback(lambda _: sampled.put_nowait(None))
        writer, response = self._writer, web.StreamResponse(headers=STREAM_HEADERS)

        async def send(events: Iterable[Event]) -> None:
            if data := b"".join(map(encode_event, events)):
                await response.write(data)

        try:
            with self._delivering():
                if (new := await sampled.get()) is None:
                    sampling.result()
                response.headers.update(notice_headers(self._http_request, self._request))
                await response.prepare(self._http_request)
                await send(writer.opening())
                while new is not None:
                    await send(event for piece in new[1] for event in writer.piece(new[0], piece))
                    new = await sampled.get()
                await send(writer.closing(sampling.result()))
        except InputError as error:
            if not response.prepared:
                raise
            with suppress(ConnectionError):
                await send([writer.failure(as_api_error(error))])
        except ConnectionError:
            pass  # the sampler records the drop as it is cancelled
        finally:
            sampling.cancel()
        return response

    async def _replies(self, on_pieces: OnPieces) -> list[ChatReply]:
        """Choices are numbered on from prompt to prompt."""
        if len(self._samplers) == 1:
            return await self._samplers[0].replies(on_pieces)

        def numbered(prompt: int, choice: int, pieces: list[Piece]) -> None:
            on_pieces(prompt * self._request.n + choice, pieces)

        tasks = [
            asyncio.create_task(sampler.replies(partial(numbered, number)))
            for number, sampler in enumerate(self._samplers)
        ]
        try:
            return [reply for replies in await asyncio.gather(*tasks) for reply in replies]
        finally:
            for task in tasks:
                task.cancel()

    @contextmanager
    def _delivering(self) -> Iterator[None]:
        with ExitStack() as stack:
            for exchange in self._exchanges:
                stack.enter_context(delivering(self._gateway, exchange))
            yield


def attempt_of(
    gateway: GatewayContext, exchange: Exchange, prompt: Prompt, id: str, headers: Mapping[str, str]
) -> Attempt:
    """Streaming and the length are no part of a request: clients change both when they retry."""
    request, key = exchange.request, headers.get(IDEMPOTENCY_HEADER)
    settings = (
        request.role,
        request.n,
        request.seed,
        request.temperature,
        request.schema,
        request.tool_choice,
        request.stop,
    )
    return Attempt(
        id=id,
        request=text_digest(ascii((key, settings)) + prompt.text),
        began=exchange.began,
        retries=count_in(headers, RETRY_HEADER),
        keyed=bool(key),
        gateway_began=gateway.began,
    )


@contextmanager
def delivering(gateway: GatewayContext, exchange: Exchange) -> Iterator[None]:
    """Encloses all up to the reply's last byte. If that fails, the log is told."""
    try:
        yield
    except BaseException:
        gateway.in_background(_mark_failed(gateway, exchange))
        raise


async def _mark_failed(gateway: GatewayContext, exchange: Exchange) -> None:
    if exchange.recording:
        await asyncio.wait([exchange.recording])
    with suppress(LogDown):
        await gateway.turn_log.sync()
        if conversation := exchange.conversation:
            await gateway.finalizer.mark(conversation, "undelivered", attempt=exchange.attempt)
