"""The routes of the model APIs: each reads a request, and has the policy or a provider answer."""

import asyncio
import random
import re
from collections.abc import Mapping
from functools import partial

from aiohttp import web
from pydantic import ValidationError

from rollstream.images.files import MAX_IMAGES, from_data_url, pixels_in, require_room_for
from rollstream.images.markers import EDGE, marker
from rollstream.images.vision import Vision
from rollstream.producers.gateway.chat_request import ChatRequest, Json
from rollstream.producers.gateway.dialects import messages, responses
from rollstream.producers.gateway.dialects.interface import Dialect
from rollstream.producers.gateway.dialects.response_items import (
    has_references,
    referenced_responses,
    resolve_references,
)
from rollstream.producers.gateway.errors import ApiError, invalid_field
from rollstream.producers.gateway.exchange import Exchange, begin_exchanges
from rollstream.producers.gateway.forwarding import forward
from rollstream.producers.gateway.matching import stored_reply
from rollstream.producers.gateway.responder import Responder
from rollstream.producers.gateway.routing import ROUTE
from rollstream.producers.gateway.sessions import admit_call, note_overflow
from rollstream.producers.gateway.transport import GATEWAY, json_body, json_response
from rollstream.producers.recorder.prompts import Prompt, PromptTooLong, require_room
from rollstream.schemas.errors import InputError
from rollstream.schemas.rollouts import ROLE_PATTERN

_ID_HEADERS = ("x-conversation-id", "x-session-id", "x-claude-code-session-id")
_MAX_ID = 256
_ROLE_HEADER, _ROLE_KEY, _ROLE_IN_MODEL = "x-rollstream-role", "rollstream_role", "@role="


async def complete(dialect: Dialect, http_request: web.Request) -> web.StreamResponse:
    body, exchanges = await _begin(dialect, http_request)
    prompts = {}
    for exchange in exchanges:
        await admit_call(exchange.gateway, exchange.session, http_request.headers)
        if (prompt := await _prompt_for_the_policy(dialect, exchange)) is None:
            return await forward(dialect, http_request, body, exchange)
        prompts[exchange] = prompt
    return await Responder(dialect, http_request, prompts).send()


async def count_tokens(http_request: web.Request) -> web.Response:
    _, (exchange,) = await _begin(messages.DIALECT, http_request)
    if refusal := next((e for e in exchange.request.refusals if e.param != messages.PREFILL), None):
        raise refusal
    return json_response({"input_tokens": len((await exchange.prompt()).tokens)})


