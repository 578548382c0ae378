"""The items of OpenAI's Responses: as messages, as calls, and as references to recorded replies."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from rollstream.producers.gateway.chat_request import ChatRequest, Declared, Json
from rollstream.producers.gateway.dialects.openai_common import (
    ContentPart,
    OpenAITool,
    add_tools,
    custom_input,
    flat_name,
    text_of,
)
from rollstream.producers.gateway.dialects.reading import MAX_TOOLS, Shape
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.conversations import Message
from rollstream.text.tool_calls import ToolCall, parse_arguments, spell_arguments, tool_call

_BUILTIN_ARGUMENTS = {
    "shell": "action",
    "local_shell": "action",
    "apply_patch": "operation",
    "tool_search": "arguments",
}
_EXEC: Json = {"type": "exec", "env": {}}
_CALLS = {"function_call", "custom_tool_call", *(f"{kind}_call" for kind in _BUILTIN_ARGUMENTS)}
_RESULTS = {"tool_search_output", *(f"{call}_output" for call in _CALLS)}
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
RESPONSE_PREFIX = "resp-"

_ITEM_ID = re.compile(r"(msg|rs|fc)_([0-9a-f]{32})_([0-9]{1,6})")


class _ShellOutput(Shape):
    stdout: str
    stderr: str = ""
    outcome: Json = {}


class ResponseItem(Shape):
    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    action: Json | None = None
    operation: Json | None = None
    output: str | list[ContentPart] | list[_ShellOutput] | None = None
    status: str | None = None
    execution: str | None = None
    tools: Annotated[list[OpenAITool], Field(max_length=MAX_TOOLS)] | None = None


def as_messages(request: ChatRequest, items: list[ResponseItem]) -> list[Message]:
    """The items as messages. Those of one reply become one message again."""
    messages: list[Message] = []

    def reply() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if item.type == "message" and item.role is None:
            raise ApiError(400, "input: a message needs a role", param="input")
        if item.type == "message" and item.role == "assistant":
            reply()["content"] += text_of(request, "input", item.content)
        elif item.type in ("message", "agent_message"):
            content = text_of(request, "input", item.content)
            messages.append({"role": item.role or "user", "content": content})
        elif item.type == "reasoning":
            if thought := text_of(request, "input", item.content or item.summary):
                reply()["reasoning_content"] = thought
        elif item.type.startswith(_HOSTED) or item.execution == "server":
            request.notice("what a hosted tool did in the history is not shown to the model")
        elif item.type in _CALLS:
            reply().setdefault("tool_calls", []).append(_call(item))
        elif item.type in _RESULTS:
            result, call = _result(request, item), item.call_id or item.id or ""
            messages.append({"role": "tool", "content": result, "tool_call_id": call})
        elif item.type != "additional_tools":
            request.refuse_part("input", item.type)
    return messages


def _call(item: ResponseItem) -> Json:
    name, arguments = flat_name(item.namespace, item.name or ""), parse_arguments(item.arguments)
    if item.type == "custom_tool_call":
        arguments = {"input": item.input or ""}
    elif item.type != "function_call":
        name = item.type.removesuffix("_call")
        if given := item.action or item.operation:
            arguments = {k: v for k, v in given.items() if v is not None and v != _EXEC.get(k)}
    return tool_call(item.call_id or "", name, arguments)


def _result(request: ChatRequest, item: ResponseItem) -> str:
    if item.type == "tool_search_output":
        found = ChatRequest("")
        add_tools(found, item.tools or ())
        return json.dumps({"tools": list(found.declared)}, ensure_ascii=False)
    if not isinstance(item.output, list):
        return item.output or (item.type == "apply_patch_call_output" and item.status) or ""
    if runs := [each.model_dump() for each in item.output if isinstance(each, _ShellOutput)]:
        return json.dumps(runs, ensure_ascii=False)
    parts = [each for each in item.output if isinstance(each, ContentPart)]
    return text_of(request, "input", parts)


def call_item(request: ChatRequest, call: ToolCall) -> Json:
    """A call as an item, in the shape of the tool as the client declared it."""
    kind, name, namespace = request.declared.get(call.name, Declared("function", call.name))
    item: Json = {"call_id": call.id, "status": "completed"}
    if field := _BUILTIN_ARGUMENTS.get(kind):
        item |= {"execution": "client"} if kind == "tool_search" else {}
        arguments = (_EXEC if kind == "local_shell" else {}) | call.arguments
        return item | {"type": f"{kind}_call", field: arguments}
    item |= {"name": name} | ({"namespace": namespace} if namespace else {})
    if kind == "custom":
        return item | {"type": "custom_tool_call", "input": custom_input(call)}
    return item | {"type": "function_call", "arguments": spell_arguments(call.arguments)}


def item_id(kind: str, response: str, number: int) -> str:
    """An id that says where the item is: `number` counts the response's items of its kind."""
    return f"{kind}_{response.removeprefix(RESPONSE_PREFIX)}_{number}"


def has_references(body: Json) -> bool:
    return isinstance(items := body.get("input"), list) and any(map(_is_reference, items))


def referenced_responses(body: Json) -> list[str]:
    names = (
        _ITEM_ID.fullmatch(str(each.get("id"))) for each in filter(_is_reference, body["input"])
    )
    return [RESPONSE_PREFIX + name[2] for name in names if name]


def resolve_references(body: Json, reply_of: Callable[[str], Message | None]) -> Json:
    """Replaces each `item_reference` by the item from a recorded reply."""
    # A record holds a reply's text in one piece, so the first item that names it brings all.
    items, seen = [], set()
    for given in body["input"]:
        if not _is_reference(given):
            items.append(given)
            continue
        named = _ITEM_ID.fullmatch(id := str(given.get("id")))
        reply = named and reply_of(RESPONSE_PREFIX + named[2])
        if not (named and reply and (item := _item(reply, named[1], int(named[3])))):
            problem = (
                f"item_reference: no item has the id {id!r:.100} under this key and user. It may "
                "have expired, or be a provider's, and references are not forwarded: send the item "
                "itself, as clients do with store: false"
            )
            raise ApiError(400, problem, code="item_not_found", param="input")
        if (part := (named[1], named[2], item.get("call_id"))) not in seen:
            seen.add(part)
            items.append(item)
    return body | {"input": items}


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _item(reply: Message, kind: str, number: int) -> Json | None:
    if kind == "msg":
        return {"role": "assistant", "content": reply["content"]}
    if kind == "rs":
        thought = reply.get("reasoning_content")
        return {"type": "reasoning", "content": thought} if thought else None
    if number >= len(calls := reply.get("tool_calls", ())):
        return None
    return {"type": "function_call", "call_id": calls[number]["id"], **calls[number]["function"]}
