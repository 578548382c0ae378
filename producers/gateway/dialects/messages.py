"""Anthropic's Messages."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from rollstream.producers.gateway.chat_request import ChatReply, ChatRequest, Json
from rollstream.producers.gateway.dialects.builtin_tools import ANTHROPIC_TOOLS
from rollstream.producers.gateway.dialects.interface import (
    BlockWriter,
    ContentBlock,
    Dialect,
    Event,
)
from rollstream.producers.gateway.dialects.reading import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Shape,
    StopStrings,
    Tokens,
    joined,
)
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.base import Id
from rollstream.schemas.conversations import Message
from rollstream.text.reply_parser import Piece, Reasoning
from rollstream.text.tool_calls import ToolCall, parse_arguments, spell_arguments, tool_call

PREFILL = "messages.-1"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# Clients discard a thinking block without a signature. Nothing checks it.
_SIGNATURE = "unsigned"


class _Block(Shape):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    tool_name: str = ""
    source: Any = None
    tool: Json | None = None
    content: "str | list[_Block] | Json | None" = None


class _Message(Shape):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Block]

    @property
    def blocks(self) -> list[_Block]:
        given = self.content
        return [_Block(type="text", text=given)] if isinstance(given, str) else given


class _Tool(Shape):
    type: str | None = None
    name: Id | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Shape):
    type: str
    budget_tokens: int | None = None


class _Format(Shape):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _Output(Shape):
    format: _Format | None = None
    effort: str | None = None


class _Metadata(Shape):
    user_id: Annotated[str, Field(max_length=1024)] | None = None


class _MessagesBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[_Block] | None = None
    max_tokens: Tokens | None = None
    stop_sequences: StopStrings | None = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None


def _read(fields: Json) -> ChatRequest:
    body = _MessagesBody.model_validate(fields)
    request = body.begin_request()
    request.max_tokens, request.stop = body.max_tokens, body.stop_sequences or []
    request.user = _Metadata.model_validate(body.metadata or {}).user_id or None
    _read_tools(request, body)
    output = body.output_config or _Output()
    if form := output.format or body.output_format:
        request.schema = form.schema_
    if body.thinking:
        request.set_thinking(body.thinking.type != "disabled")
    if output.effort or (body.thinking and body.thinking.budget_tokens):
        request.notice("thinking is on or off here: effort and budget_tokens have no effect")
    messages = [{"role": "system", "content": _text(request, body.system)}]
    for given in _with_replies_joined(body.messages):
        messages += _messages(request, given)
    request.set_messages(messages)
    if request.messages[-1]["role"] == "assistant":
        request.take_prefill(PREFILL)
    return request


def _with_replies_joined(messages: list[_Message]) -> Iterator[_Message]:
    """Joins assistant's messages in a row into one turn, such as a prefill and what followed."""
    for role, run in groupby(messages, lambda message: message.role):
        if role == "assistant":
            yield _Message(role=role, content=[block for each in run for block in each.blocks])
        else:
            yield from run


def _read_tools(request: ChatRequest, body: _MessagesBody) -> None:
    for tool in _offered(body):
        builtin = ANTHROPIC_TOOLS.get(re.sub(r"_\d{8}$", "", kind := tool.type or "custom"))
        if kind != "custom" and not builtin:
            request.leave_out_tool(kind)
        elif not tool.name:
            request.refuse("tools", "a tool needs a name")
        else:
            description, schema = builtin or (tool.description, tool.input_schema)
            request.add_tool(tool.name, description, schema, tool.strict)
    choice = body.tool_choice or _ToolChoice(type="auto")
    request.parallel_calls = not choice.disable_parallel_tool_use and choice.type != "tool"
    if choice.type == "none":
        request.tool_choice = "none"
    elif choice.type != "auto":
        request.force_tools([choice.name] if choice.type == "tool" else None)


def _offered(body: _MessagesBody) -> list[_Tool]:
    """The request's tools, after what its messages add and remove."""
    tools, removed = {tool.name or tool.type: tool for tool in body.tools or ()}, set[str | None]()
    for message in body.messages:
        for block in () if isinstance(message.content, str) else message.content:
            if block.type in ("tool_addition", "tool_removal") and (given := block.tool):
                tool = _Tool.model_validate(given.get("definition") or given)
                if "definition" in given:
                    tools[tool.name or tool.type] = tool
                removed.discard(tool.name)
                removed.update([tool.name] if block.type == "tool_removal" else [])
    if len(tools) > MAX_TOOLS:
        raise ApiError(400, f"tools: a request has at most {MAX_TOOLS:,}", param="tools")
    return [tool for name, tool in tools.items() if name not in removed]


def _text(request: ChatRequest, content: str | list[_Block] | Json | None) -> str:
    if isinstance(content, list):
        return joined(_text_of_block(request, block) for block in content)
    if isinstance(content, dict):
        return request.refuse_part("messages", "an object")
    return content or ""