async def list_models(http_request: web.Request) -> web.Response:
    """Lists the model in OpenAI's and Anthropic's shapes at once. Any name means this one."""
    await ROUTE.get().verify(needs_log=False)
    gateway = http_request.app[GATEWAY]
    name = http_request.match_info.get("name") or gateway.recipe.run.name
    context = gateway.context_length
    longest_reply = min(gateway.recipe.rollout.max_new_tokens, context)
    model = {"id": name, "object": "model", "created": 0, "owned_by": "rollstream"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    model |= {"max_model_len": context, "max_input_tokens": context, "max_tokens": longest_reply}
    page = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return json_response(model if "name" in http_request.match_info else page)


async def _begin(dialect: Dialect, http_request: web.Request) -> tuple[Json, list[Exchange]]:
    gateway, route = http_request.app[GATEWAY], ROUTE.get()
    identity = await route.identity(needs_log=False)
    body = await json_body(http_request)
    fields = _without(gateway.settings.ignore, body)
    if refers := dialect is responses.DIALECT and has_references(fields):
        await route.to_references(
            identity, referenced_responses(fields), body.get("previous_response_id")
        )
        fields = resolve_references(fields, partial(stored_reply, gateway.store, identity, body))
    try:
        request = dialect.read(fields)
    except ValidationError as error:
        raise invalid_field(error) from None
    if named := next(filter(None, map(http_request.headers.get, _ID_HEADERS)), None):
        if len(named) > _MAX_ID or not named.isprintable():
            raise ApiError(400, f"a conversation's id is up to {_MAX_ID} printable characters")
        request.name = request.name or named
    request.role, body = take_role(body, http_request.headers)
    request.size, request.names_stored_items = len(await http_request.read()), refers
    partition = await route.to_conversation(identity, request)
    if request.noted_images:
        await asyncio.to_thread(_resolve_images, request, gateway.chat.vision)
    else:
        _resolve_images(request, gateway.chat.vision)
    exchanges = await begin_exchanges(gateway, identity, request, partition)
    await route.keep(exchanges)
    if await route.to_history(exchanges[0]):
        exchanges = await begin_exchanges(gateway, identity, request, partition)
        await route.keep(exchanges)
    return body, exchanges


def _without(ignored: list[str], body: Json) -> Json:
    """The body without the parameters and the types of tools that `gateway.ignore` names."""
    kept = {name: value for name, value in body.items() if name not in ignored}
    if isinstance(tools := kept.get("tools"), list):
        kept["tools"] = [t for t in tools if not (isinstance(t, dict) and t.get("type") in ignored)]
    return kept


async def _prompt_for_the_policy(dialect: Dialect, exchange: Exchange) -> Prompt | None:
    """The prompt, or None if the provider answers: by lot, or since the policy cannot."""
    gateway, request = exchange.gateway, exchange.request
    provider, forwarded = gateway.settings.forward, exchange.was_forwarded
    if provider and (random.random() >= provider.policy_share if forwarded is None else forwarded):
        return None
    if provider and request.hosted_tools:
        return None
    try:
        if request.refusals:
            raise request.refusals[0]
        prompt = await exchange.prompt()
        context = gateway.context_length
        require_room(prompt, min(context, request.max_total_tokens or context))
    except InputError as error:
        if provider:
            return None
        if not isinstance(error, PromptTooLong):
            raise
        await note_overflow(gateway, exchange.session)
        raise _too_long(dialect, error) from None
    return prompt


def _too_long(dialect: Dialect, error: PromptTooLong) -> ApiError:
    """The refusal, in the words by which each API's clients know to compact their history."""
    tokens, context = error.tokens, error.context_length
    message = (
        f"This model's maximum context length is {context} tokens, with the reply. "
        f"Your messages resulted in {tokens} tokens."
    )
    if dialect is messages.DIALECT:
        message = f"prompt is too long: {tokens} tokens > {context} maximum, with the reply"
    return ApiError(400, message, code="context_length_exceeded", param="messages")


def take_role(body: Json, headers: Mapping[str, str]) -> tuple[str | None, Json]:
    """Returns the role, and the body without it, as a provider can take it."""
    named, body = {_ROLE_HEADER: headers.get(_ROLE_HEADER)}, dict(body)
    if isinstance(metadata := body.get("metadata"), dict) and _ROLE_KEY in metadata:
        body["metadata"] = rest = dict(metadata)
        named[f"metadata.{_ROLE_KEY}"] = rest.pop(_ROLE_KEY)
        if not rest:
            del body["metadata"]
    if isinstance(model := body.get("model"), str) and _ROLE_IN_MODEL in model:
        body["model"], _, named["model"] = model.partition(_ROLE_IN_MODEL)
    roles = {place: _checked_role(role, place) for place, role in named.items() if role is not None}
    if len(set(roles.values())) > 1:
        both = " and ".join(f"{role!r} in {place}" for place, role in roles.items())
        raise ApiError(400, f"a call has one role, and this one names {both}", code="invalid_role")
    return next(iter(roles.values()), None), body


def _checked_role(role: object, place: str) -> str:
    if not isinstance(role, str) or not re.fullmatch(ROLE_PATTERN, role):
        problem = "a role's name is 1 to 64 ASCII letters, digits or _, with . or - after the first"
    elif role == "reward":
        problem = "in a map of rewards that name means the total"
    else:
        return role
    message = f"{place}: {role!r:.80} cannot be a role: {problem}"
    raise ApiError(400, message, code="invalid_role", param=place)


def _resolve_images(request: ChatRequest, vision: Vision | None) -> None:
    """Decodes the images, which blocks. Afterwards only those have markers in the text."""
    if vision is None and not request.noted_images:
        return
    texts, pixels = {}, 0
    for number, (key, noted) in enumerate(request.noted_images.items()):
        if vision is None:
            texts[key] = request.refuse_part(noted.param, noted.kind)
            continue
        try:
            if number >= MAX_IMAGES:
                raise InputError(f"a request holds at most {MAX_IMAGES:,} images")
            require_room_for(pixels := pixels + pixels_in(data := from_data_url(noted.url)))
            request.images[digest := vision.admit(data)] = data
            texts[key] = marker(digest)
        except InputError as error:
            request.refuse(noted.param, str(error))
            texts[key] = f"[{noted.kind}]"
    for message in request.messages:
        pieces = message["content"].split(EDGE)
        message["content"] = "".join(texts.get(piece, piece) for piece in pieces)
