"""The routes that answer in a dialect: from the policy, or through the provider."""

import asyncio
import random
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from aiohttp import web
from pydantic import ValidationError

from rollstream.producers.gateway.agent_roles import take_role
from rollstream.producers.gateway.call_limit import admit_call
from rollstream.producers.gateway.delivery import attempt_of, delivering
from rollstream.producers.gateway.desk import Desk
from rollstream.producers.gateway.dialects import messages, responses
from rollstream.producers.gateway.dialects.interface import Dialect, Event, Json, Writer
from rollstream.producers.gateway.dialects.item_references import has_references, resolve_references
from rollstream.producers.gateway.errors import ApiError, as_api_error, invalid_field
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.forwarding import forward
from rollstream.producers.gateway.images import settle_images
from rollstream.producers.gateway.notices import notice_headers
from rollstream.producers.gateway.placement import stored_reply
from rollstream.producers.gateway.sampler import Sampler
from rollstream.producers.gateway.transport import (
    DESK,
    STREAM_HEADERS,
    encode_event,
    identity_of,
    json_body,
    json_response,
)
from rollstream.producers.recorder.prompts import Prompt, PromptTooLong, require_room
from rollstream.schemas.errors import InputError
from rollstream.text.reply_parser import Piece

_ID_HEADERS = ("x-conversation-id", "x-session-id", "x-claude-code-session-id")
_MAX_ID = 256


async def complete(dialect: Dialect, request: web.Request) -> web.StreamResponse:
    desk = request.app[DESK]
    body, exchange = await _begin(dialect, request)
    ask = exchange.ask
    await admit_call(desk, exchange.session, request.headers)
    if (prompt := await _prompt_for_the_policy(desk, dialect, exchange)) is None:
        return await forward(dialect, request, body, exchange)

    id = dialect.id_prefix + secrets.token_hex(16)
    sampler = Sampler(desk, exchange, prompt, id)
    writer = dialect.writer(ask, id, len(prompt.tokens))
    exchange.attempt = attempt_of(desk, exchange, prompt, id, request.headers)
    if ask.stream:
        return await _stream(request, exchange, sampler, writer)
    with delivering(desk, exchange):
        replies = await sampler.replies()
        response = json_response(writer.whole(replies), headers=notice_headers(request, ask))
    with suppress(ConnectionError), delivering(desk, exchange):
        await response.prepare(request)
        await response.write_eof()
    return response


async def count_tokens(request: web.Request) -> web.Response:
    _, exchange = await _begin(messages.DIALECT, request)
    if refusal := next((e for e in exchange.ask.refusals if e.param != messages.PREFILL), None):
        raise refusal
    return json_response({"input_tokens": len((await exchange.prompt()).tokens)})


async def list_models(request: web.Request) -> web.Response:
    """In OpenAI's and Anthropic's shapes at once. Any name in a request means this model."""
    await identity_of(request, needs_log=False)
    desk = request.app[DESK]
    name, context = request.match_info.get("name") or desk.recipe.run.name, desk.context_length
    model = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "rollstream",
        "max_model_len": context,
    }
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    longest_reply = min(desk.recipe.rollout.max_new_tokens, context)
    model |= {"max_input_tokens": context, "max_tokens": longest_reply}
    page = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return json_response(model if "name" in request.match_info else page)


async def _begin(dialect: Dialect, request: web.Request) -> tuple[Json, Exchange]:
    desk = request.app[DESK]
    identity = await identity_of(request, needs_log=False)
    body = await json_body(request)
    fields = _without(desk.settings.ignore, body)
    if refers := dialect is responses.DIALECT and has_references(fields):
        fields = resolve_references(fields, partial(stored_reply, desk.book, identity, body))
    try:
        ask = dialect.read(fields)
    except ValidationError as error:
        raise invalid_field(error) from None
    if named := next(filter(None, map(request.headers.get, _ID_HEADERS)), None):
        if len(named) > _MAX_ID or not named.isprintable():
            raise ApiError(400, f"a conversation's id is up to {_MAX_ID} printable characters")
        ask.name = ask.name or named
    ask.role, body = take_role(body, request.headers)
    ask.size, ask.names_stored_items = len(await request.read()), refers
    if ask.noted_images:
        await asyncio.to_thread(settle_images, ask, desk.chat.vision)
    else:
        settle_images(ask, desk.chat.vision)
    return body, await Exchange.begin(desk, identity, ask)


def _without(ignored: list[str], body: Json) -> Json:
    """`gateway.ignore` names parameters, and types of tools."""
    kept = {name: value for name, value in body.items() if name not in ignored}
    if isinstance(tools := kept.get("tools"), list):
        kept["tools"] = [t for t in tools if not (isinstance(t, dict) and t.get("type") in ignored)]
    return kept


async def _prompt_for_the_policy(desk: Desk, dialect: Dialect, exchange: Exchange) -> Prompt | None:
    """None if the provider answers: by the conversation's lot, or since the policy cannot."""
    provider, forwarded = desk.settings.forward, exchange.was_forwarded
    if provider and (random.random() >= provider.policy_share if forwarded is None else forwarded):
        return None
    if provider and exchange.ask.hosted_tools:
        return None
    try:
        if exchange.ask.refusals:
            raise exchange.ask.refusals[0]
        prompt = await exchange.prompt()
        context = desk.context_length
        require_room(prompt, min(context, exchange.ask.max_total_tokens or context))
    except InputError as error:
        if provider:
            return None
        raise _too_long(dialect, error) if isinstance(error, PromptTooLong) else error from None
    return prompt


def _too_long(dialect: Dialect, error: PromptTooLong) -> ApiError:
    """In the words by which each API's clients know to compact their history."""
    tokens, context = error.tokens, error.context_length
    message = (
        f"This model's maximum context length is {context} tokens, with the reply. "
        f"Your messages resulted in {tokens} tokens."
    )
    if dialect is messages.DIALECT:
        message = f"prompt is too long: {tokens} tokens > {context} maximum, with the reply"
    return ApiError(400, message, code="context_length_exceeded", param="messages")


async def _stream(
    request: web.Request, exchange: Exchange, sampler: Sampler, writer: Writer
) -> web.StreamResponse:
    """The headers wait for the first token, so that a refusal still has its own status."""
    sampled: asyncio.Queue[tuple[int, list[Piece]] | None] = asyncio.Queue()
    sampling = asyncio.create_task(sampler.replies(lambda *new: sampled.put_nowait(new)))
    sampling.add_done_callback(lambda _: sampled.put_nowait(None))
    response = web.StreamResponse(headers=STREAM_HEADERS)

    async def send(events: Iterable[Event]) -> None:
        if data := b"".join(map(encode_event, events)):
            await response.write(data)

    try:
        with delivering(request.app[DESK], exchange):
            if (new := await sampled.get()) is None:
                sampling.result()
            response.headers.update(notice_headers(request, exchange.ask))
            await response.prepare(request)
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