def _text_of_block(request: ChatRequest, block: _Block) -> str:
    if block.type == "tool_reference":
        return block.tool_name
    if block.type != "image" or not isinstance(source := block.source, dict):
        return block.text if block.type == "text" else request.refuse_part("messages", block.type)
    url = f"data:;base64,{source['data']}" if "data" in source else source.get("url")
    return request.note_image("messages", block.type, url)


def _messages(request: ChatRequest, given: _Message) -> Iterator[Message]:
    """Splits a message: tool results come first, each on its own, and then the rest."""
    message: Message = {"role": given.role}
    others, results = [], 0
    for block in given.blocks:
        if block.type == "tool_result":
            results += 1
            result = _text(request, block.content)
            yield {"role": "tool", "content": result, "tool_call_id": block.tool_use_id}
        elif block.type == "tool_use":
            call = tool_call(block.id, block.name, block.input)
            message.setdefault("tool_calls", []).append(call)
        elif block.type == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
        elif block.type.endswith(("_tool_use", "_tool_result")):
            request.notice("what a hosted tool did in the history is not shown to the model")
        elif block.type not in ("redacted_thinking", "tool_addition", "tool_removal"):
            others.append(block)
    if others or not results:
        yield message | {"content": _text(request, others)}


class _MessagesWriter(BlockWriter):
    def __init__(self, request: ChatRequest, id: str, prompt_tokens: int) -> None:
        super().__init__()
        self._head = {"id": id, "type": "message", "role": "assistant", "model": request.model}
        self._prompt_tokens = prompt_tokens

    def opening(self) -> Iterator[Event]:
        unended: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield _event("message_start", message=self._head | unended | {"usage": self._usage(0)})

    def block_start(self, block: ContentBlock) -> Iterator[Event]:
        empty = _content(block)
        empty |= {key: type(empty[key])() for key in empty.keys() & {"input", "signature"}}
        yield _event("content_block_start", index=block.index, content_block=empty)

    def block_delta(self, block: ContentBlock, piece: Piece) -> Iterator[Event]:
        if isinstance(piece, ToolCall):
            delta = {"type": "input_json_delta", "partial_json": spell_arguments(piece.arguments)}
        elif isinstance(piece, Reasoning):
            delta = {"type": "thinking_delta", "thinking": piece.text}
        else:
            delta = {"type": "text_delta", "text": piece.text}
        yield _event("content_block_delta", index=block.index, delta=delta)

    def block_end(self, block: ContentBlock) -> Iterator[Event]:
        if isinstance(block.first, Reasoning):
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield _event("content_block_delta", index=block.index, delta=delta)
        yield _event("content_block_stop", index=block.index)

    def closing(self, replies: list[ChatReply]) -> Iterator[Event]:
        yield from self.end_blocks()
        (reply,) = replies
        yield _event("message_delta", delta=_ending(reply), usage=self._usage(reply.tokens))
        yield _event("message_stop")

    def failure(self, error: ApiError) -> Event:
        return "error", _error(error)

    def whole(self, replies: list[ChatReply]) -> Json:
        self.take_whole(reply := replies[0])
        body = {"content": list(map(_content, self.blocks)), "usage": self._usage(reply.tokens)}
        return self._head | _ending(reply) | body

    def _usage(self, sampled: int) -> Json:
        uncached = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
        return {"input_tokens": self._prompt_tokens, "output_tokens": sampled} | uncached


def _event(kind: str, **fields: object) -> Event:
    return kind, {"type": kind} | fields


def _content(block: ContentBlock) -> Json:
    if isinstance(call := block.first, ToolCall):
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if isinstance(block.first, Reasoning):
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _ending(reply: ChatReply) -> Json:
    reasons = {"length": "max_tokens", "stop_string": "stop_sequence"}
    reason = reasons.get(reply.finish, "tool_use" if reply.calls else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def _error(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _read_answer(response: Json) -> Iterator[tuple[Message, bool]]:
    given = _Message.model_validate({"role": "assistant", "content": response["content"]})
    yield next(_messages(ChatRequest(""), given)), response.get("stop_reason") == "max_tokens"


def _assemble(events: list[Json]) -> Json:
    message: Json = next(each["message"] for each in events if each["type"] == "message_start")
    blocks: dict[int, Json] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for field in event["delta"].keys() & {"text", "thinking", "partial_json"}:
                block[field] = block.get(field, "") + event["delta"][field]
    for block in blocks.values():
        arguments = parse_arguments(block.pop("partial_json", ""))
        if arguments and isinstance(arguments, dict):
            block["input"] = arguments
    ending: Json = next(each["delta"] for each in events if each["type"] == "message_delta")
    return message | ending | {"content": list(blocks.values())}


DIALECT = Dialect(
    path="/messages",
    id_prefix="msg_",
    read=_read,
    writer=_MessagesWriter,
    error=_error,
    read_answer=_read_answer,
    assemble=_assemble,
    is_closing=lambda event: event.get("type") == "message_delta",
)
