"""OpenAI's Responses."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from rollstream.producers.gateway.chat_request import INSTRUCTIONS, ChatReply, ChatRequest, Json
from rollstream.producers.gateway.dialects.interface import (
    BlockWriter,
    ContentBlock,
    Dialect,
    Event,
)
from rollstream.producers.gateway.dialects.openai_common import (
    Format,
    ToolsBody,
    add_tools,
    logprobs_in,
    openai_error,
    read_choice,
)
from rollstream.producers.gateway.dialects.reading import MAX_MESSAGES, Shape, Tokens
from rollstream.producers.gateway.dialects.response_items import (
    RESPONSE_PREFIX,
    ResponseItem,
    as_messages,
    call_item,
    item_id,
)
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.base import Id
from rollstream.schemas.conversations import Message
from rollstream.text.reply_parser import Piece, Reasoning
from rollstream.text.tool_calls import ToolCall

_LOGPROBS = "message.output_text.logprobs"
_ENDINGS = ("response.completed", "response.incomplete")
_ECHOED = (
    *("tools", "tool_choice", "instructions", "metadata", "previous_response_id"),
    *("temperature", "top_p", "top_logprobs", "max_output_tokens", "text"),
)
# For each type of call that is streamed: its field, and the name of its events.
_STREAMED = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class _Text(Shape):
    format: Format | None = None
    verbosity: str | None = None


class _Reasoning(Shape):
    effort: str | None = None


class _Named(Shape):
    id: Id


class _ResponsesBody(ToolsBody):
    input: str | Annotated[list[ResponseItem], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Tokens | None = None
    previous_response_id: Id | None = None
    conversation: Id | _Named | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None


def _read(fields: Json) -> ChatRequest:
    body = _ResponsesBody.model_validate(fields)
    request = body.begin_request()
    included = set(body.include or ())
    body.read_shared(request, body.text.format if body.text else None, _LOGPROBS in included)
    if included - {_LOGPROBS}:
        request.notice("include has no effect here, but for log-probs")
    given = body.input
    items = [ResponseItem(role="user", content=given)] if isinstance(given, str) else given
    for item in items:
        if item.type in ("additional_tools", "tool_search_output"):
            add_tools(request, item.tools or ())
    read_choice(request, body.tool_choice)
    request.max_tokens, request.previous = body.max_output_tokens, body.previous_response_id
    if named := body.conversation:
        request.name, request.resumes = named if isinstance(named, str) else named.id, True
    request.set_effort(body.reasoning.effort if body.reasoning else None)
    if body.text and body.text.verbosity:
        request.notice("verbosity has no effect here")
    if body.truncation == "auto":
        request.notice("truncation has no effect here: a context that is too long is refused")
    defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": request.parallel_calls}
    request.echo = defaults | {key: fields[key] for key in _ECHOED if fields.get(key) is not None}
    system = [{"role": "system", "name": INSTRUCTIONS, "content": body.instructions or ""}]
    request.set_messages(system + as_messages(request, items))
    return request


class _ResponsesWriter(BlockWriter):
    def __init__(self, request: ChatRequest, id: str, prompt_tokens: int) -> None:
        super().__init__()
        self._request, self._id, self._prompt_tokens = request, id, prompt_tokens
        self._item_ids: list[str] = []
        self._counts: Counter[str] = Counter()
        self._head = request.echo | {"id": id, "object": "response", "created_at": int(time.time())}
        self._head |= {"model": request.model, "error": None, "incomplete_details": None}
        self._numbers = itertools.count()

    def opening(self) -> Iterator[Event]:
        response = self._head | {"status": "in_progress", "output": []}
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def block_start(self, block: ContentBlock) -> Iterator[Event]:
        is_call = isinstance(block.first, ToolCall)
        kind = "fc" if is_call else "rs" if isinstance(block.first, Reasoning) else "msg"
        self._item_ids.append(item_id(kind, self._id, self._counts[kind]))
        self._counts[kind] += 1
        item = self._item(block) | {"status": "in_progress"}
        empty: Json = {} if is_call else {"content": []}
        if item["type"] in _STREAMED:
            empty = {_STREAMED[item["type"]][0]: ""}
        yield self._event("output_item.added", output_index=block.index, item=item | empty)
        if not is_call:
            yield self._within(block, "content_part.added", part=item["content"][0])

    def block_delta(self, block: ContentBlock, piece: Piece) -> Iterator[Event]:
        if isinstance(piece, ToolCall):
            if (item := self._item(block))["type"] in _STREAMED:
                field, events = _STREAMED[item["type"]]
                yield self._within(block, f"{events}.delta", delta=item[field])
        else:
            delta = {"delta": piece.text, "logprobs": logprobs_in(piece)}
            yield self._within(block, f"{_kind(block)}.delta", **delta)

    def block_end(self, block: ContentBlock) -> Iterator[Event]:
        item = self._item(block)
        if item["type"] in _STREAMED:
            field, events = _STREAMED[item["type"]]
            yield self._within(block, f"{events}.done", name=item["name"], **{field: item[field]})
        elif not isinstance(block.first, ToolCall):
            done = {"text": block.text, "logprobs": logprobs_in(*block.parts)}
            yield self._within(block, f"{_kind(block)}.done", **done)
            yield self._within(block, "content_part.done", part=item["content"][0])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self, replies: list[ChatReply]) -> Iterator[Event]:
        yield from self.end_blocks()
        response = self._response(replies[0])
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Event:
        details = {"code": "server_error", "message": str(error)}
        response = self._head | {"status": "failed", "output": [], "error": details}
        # The SDK raises on an `error` beside the response.
        return self._event("failed", response=response, **openai_error(error))

    def whole(self, replies: list[ChatReply]) -> Json:
        self.take_whole(replies[0])
        return self._response(replies[0])

    def _response(self, reply: ChatReply) -> Json:
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": self._prompt_tokens + reply.tokens,
        }
        ending: Json = {"status": "completed"}
        if reply.finish == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._head | ending | {"output": list(map(self._item, self.blocks)), "usage": usage}

    def _item(self, block: ContentBlock) -> Json:
        first, id = block.first, self._item_ids[block.index]
        if isinstance(first, ToolCall):
            return {"id": id} | call_item(self._request, first)
        part: Json = {"type": _kind(block), "text": block.text}
        if isinstance(first, Reasoning):
            return {"id": id, "type": "reasoning", "summary": [], "content": [part]}
        if self._request.top_logprobs is not None:
            part["logprobs"] = logprobs_in(*block.parts)
        message = {"role": "assistant", "content": [part | {"annotations": []}]}
        return {"id": id, "type": "message", "status": "completed"} | message

    def _within(self, block: ContentBlock, name: str, /, **fields: object) -> Event:
        place = {"item_id": self._item_ids[block.index], "output_index": block.index}
        part = {} if isinstance(block.first, ToolCall) else {"content_index": 0}
        return self._event(name, **place, **part, **fields)

    def _event(self, name: str, /, **fields: object) -> Event:
        kind = f"response.{name}"
        return kind, {"type": kind, "sequence_number": next(self._numbers)} | fields


def _kind(block: ContentBlock) -> str:
    return "reasoning_text" if isinstance(block.first, Reasoning) else "output_text"


def _read_answer(response: Json) -> Iterator[tuple[Message, bool]]:
    items = [ResponseItem(role="assistant"), *map(ResponseItem.model_validate, response["output"])]
    yield as_messages(ChatRequest(""), items)[0], response.get("status") == "incomplete"


def _assemble(events: list[Json]) -> Json:
    response: Json = next(each["response"] for each in events if each.get("type") in _ENDINGS)
    return response


DIALECT = Dialect(
    path="/responses",
    id_prefix=RESPONSE_PREFIX,
    read=_read,
    writer=_ResponsesWriter,
    error=openai_error,
    read_answer=_read_answer,
    assemble=_assemble,
    is_closing=lambda event: event.get("type") in _ENDINGS,
)
