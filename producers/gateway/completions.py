"""The routes that answer in a dialect: from the policy, or through the provider."""

import asyncio
import random
from functools import partial

from aiohttp import web
from pydantic import ValidationError

from rollstream.producers.gateway.agent_roles import take_role
from rollstream.producers.gateway.answering import Responder
from rollstream.producers.gateway.call_limit import admit_call, note_overflow
from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.dialects import messages, responses
from rollstream.producers.gateway.dialects.interface import Dialect, Json
from rollstream.producers.gateway.dialects.item_references import has_references, resolve_references
from rollstream.producers.gateway.documents import DocumentExchange, one_ask_each
from rollstream.producers.gateway.errors import ApiError, invalid_field
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.forwarding import forward
from rollstream.producers.gateway.images import settle_images
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.gateway.placement import stored_reply
from rollstream.producers.gateway.prefill import PrefilledExchange
from rollstream.producers.gateway.transport import (
    DESK,
    identity_of,
    json_body,
    json_response,
)
from rollstream.producers.recorder.prompts import Prompt, PromptTooLong, require_room
from rollstream.schemas.errors import InputError

_ID_HEADERS = ("x-conversation-id", "x-session-id", "x-claude-code-session-id")
_MAX_ID = 256


async def complete(dialect: Dialect, request: web.Request) -> web.StreamResponse:
    desk = request.app[DESK]
    body, exchanges = await _begin(dialect, request)
    prompts = []
    for exchange in exchanges:
        await admit_call(desk, exchange.session, request.headers)
        if (prompt := await _prompt_for_the_policy(desk, dialect, exchange)) is None:
            return await forward(dialect, request, body, exchange)
        prompts.append((exchange, prompt))
    return await Responder(dialect, request, prompts).send()


async def count_tokens(request: web.Request) -> web.Response:
    _, (exchange,) = await _begin(messages.DIALECT, request)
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


async def _begin(dialect: Dialect, request: web.Request) -> tuple[Json, list[Exchange]]:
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
    return body, await _exchanges(desk, identity, ask)


async def _exchanges(desk: GatewayContext, identity: Identity, ask: ChatRequest) -> list[Exchange]:
    if not ask.documents:
        kind = PrefilledExchange if ask.prefilled else Exchange
        return [await kind.begin(desk, identity, ask)]
    if desk.settings.forward and len(ask.documents) > 1:
        raise ApiError(400, "prompt: with gateway.forward, a request has one", param="prompt")
    asks = await asyncio.to_thread(one_ask_each, ask, desk.chat)
    return [await DocumentExchange.begin(desk, identity, each) for each in asks]


def _without(ignored: list[str], body: Json) -> Json:
    """`gateway.ignore` names parameters, and types of tools."""
    kept = {name: value for name, value in body.items() if name not in ignored}
    if isinstance(tools := kept.get("tools"), list):
        kept["tools"] = [t for t in tools if not (isinstance(t, dict) and t.get("type") in ignored)]
    return kept


async def _prompt_for_the_policy(
    desk: GatewayContext, dialect: Dialect, exchange: Exchange
) -> Prompt | None:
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
        if not isinstance(error, PromptTooLong):
            raise
        await note_overflow(desk, exchange.session)
        raise _too_long(dialect, error) from None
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
