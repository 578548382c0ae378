"""OpenAI's Chat Completions."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from rollstream.producers.gateway.chat_request import ChatReply, ChatRequest, Json
from rollstream.producers.gateway.dialects.interface import Dialect, Event
from rollstream.producers.gateway.dialects.openai_common import (
    ChoicesBody,
    ChoicesWriter,
    ContentPart,
    Format,
    ToolsBody,
    assemble_choices,
    custom_input,
    ends_a_choice,
    logprobs_in,
    openai_error,
    read_choice,
    text_of,
)
from rollstream.producers.gateway.dialects.reading import MAX_MESSAGES, Shape
from rollstream.schemas.conversations import Message
from rollstream.text.reply_parser import Piece, Reasoning
from rollstream.text.reply_reader import as_message
from rollstream.text.tool_calls import ToolCall, parse_arguments, spell_arguments, tool_call


class _Called(Shape):
    name: str
    arguments: str | Json | None = None


class _CustomCall(Shape):
    name: str
    input: str = ""


class _ToolCall(Shape):
    id: str = ""
    function: _Called | None = None
    custom: _CustomCall | None = None


class _ChatMessage(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None
    partial: bool | None = None


class _ChatBody(ChoicesBody, ToolsBody):
    messages: Annotated[list[_ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    response_format: Format | None = None
    reasoning_effort: str | None = None
    modalities: list[str] | None = None


def _read(fields: Json) -> ChatRequest:
    body = _ChatBody.model_validate(fields)
    request = body.begin_request()
    body.read_shared(request, body.response_format, bool(body.logprobs))
    read_choice(request, body.tool_choice)
    request.set_effort(body.reasoning_effort)
    if set(body.modalities or ()) - {"text"}:
        request.refuse("modalities", "only text is supported")
    request.set_messages([_message(request, each) for each in body.messages])
    if body.continue_final_message:
        request.take_prefill("continue_final_message")
    elif body.messages[-1].prefix or body.messages[-1].partial:
        request.take_prefill("messages")
    elif body.add_generation_prompt is False:
        request.refuse("add_generation_prompt", "false needs continue_final_message")
    return request


def _message(request: ChatRequest, given: _ChatMessage) -> Message:
    message: Message = {"role": given.role, "content": text_of(request, "messages", given.content)}
    calls = []
    for call in given.tool_calls or ():
        if function := call.function:
            calls.append(tool_call(call.id, function.name, parse_arguments(function.arguments)))
        elif custom := call.custom:
            calls.append(tool_call(call.id, custom.name, {"input": custom.input}))
        else:
            request.refuse("messages", "only calls of functions and custom tools are supported")
    further = {
        "name": given.name,
        "reasoning_content": given.reasoning_content or given.reasoning,
        "tool_calls": calls,
        "tool_call_id": given.tool_call_id,
    }
    return message | {key: value for key, value in further.items() if value}


class _ChatWriter(ChoicesWriter):
    _chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, id: str, prompt_tokens: int) -> None:
        super().__init__(request, id, prompt_tokens)
        self._calls: Counter[int] = Counter()

    def opening(self) -> Iterator[Event]:
        for choice in range(self._request.n):
            yield self._chunk(choice, {"role": "assistant", "content": ""})

    def piece(self, choice: int, piece: Piece) -> Iterator[Event]:
        if not isinstance(piece, ToolCall):
            field = "reasoning_content" if isinstance(piece, Reasoning) else "content"
            yield self._chunk(choice, {field: piece.text}, piece)
            return
        index = {"index": self._calls[choice]}
        self._calls[choice] += 1
        if "custom" in (call := self._call(piece)):
            yield self._chunk(choice, {"tool_calls": [index | call]})
            return
        yield self._chunk(choice, {"tool_calls": [index | tool_call(piece.id, piece.name, "")]})
        arguments = {"function": {"arguments": spell_arguments(piece.arguments)}}
        yield self._chunk(choice, {"tool_calls": [index | arguments]})

    def closing(self, replies: list[ChatReply]) -> Iterator[Event]:
        ends = [
            {"index": index, "delta": {}, "finish_reason": _finish_reason(reply)}
            for index, reply in enumerate(replies)
        ]
        return self._closing(ends, replies)

    def whole(self, replies: list[ChatReply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            message = as_message(reply.pieces)
            if calls := reply.calls:
                spelled = list(map(self._call, calls))
                message |= {"content": message["content"] or None, "tool_calls": spelled}
            choice = {"index": index, "message": message, "logprobs": self._logprobs(*reply.pieces)}
            choices.append(choice | {"finish_reason": _finish_reason(reply)})
        usage = self._usage(replies)
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}

    def _call(self, call: ToolCall) -> Json:
        if (declared := self._request.declared.get(call.name)) and declared.kind == "custom":
            custom = {"name": call.name, "input": custom_input(call)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return tool_call(call.id, call.name, spell_arguments(call.arguments))

    def _chunk(self, index: int, delta: Json, *pieces: Piece) -> Event:
        choice = {"index": index, "delta": delta, "finish_reason": None}
        if pieces and (logprobs := self._logprobs(*pieces)):
            choice["logprobs"] = logprobs
        return None, self._head | {"choices": [choice]}

    def _logprobs(self, *pieces: Piece) -> Json | None:
        asked = self._request.top_logprobs is not None
        return {"content": logprobs_in(*pieces), "refusal": None} if asked else None


def _finish_reason(reply: ChatReply) -> str:
    return "length" if reply.finish == "length" else "tool_calls" if reply.calls else "stop"


def _read_answer(response: Json) -> Iterator[tuple[Message, bool]]:
    for choice in response["choices"]:
        given = _ChatMessage.model_validate(choice["message"] | {"role": "assistant"})
        yield _message(ChatRequest(""), given), choice.get("finish_reason") == "length"


def _extend_choice(choice: Json, part: Json) -> None:
    message, calls = choice.setdefault("message", {}), choice.setdefault("calls", {})
    delta = part.get("delta") or {}
    _extend(message, delta, ("content", "reasoning_content", "reasoning"))
    for piece in delta.get("tool_calls") or ():
        call = calls.setdefault(piece.get("index", 0), {})
        call["id"] = piece.get("id") or call.get("id", "")
        for kind, text in (("function", "arguments"), ("custom", "input")):
            if piece.get(kind):
                _extend(call.setdefault(kind, {}), piece[kind], ("name", text))
    message["tool_calls"] = list(calls.values())


def _extend(whole: Json, delta: Json, fields: tuple[str, ...]) -> None:
    for field in fields:
        whole[field] = whole.get(field, "") + (delta.get(field) or "")


DIALECT = Dialect(
    path="/chat/completions",
    id_prefix="chatcmpl-",
    read=_read,
    writer=_ChatWriter,
    error=openai_error,
    read_answer=_read_answer,
    assemble=partial(assemble_choices, _extend_choice),
    is_closing=ends_a_choice,
)
