"""Sends the policy's replies to a request, whole or as a stream."""

import asyncio
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from aiohttp import web

from rollstream.producers.gateway.chat_request import ChatReply
from rollstream.producers.gateway.delivery import attempt_of, delivering
from rollstream.producers.gateway.dialects.interface import Dialect, Event
from rollstream.producers.gateway.errors import as_api_error
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.notices import notice_headers
from rollstream.producers.gateway.sampler import OnPieces, Sampler
from rollstream.producers.gateway.transport import DESK, STREAM_HEADERS, encode_event, json_response
from rollstream.producers.recorder.prompts import Prompt
from rollstream.schemas.errors import InputError
from rollstream.text.reply_parser import Piece


class Responder:
    def __init__(
        self, dialect: Dialect, request: web.Request, prompts: Sequence[tuple[Exchange, Prompt]]
    ) -> None:
        """Only a request to Completions has several prompts."""
        self._request, self._desk = request, request.app[DESK]
        self._exchanges = [exchange for exchange, _ in prompts]
        self._ask = self._exchanges[0].ask
        self._samplers = []
        id = dialect.id_prefix + secrets.token_hex(16)
        for number, (exchange, prompt) in enumerate(prompts):
            own = f"{id}-{number}" if number else id
            self._samplers.append(Sampler(self._desk, exchange, prompt, own))
            exchange.attempt = attempt_of(self._desk, exchange, prompt, own, request.headers)
        self._writer = dialect.writer(self._ask, id, sum(len(each.tokens) for _, each in prompts))

    async def send(self) -> web.StreamResponse:
        return await (self._stream() if self._ask.stream else self._whole())

    async def _whole(self) -> web.StreamResponse:
        with self._delivering():
            body = self._writer.whole(await self._replies(lambda *_: None))
            response = json_response(body, headers=notice_headers(self._request, self._ask))
        with suppress(ConnectionError), self._delivering():
            await response.prepare(self._request)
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
                response.headers.update(notice_headers(self._request, self._ask))
                await response.prepare(self._request)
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
            on_pieces(prompt * self._ask.n + choice, pieces)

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
                stack.enter_context(delivering(self._desk, exchange))
            yield
