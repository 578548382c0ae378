"""Sends the policy's replies to the client, and tells the log if they did not arrive."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter

from aiohttp import web

from rollstream.concurrency import gather_or_cancel
from rollstream.producers.gateway.chat_request import ChatReply
from rollstream.producers.gateway.dialects.interface import Dialect, Event
from rollstream.producers.gateway.errors import as_api_error
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.placement import new_id_in
from rollstream.producers.gateway.sampler import OnPieces, Sampler
from rollstream.producers.gateway.transport import (
    GATEWAY,
    STREAM_HEADERS,
    count_in,
    encode_event,
    json_response,
)
from rollstream.producers.recorder.prompts import Prompt, text_digest
from rollstream.schemas.conversations import IDEMPOTENCY_HEADER, RETRY_HEADER, Attempt
from rollstream.schemas.errors import InputError, one_line
from rollstream.text.reply_parser import Piece

_MAX_HEADER = 2000
# Not streaming or the length: clients change both when they retry.
_SAME_IN_A_RETRY = attrgetter("role", "n", "seed", "temperature", "schema", "tool_choice", "stop")


class Responder:
    """Answers one request from the policy, whole or as a stream."""

    def __init__(
        self, dialect: Dialect, http_request: web.Request, prompts: dict[Exchange, Prompt]
    ) -> None:
        """Only a request to Completions has several prompts."""
        self._http_request, self._gateway = http_request, http_request.app[GATEWAY]
        self._exchanges = list(prompts)
        self._request = self._exchanges[0].request
        self._samplers = []
        count = self._gateway.turn_log.partitions
        id = dialect.id_prefix + new_id_in(self._exchanges[0].partition, count)
        for number, (exchange, prompt) in enumerate(prompts.items()):
            own = f"{id}-{number}" if number else id
            self._samplers.append(Sampler(exchange, prompt, own))
            exchange.attempt = self._attempt(exchange, prompt, own)
        prompt_tokens = sum(len(each.tokens) for each in prompts.values())
        self._writer = dialect.writer(self._request, id, prompt_tokens)

    async def send(self) -> web.StreamResponse:
        return await (self._stream() if self._request.stream else self._whole())

    async def _whole(self) -> web.StreamResponse:
        with self._delivering():
            response = json_response(self._writer.whole(await self._replies(lambda *_: None)))
            self._add_notices(response)
        with suppress(ConnectionError), self._delivering():
            await response.prepare(self._http_request)
            await response.write_eof()
        return response

    async def _stream(self) -> web.StreamResponse:
        """Streams. The headers wait for the first token, so that a refusal has its own status."""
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
                self._add_notices(response)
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
        """Samples all choices, which are numbered on from prompt to prompt."""
        if len(self._samplers) == 1:
            return await self._samplers[0].replies(on_pieces)

        def numbered(prompt: int, choice: int, pieces: list[Piece]) -> None:
            on_pieces(prompt * self._request.n + choice, pieces)

        each = (one.replies(partial(numbered, n)) for n, one in enumerate(self._samplers))
        return [reply for replies in await gather_or_cancel(each) for reply in replies]

    def _add_notices(self, response: web.StreamResponse) -> None:
        """Puts the request's notices in a header, and announces each once for the run."""
        notices, hints = self._request.notices, self._request.hints
        for notice in notices:
            self._gateway.announce(notice)
        for hint in hints:
            self._gateway.announce_hint(hint)
        if text := "; ".join([*notices, *hints]).encode("unicode_escape").decode():
            response.headers["x-rollstream-notice"] = one_line(text, _MAX_HEADER)

    def _attempt(self, exchange: Exchange, prompt: Prompt, id: str) -> Attempt:
        """Describes the call for the log, which tells a retry from a deliberate repeat by it."""
        headers = self._http_request.headers
        key = headers.get(IDEMPOTENCY_HEADER)
        return Attempt(
            id=id,
            request=text_digest(ascii((key, _SAME_IN_A_RETRY(exchange.request))) + prompt.text),
            began=exchange.began,
            retries=count_in(headers, RETRY_HEADER),
            keyed=bool(key),
            gateway_began=self._gateway.began,
        )

    @contextmanager
    def _delivering(self) -> Iterator[None]:
        """Encloses all up to the reply's last byte. If that fails, the log is told."""
        try:
            yield
        except BaseException:
            for exchange in self._exchanges:
                self._gateway.in_background(exchange.mark_undelivered())
            raise
